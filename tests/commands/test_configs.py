import json

import pytest

from moe_lightning.cli import run
from moe_lightning.config.layers import lookup
from moe_lightning.runs.command_line import read_config
from moe_lightning.shipped import SHIPPED_CONFIGS
from tests.readers import summary

pytestmark = pytest.mark.filterwarnings("ignore::moe_lightning.errors.SetupWarning")

SHRUNK = {
    "model.arch": {
        "d_model": 32,
        "n_layers": 2,
        "n_heads": 2,
        "n_kv_heads": "null",
        "head_dim": "null",
        "context_length": 16,
        "d_ff": 64,
        "vocab_size": "null",
    },
    "data": {"batch_size": 2, "val_tokens": 64, "tokenizer": "char", "stream": "false", "num_workers": 0},
    "trainer": {
        "max_steps": 2,
        "val_check_interval": 2,
        "accelerator": "cpu",
        "strategy": "auto",
        "devices": 1,
        "num_nodes": 1,
        "accumulate_grad_batches": 1,
    },
    "model": {"compile": "false"},
    "monitor": {"sample_tokens": 1, "pictures": "false"},
}


def describe(capsys, name):
    run(["describe", "--config", name, "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("path", sorted(SHIPPED_CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_config_trains_at_a_small_size(path, small_corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [f"--{group}.{key}={value}" for group, values in SHRUNK.items() for key, value in values.items()]
    if lookup(read_config(path), "model.arch.moe.d_expert"):
        flags.append("--model.arch.moe.d_expert=16")
    run(["fit", "--config", path.stem, *flags, f"--data.source={small_corpus}"])
    result = summary(tmp_path / "runs" / f"{path.stem}-0")
    assert result["steps"] == 2 and 0 < result["val_loss"] < 10


@pytest.mark.parametrize(
    "name, total, active",
    [
        ("tiny_top2", 48_896, 30_464),
        ("wide_top2", 507_594_240, 167_855_616),
        ("stories_top1", 32_090_209, 10_821_985),
    ],
)
def test_reference_models_have_their_parameter_counts(capsys, name, total, active):
    described = describe(capsys, name)
    assert (described["total_parameters"], described["active_parameters"]) == (total, active)


def test_the_cluster_config_has_olmoes_published_size(capsys):
    described = describe(capsys, "olmoe_1b_7b")
    assert described["total_parameters"] == pytest.approx(6.9e9, rel=0.01)
    assert described["active_parameters"] == pytest.approx(1.3e9, rel=0.02)
    assert described["parameter_bytes"] < described["total_parameters"]  # of 4 bytes each, on many devices


def test_tied_moe_has_tied_denses_active_parameters(capsys):
    moe, dense = describe(capsys, "tied_moe"), describe(capsys, "tied_dense")
    assert moe["active_parameters"] == pytest.approx(dense["total_parameters"], rel=0.02)
    assert moe["twin_active_parameters"] == dense["total_parameters"]


def test_tiny_top2_learns_its_sentences(tmp_path, capsys):
    run(
        [
            "fit",
            "--config=tiny_top2",
            f"--run_dir={tmp_path}",
            "--trainer.accelerator=cpu",
            "--monitor.pictures=false",
        ]
    )
    assert summary(tmp_path)["val_loss"] < 0.06
    capsys.readouterr()
    run(
        [
            "generate",
            str(tmp_path),
            "--prompt=attention lets",
            "--temperature=0",
            "--max_new_tokens=21",
            "--show_routing",
        ]
    )
    printed = capsys.readouterr()
    assert printed.out == "attention lets tokens read context.\n"
    assert "layer 1: router logits [14, 4]" in printed.err


def test_stories_top1_trains_on_the_first_shard_of_tinystories_archive(tmp_path, monkeypatch):
    import tarfile

    monkeypatch.chdir(tmp_path)
    with tarfile.open("TinyStories_all_data.tar.gz", "w:gz") as archive:
        for shard, story in enumerate(["Once there was a cat.", "A dog barked twice!"]):
            path = tmp_path / f"data0{shard}.json"
            path.write_text(json.dumps([{"story": story, "summary": "short", "source": "model"}] * 100))
            archive.add(path, path.name)
    shrunk = [
        "--model.arch.d_model=12",
        "--model.arch.d_ff=8",
        "--data.batch_size=2",
        "--trainer.max_steps=1",
    ]
    run(["fit", "--config=stories_top1", *shrunk, "--monitor.sample_tokens=1", "--run_dir=run"])
    characters = len("\n".join(["Once there was a cat."] * 100))
    assert summary(tmp_path / "run")["corpus_tokens"] == pytest.approx(0.9 * characters, abs=2)
