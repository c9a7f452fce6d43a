"""The shipped configs and the converters' own, through `fit`."""

import json

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_lightning import UserError, cli, load

TEXT = "".join(f"def times_{n}(x):\n    return x * {n}\n\n" for n in range(300))


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text(TEXT)
    return f"--data.source={path}"


def fit(config, run, *flags, steps=2):
    short = [f"--trainer.max_steps={steps}", "--data.batch_size=2", "--data.val_tokens=256"]
    quiet = ["--monitor.sample_tokens=0", "--monitor.probe_tokens=0", "--monitor.pictures=false"]
    cli.run(["fit", f"--config={config}", f"--run_dir={run}", *short, *quiet, *flags])


def validate(run, corpus, capsys):
    capsys.readouterr()
    cli.run(["validate", str(run), corpus, "--data.val_tokens=1024", "--json"])
    return json.loads(capsys.readouterr().out)["val_loss"]


def export_exactly(run, folder):
    """Export a run, check it on text through both tokenizers, and return its family."""
    cli.run(["export", str(run), str(folder)])
    model, tokenizer = load(run)
    exported = AutoModelForCausalLM.from_pretrained(folder)
    logits = exported(**AutoTokenizer.from_pretrained(folder)(TEXT[:60], return_tensors="pt")).logits
    expected = model(torch.tensor([tokenizer.encode(TEXT[:60])])).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    return exported.config.model_type


@pytest.mark.parametrize("flags", [[], ["--model.arch.moe=null"]], ids=["moe", "dense twin"])
def test_quickstart_exports(flags, corpus, tmp_path):
    fit("quickstart", tmp_path / "run", corpus, *flags, steps=3)
    export_exactly(tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize(
    ("recipe", "family"),
    [("mixtral", "mixtral"), ("olmoe", "olmoe"), ("qwen3_moe", "qwen3_moe"), ("deepseek_v3", "glm4_moe")],
)
def test_recipe_trains_and_exports_as_its_family(recipe, family, corpus, tmp_path):
    fit(recipe, tmp_path / "run", corpus)
    assert export_exactly(tmp_path / "run", tmp_path / "out") == family


def test_switch_recipe_trains_and_has_no_family(corpus, tmp_path):
    fit("switch", tmp_path / "run", corpus)
    with pytest.raises(UserError, match="activation=relu"):
        cli.run(["export", str(tmp_path / "run"), str(tmp_path / "out")])


def test_imported_model_upcycles_with_its_loss_and_trains_on(theirs, corpus, tmp_path, capsys):
    theirs("llama", vocab_size=272, tie_word_embeddings=True).save_pretrained(tmp_path / "llama")
    cli.run(["import", str(tmp_path / "llama"), str(tmp_path / "dense"), "--tokenizer=byte"])
    cli.run(["upcycle", str(tmp_path / "dense"), str(tmp_path / "moe"), "--num_experts=4"])
    before = validate(tmp_path / "dense", corpus, capsys)
    assert validate(tmp_path / "moe", corpus, capsys) == pytest.approx(before, abs=1e-5)

    fit(tmp_path / "moe/config.yaml", tmp_path / "tuned", corpus, steps=4)
    # Near its start, so it began from these weights, and below it, so it learned.
    assert before - 0.5 < validate(tmp_path / "tuned", corpus, capsys) < before
    experts = load(tmp_path / "tuned")[0].moe_layers()[0].experts
    assert not torch.equal(experts.w_in[0], experts.w_in[1])
    assert export_exactly(tmp_path / "tuned", tmp_path / "out") == "mixtral"


def test_upcycled_run_trains_on_with_its_dense_runs_data_and_optimiser(corpus, tmp_path):
    fit("characters", tmp_path / "dense", corpus, "--model.arch.moe=null", "--model.optim.lr=0.00123")
    cli.run(["upcycle", str(tmp_path / "dense"), str(tmp_path / "moe"), "--score=sigmoid"])
    cli.run(["fit", f"--config={tmp_path}/moe/config.yaml", f"--run_dir={tmp_path}/tuned"])

    dense, tuned = (json.loads((tmp_path / run / "summary.json").read_text()) for run in ("dense", "tuned"))
    assert (tuned["data_sha256"], tuned["tokens"]) == (dense["data_sha256"], dense["tokens"])
    assert yaml.safe_load((tmp_path / "tuned/config.yaml").read_text())["model"]["optim"]["lr"] == 0.00123
    assert load(tmp_path / "tuned")[0].moe_layers()[0].router.selection_bias.any()
