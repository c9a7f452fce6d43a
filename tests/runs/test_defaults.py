"""With no flags, nothing finished is lost, and a number is about what the user means."""

import json
import shlex
from fractions import Fraction

import pytest
import torch
from lightning.pytorch import Callback, Trainer

from moe_lightning import Architecture, CorpusDataModule, LanguageModelModule, MoEConfig, UserError, cli
from moe_lightning.cli import run
from moe_lightning.data.tokenize.tokenizers import ByteTokenizer
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.training.callbacks.sampling import show_document_ends
from moe_lightning.training.fitting.setup import RunSetup
from tests.conftest import TEXT
from tests.readers import summary, weights


def test_continuing_a_finished_run_keeps_what_it_ended_with(fit_small):
    folder = fit_small("run")
    before = weights(folder), summary(folder), (folder / "config.yaml").read_text()
    run(["fit", f"--config={folder}", "--model.optim.lr=0.004", "--trainer.max_steps=6"])
    assert summary(folder)["steps"] == 6
    torch.testing.assert_close(weights(folder / "checkpoints/step-00000004.ckpt"), before[0], rtol=0, atol=0)
    assert summary(folder / "finished/step-00000004") == before[1]
    assert (folder / "finished/step-00000004/config.yaml").read_text() == before[2]
    changes = json.loads((folder / "record.json").read_text())["training"]["changes"]
    assert [(each["step"], each["key"], each["old"], each["new"]) for each in changes] == [
        (4, "model.optim.lr", 0.003, 0.004),
        (4, "trainer.max_steps", 4, 6),
    ]


def test_training_a_pruned_run_in_its_own_folder_keeps_the_pruned_weights(fit_small, tmp_path):
    pruned = tmp_path / "pruned"
    run(["prune", str(fit_small("run")), str(pruned), "--keep=3"])
    before = weights(pruned)
    run(["fit", f"--config={pruned}", f"--run_dir={pruned}"])
    torch.testing.assert_close(weights(pruned / "checkpoints/step-00000000.ckpt"), before, rtol=0, atol=0)


def test_the_commands_after_an_overfit_run_take_the_best_and_verbs_say_which(
    fit_small, tmp_path, capsys, caplog
):
    (tmp_path / "little.txt").write_text("abcdefgh" * 40)
    (tmp_path / "other.txt").write_text("hgfedcba" * 40)
    data = [f"--data.source={tmp_path / 'little.txt'}", f"--data.val_source={tmp_path / 'other.txt'}"]
    folder = fit_small("run", *data, "--trainer.max_steps=20", "--trainer.val_check_interval=2")
    lines = [
        line for line in capsys.readouterr().out.splitlines() if " generate " in line or " analyze " in line
    ]
    assert len(lines) == 2
    assert all(any(word.endswith("best.ckpt") for word in shlex.split(line)) for line in lines)

    best = Checkpoint(folder / "checkpoints/best.ckpt").step
    cli.NOTES.addHandler(caplog.handler)
    with caplog.at_level("INFO", logger="moe_lightning"):
        run(["validate", str(folder)])
    cli.NOTES.removeHandler(caplog.handler)
    assert "last.ckpt, of step 20. " in caplog.text
    assert f"best.ckpt, of step {best}, validated better" in caplog.text


def test_a_run_cut_by_max_time_names_the_budget(fit_small, capsys):
    fit_small("run", "--trainer.max_steps=100000", '--trainer.max_time={"milliseconds": 100}')
    said = capsys.readouterr().out
    assert "schedule was cut" in said and "--budget" in said


def test_init_from_brings_its_rates_unless_the_user_gives_one(fit_small):
    start = f"--init_from={fit_small('run', '--model.optim.lr=5e-5', '--model.optim.weight_decay=0')}"
    inherited = RunSetup.from_argv([start]).config.model.optim
    assert (inherited.lr, inherited.weight_decay) == (5e-5, 0)
    assert RunSetup.from_argv([start, "--model.optim.lr=0.01"]).config.model.optim.lr == 0.01


@pytest.mark.parametrize("by_file", [False, True])
def test_a_val_source_goes_with_its_source(by_file, tmp_path):
    for name in ("train", "val", "other"):
        (tmp_path / f"{name}.txt").write_text(TEXT)
    (tmp_path / "first.yaml").write_text("data: {source: train.txt, val_source: val.txt}")
    (tmp_path / "second.yaml").write_text("data: {source: other.txt}")
    first = f"--config={tmp_path / 'first.yaml'}"
    other = f"--config={tmp_path / 'second.yaml'}" if by_file else f"--data.source={tmp_path / 'other.txt'}"
    assert RunSetup.from_argv([first]).config.data.val_source == str(tmp_path / "val.txt")
    assert RunSetup.from_argv([first, other]).config.data.val_source is None


class KeepsAnObject(Callback):
    def state_dict(self):
        return {"since": Fraction(1, 3)}


def test_state_that_would_not_load_stops_the_run_with_its_weights_safe(fit_small, tmp_path):
    callback = '--trainer.callbacks+={"class_path": "tests.runs.test_defaults.KeepsAnObject"}'
    with pytest.raises(UserError, match=r"KeepsAnObject holds fractions\.Fraction"):
        fit_small("run", callback)
    assert Checkpoint(tmp_path / "run/checkpoints/best.ckpt").step == 4


class Manual(LanguageModelModule):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizer.step()


def test_manual_optimisation_moves_the_schedule_and_the_biases_unasked(small_corpus):
    arch = Architecture(d_model=16, n_heads=2, n_layers=1, d_ff=32, context_length=16, moe=MoEConfig(4, 2))
    trained = []
    for module_class in (LanguageModelModule, Manual):
        module = module_class(arch=arch, balancers={"bias": {"class_path": "SignBias"}}, seed=0)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(accelerator="cpu", max_steps=4, limit_val_batches=0, **quiet)
        trainer.fit(module, CorpusDataModule(small_corpus, batch_size=4))
        trained.append(module.model.state_dict())
    torch.testing.assert_close(*trained)


def test_a_sample_shows_where_a_document_ends():
    tokenizer = ByteTokenizer(eot=True)
    ids = [*tokenizer.encode("One."), tokenizer.eot_id, *tokenizer.encode("Two")]
    assert show_document_ends(tokenizer, ids) == "One.\n[end of document]\nTwo"
