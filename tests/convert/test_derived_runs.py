"""A run that `prune`, `upcycle`, `import` or `save` wrote: it knows its origin, and its config trains."""

import json
from pathlib import Path
from unittest.mock import ANY

import pytest
import yaml
from lightning import Trainer

from moe_lightning import CorpusDataModule, LanguageModelModule, UserError, save
from moe_lightning.data.tokenize.tokenizers import ByteTokenizer
from tests.readers import summary
from tests.release.reading import printed

SHORT = ["--trainer.max_steps=2", "--trainer.accelerator=cpu", "--data.val_tokens=300"]
QUIET = ["--monitor.pictures=false", "--monitor.sample_tokens=0", "--monitor.probe_tokens=0"]
PARTICULAR = [
    "--seed_everything=7",
    "--model.optim.name=muon",
    "--model.optim.muon_lr=0.0123",
    "--trainer.accumulate_grad_batches=2",
    "--checkpoint.keep_best=false",
]


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch, small_corpus):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("text.txt").write_text(small_corpus.read_text())


def answer(*argv):
    return json.loads(printed(*argv, "--json"))


def config_of(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def prune(run, new, keep):
    printed("prune", run, new, f"--keep={keep}", "--tokens=200")


def train_on(run, *flags):
    printed("fit", f"--config={run}/config.yaml", "--run_dir=tuned", *flags)
    return summary(Path("tuned"))


def balancers_of(run):
    return {name: each for name, each in config_of(run)["model"]["balancers"].items() if each}


@pytest.fixture(params=["pruned twice", "upcycled and pruned"])
def derived(request, small_flags):
    """Writes the run `first`, and `last`, which is two conversions away from it."""
    flags = [*small_flags, *PARTICULAR, "--data.source=text.txt", "--run_dir=first"]
    if request.param == "pruned twice":
        printed("fit", *flags, "--model.arch.moe.num_experts=8")
        prune("first", "between", 6)
    else:
        dense = [flag for flag in flags if not flag.startswith("--model.arch.moe.")]
        printed("fit", *dense, "--model.arch.moe=null")
        printed("upcycle", "first", "between", "--num_experts=6")
    prune("between", "last", 4)


def test_after_a_move_it_validates_trains_and_checks_its_text_as_its_origin_does(
    derived, tmp_path, monkeypatch
):
    before = answer("validate", "last")
    monkeypatch.chdir(Path.cwd().rename(tmp_path / "moved"))
    assert answer("validate", "last") == before | {"validated_on": ANY}  # that names the text by its path

    tuned = train_on("last")
    first = summary(Path("first"))
    for key in ("data_sha256", "val_sha256", "steps", "tokens"):
        assert tuned[key] == first[key]
    assert config_of("tuned")["model"]["optim"] == config_of("first")["model"]["optim"]
    assert config_of("tuned")["model"]["arch"]["moe"]["num_experts"] == 4
    for key in ("seed_everything", "checkpoint", "monitor"):
        assert config_of("tuned")[key] == config_of("first")[key]

    Path("text.txt").write_text(Path("text.txt").read_text().replace("fox", "box"))
    with pytest.raises(UserError, match="has changed"):
        printed("validate", "last")


def test_a_balancer_that_was_switched_off_stays_off(fit_small):
    whole = fit_small("whole", "--model.arch.moe.router.class_path=ReLURouter", "--model.balancers.lift=null")
    prune(str(whole), "pruned", 3)
    train_on("pruned")
    assert "lift" not in balancers_of("tuned")
    assert balancers_of("tuned") == balancers_of(whole)


@pytest.mark.filterwarnings("ignore::moe_lightning.errors.SetupWarning")
@pytest.mark.parametrize(
    "flags, keep",
    [
        (["--model.balancers.bias=QuantileBias"], 2),
        (["--model.balancers.bias=SignBias"], 2),
        (["--model.arch.moe.top_k=1"], 1),
        (["--model.arch.moe.zero_experts=2"], 2),
        (["--model.arch.moe.router.class_path=ReLURouter"], 2),
        (["--model.arch.moe.router.class_path=TopPRouter"], 2),
        (["--model.arch.moe.router.groups=2", "--model.arch.moe.router.top_groups=2"], 2),
        (["--model.train_only=['*.router.*']"], 3),
        (["--data.stream=true", "--data.tokenizer=byte"], 3),
        (["--optimizer=torch.optim.SGD", "--optimizer.lr=0.1"], 3),
    ],
    ids=lambda value: value[0].rpartition(".")[2] if isinstance(value, list) else None,
)
def test_the_config_of_a_pruned_run_trains(fit_small, flags, keep):
    prune(str(fit_small("whole", *flags)), "pruned", keep)
    assert train_on("pruned")["steps"] == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"positions": "learned", "context_length": 512},
        {"moe": None},
        {"moe": {"router": {"class_path": "HashRouter"}}},
        {"moe": {"router": {"class_path": "ReLURouter"}}},
        {"moe": {"router": {"class_path": "TopPRouter"}}},
        {"moe": {"zero_experts": 2, "router": {"score": "sigmoid"}}},
    ],
    ids=str,
)
def test_the_config_of_a_saved_model_trains(ours, settings):
    save(ours(n_layers=1, **settings), ByteTokenizer(), "saved")
    assert train_on("saved", "--data.source=text.txt", *SHORT, *QUIET)["steps"] == 2


def test_a_model_with_no_text_of_its_own_is_not_tuned_on_the_default_corpus(ours):
    save(ours(n_layers=1), ByteTokenizer(), "saved")
    for start in ("--config=saved/config.yaml", "--init_from=saved"):
        with pytest.raises(UserError, match=r"Name yours with --data\.source"):
            printed("fit", start)
    assert answer("describe", "--config=saved/config.yaml")["vocab_size"] >= 257


def test_the_config_of_a_pruned_checkpoint_of_a_trainer_trains(ours):
    module = LanguageModelModule(ours(n_layers=1, context_length=16).arch)
    data = CorpusDataModule(source="text.txt", tokenizer="byte", batch_size=2, val_tokens=64)
    trainer = Trainer(max_epochs=1, limit_train_batches=2, accelerator="cpu", logger=False)
    trainer.fit(module, data)
    prune(trainer.checkpoint_callback.best_model_path, "pruned", 3)
    assert train_on("pruned", "--trainer.max_steps=2", *QUIET)["data_sha256"] == data.data_sha256


def test_the_config_of_an_upcycled_model_with_learned_positions_trains(ours):
    save(ours(n_layers=1, moe=None, positions="learned", context_length=300), ByteTokenizer(), "saved")
    printed("upcycle", "saved", "upcycled", "--num_experts=2", "--score=sigmoid")
    assert train_on("upcycled", "--data.source=text.txt", *SHORT, *QUIET)["steps"] == 2


def test_prepare_reads_with_the_tokenizer_that_fit_takes_from_an_imported_model(theirs):
    theirs("llama", num_hidden_layers=1).save_pretrained("llama")
    printed("import", "llama", "imported", "--tokenizer=byte")
    prepared = answer("prepare", "--config=imported/config.yaml", "--data.source=text.txt")
    tuned = train_on("imported", "--data.source=text.txt", *SHORT, *QUIET)
    assert prepared["vocab_size"] == tuned["vocab_size"] == 257
    assert prepared["data_sha256"] == tuned["data_sha256"]
