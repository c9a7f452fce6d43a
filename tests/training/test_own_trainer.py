"""The module, the DataModule and the callbacks under a Trainer that `fit` has had no part in."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import moe_lightning
from moe_lightning import (
    Architecture,
    CorpusDataModule,
    LanguageModelModule,
    MoEConfig,
    UserError,
    load,
    save,
)
from moe_lightning.balancers import SignBias
from moe_lightning.cli import run
from moe_lightning.config.optim import OptimConfig
from moe_lightning.errors import SetupWarning
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.record import Change
from tests import own
from tests.conftest import TEXT
from tests.processes import call
from tests.readers import curve, weights

ARCH = Architecture(None, 16, 1, 2, 16, 32, dropout=0.1, moe=MoEConfig(4))
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(autouse=True)
def unseeded_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)


class Batches(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.seen.append(batch["input_ids"].tolist())


@pytest.fixture
def train(small_corpus):
    def train(cls=LanguageModelModule, module=None, data=None, ckpt_path=None, callbacks=(), **arguments):
        module = module or cls(arch=ARCH, balancers={"bias": SignBias(0.01)}, seed=1)
        if not isinstance(data, CorpusDataModule):
            data = CorpusDataModule(
                **{"source": str(small_corpus), "batch_size": 4, "val_tokens": 64, **(data or {})}
            )
        batches = Batches()
        trainer = Trainer(**{**QUIET, "max_steps": 8, **arguments}, callbacks=[batches, *callbacks])
        trainer.fit(module, data, ckpt_path=ckpt_path)
        trainer.batches = batches.seen
        return trainer

    return train


def assert_same_weights(ours, theirs, tolerance=0):
    ours, theirs = (getattr(each, "lightning_module", each).state_dict() for each in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def test_it_logs_routing_and_histograms_and_validates_the_last_step(train):
    folder = train(log_every_n_steps=4).log_dir
    events = EventAccumulator(folder, {"histograms": 0}).Reload()
    assert [event.step for event in events.Histograms("expert_usage/layer_0")] == [1, 4, 8]
    assert [step for step, _ in curve(folder, "max_violation/layer_0")] == [1, 4, 8]
    assert [step for step, _ in curve(folder, "val/loss")] == [8]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"accumulate_grad_batches": 2, "val_check_interval": 4},
        {"limit_train_batches": 3},
        {"limit_train_batches": 2, "max_steps": -1, "max_epochs": 4},
        {"limit_train_batches": 5, "accumulate_grad_batches": 2},
        {"data": {"stream": True, "tokenizer": "byte"}, "limit_train_batches": 3},
        {"cls": own.WithSGD},
        {"cls": own.Scaled},
    ],
    ids=str,
)
def test_ckpt_path_continues_bit_for_bit(train, settings):
    whole = train(
        **settings, callbacks=[ModelCheckpoint("whole", "{step}", save_top_k=-1, every_n_train_steps=4)]
    )
    assert len({str(batch) for batch in whole.batches}) == len(
        whole.batches
    )  # epochs advance through the data
    continued = train(**settings, ckpt_path="whole/step=4.ckpt")
    assert 0 < len(continued.batches) < len(whole.batches)
    assert continued.batches == whole.batches[-len(continued.batches) :]
    assert_same_weights(continued, whole)
    later = [
        [entry["step"] for entry in t.lightning_module.run_state.history if entry["step"] > 4]
        for t in (continued, whole)
    ]
    assert later[0] == later[1] and later[0][-1] == 8


@pytest.mark.parametrize("data", [{}, {"stream": True, "tokenizer": "byte"}], ids=["stored", "streamed"])
def test_a_checkpoint_from_the_middle_of_a_step_takes_that_step_again(train, data):
    def save_in_step_3(trainer, module, outputs, batch, batch_idx):
        if batch_idx == 4:
            trainer.save_checkpoint("middle.ckpt")

    whole = train(
        data=data, accumulate_grad_batches=2, callbacks=[LambdaCallback(on_train_batch_end=save_in_step_3)]
    )
    assert_same_weights(train(data=data, accumulate_grad_batches=2, ckpt_path="middle.ckpt"), whole)


def test_a_drawn_seed_is_kept_and_a_new_rate_applied_but_another_width_or_seed_is_refused(train):
    keep = ModelCheckpoint("whole", "{step}", save_top_k=-1, every_n_train_steps=4)
    whole, path = train(module=LanguageModelModule(ARCH), callbacks=[keep]), "whole/step=4.ckpt"
    assert_same_weights(train(module=LanguageModelModule(ARCH), ckpt_path=path), whole)
    faster = train(
        module=LanguageModelModule(ARCH, optim=OptimConfig(lr=0.5, schedule="constant")), ckpt_path=path
    )
    assert curve(faster.log_dir, "optim/lr") == [(8, 0.5)]
    for changed, named in (
        ({"arch": replace(ARCH, d_model=32)}, "d_model was 16"),
        ({"arch": replace(ARCH, rope_theta=5.0)}, "rope_theta was 10000"),
        ({"arch": ARCH, "seed": 5}, "seed"),
        ({"arch": ARCH, "optim": OptimConfig(name="muon")}, "optim.name was 'adamw'"),
    ):
        with pytest.raises(UserError, match=named):
            train(module=LanguageModelModule(**changed), ckpt_path=path)


def test_a_trainer_is_held_to_the_record_as_fit_is(train):
    path = train(max_steps=2).checkpoint_callback.best_model_path
    Path("other.txt").write_text(TEXT[::-1])
    with pytest.raises(UserError, match=r"the text in data\.source"):
        train(data={"source": "other.txt"}, ckpt_path=path)
    with pytest.raises(UserError, match=r"batch_size.* was 4 and is now 2"):
        train(data={"batch_size": 2}, ckpt_path=path)
    longer = train(max_steps=3, ckpt_path=path).checkpoint_callback.best_model_path
    assert Checkpoint(longer).record.training.changes == (Change(2, "trainer.max_steps", 2, 3, True),)


def test_the_seed_is_the_argument_or_seed_everythings_or_drawn_from_torchs():
    def head(torch_seed, **arguments):
        torch.manual_seed(torch_seed)
        return LanguageModelModule(replace(ARCH, vocab_size=9), **arguments).model.head.weight.tolist()

    assert head(1) == head(1) != head(2)
    assert head(1, seed=7) == head(2, seed=7)
    seed_everything(7)
    assert head(1) == head(2, seed=7)


def test_a_datamodule_starts_afresh_for_another_model(train, small_corpus):
    data = CorpusDataModule(source=small_corpus, batch_size=4, val_tokens=64)
    assert train(data=data, max_steps=2).batches == train(data=data, max_steps=2).batches


def fit_on_devices(corpus, devices, strategy):
    torch.manual_seed(3)
    module = LanguageModelModule(replace(ARCH, dropout=0.0), balancers={"bias": "SignBias"})
    trainer = Trainer(**QUIET, max_steps=4, devices=devices, strategy=strategy, default_root_dir=strategy)
    trainer.fit(module, CorpusDataModule(source=str(corpus), batch_size=8 // devices, val_tokens=100))
    torch.save((module.state_dict(), trainer.callback_metrics["val/loss"]), f"{strategy}.pt")


def fit_as_in_a_notebook(corpus, folder):
    os.chdir(folder)
    os.environ.pop("PL_GLOBAL_SEED", None)
    fit_on_devices(corpus, 2, "ddp_notebook")


def test_two_devices_in_a_notebook_train_the_model_that_one_would_and_hand_it_back(small_corpus, tmp_path):
    call(fit_as_in_a_notebook, small_corpus, tmp_path)
    fit_on_devices(small_corpus, 1, "auto")
    torch.testing.assert_close(torch.load("ddp_notebook.pt"), torch.load("auto.pt"), rtol=0, atol=1e-5)


def test_a_trainers_checkpoint_serves_every_verb(train, capsys):
    trainer = train(module=LanguageModelModule(replace(ARCH, dropout=0.0)))
    path, module = trainer.checkpoint_callback.best_model_path, trainer.lightning_module
    model, tokenizer = load(path)
    assert_same_weights(model, module.model)
    assert_same_weights(LanguageModelModule.load_from_checkpoint(path), module)
    run(["validate", path, "--json"])
    assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(
        module.run_state.validation["val_loss"]
    )
    run(["generate", path, "--prompt=fox", "--max_new_tokens=2"])
    assert capsys.readouterr().out.startswith("fox")
    run(["analyze", path, "--knockout_tokens=0", "--output=page.html"])
    run(["export", path, "exported"])
    assert Path("page.html").exists() and Path("exported/config.json").exists()

    save(model, tokenizer, "saved")
    assert_same_weights(load("saved")[0], model)
    with pytest.raises(UserError, match="already exists"):
        save(model, tokenizer, "saved")
    assert_same_weights(LanguageModelModule.load_from_checkpoint("saved").model, model)


def test_a_runs_checkpoint_loads_as_a_module_and_continues_under_a_trainer(fit_small, train):
    flags = ["--trainer.max_steps=8", "--checkpoint.keep_every_n_steps=4", "--model.optim.name=muon"]
    folder = fit_small("run", *flags, "--seed_everything=5", "--model.balancers.load.weight=0.2")
    path = folder / "checkpoints/step-00000004.ckpt"
    module = LanguageModelModule.load_from_checkpoint(path)
    assert (module.seed, module.run_state.config.optim.name, module.balancers["load"].weight) == (
        5,
        "muon",
        0.2,
    )
    train(module=module, data={"val_tokens": 300}, ckpt_path=path)
    torch.testing.assert_close(module.model.state_dict(), weights(folder), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["v1", "v1_sharded", "v2"])
def test_stored_checkpoints_load_as_modules(name):
    folder = Path(__file__).parents[1] / "runs/formats" / name
    module = LanguageModelModule.load_from_checkpoint(folder / "checkpoints/last.ckpt")
    assert_same_weights(module.model, load(folder)[0])


@pytest.mark.filterwarnings("ignore:my router")
@pytest.mark.parametrize(
    "flag", ["--model.arch.moe.router.class_path=tests.own.Talkative", "--model.balancers.own=tests.own.Mine"]
)
def test_loading_imports_no_class_that_allow_does_not_name(fit_small, flag, monkeypatch):
    path = fit_small("run", flag) / "checkpoints/last.ckpt"
    monkeypatch.delitem(sys.modules, "tests.own")
    with pytest.raises(UserError, match="allow="):
        LanguageModelModule.load_from_checkpoint(path)
    assert "tests.own" not in sys.modules
    assert LanguageModelModule.load_from_checkpoint(path, allow=["tests.own"]).is_built


def test_a_loaded_module_keeps_its_tokenizer_on_other_text(train):
    first = train(max_steps=1)
    module = LanguageModelModule.load_from_checkpoint(first.checkpoint_callback.best_model_path)
    Path("other.txt").write_text("the fox " * 50)
    batch = train(module=module, data={"source": "other.txt"}, max_steps=1).batches[0]
    assert "the fox" in first.lightning_module.tokenizer.decode(batch[0])
    with pytest.raises(UserError, match=r"data\.tokenizer"):
        train(module=module, data={"tokenizer": "byte"})


def test_loaders_of_ones_own_train_and_validate_without_bits_per_byte():
    module, data = LanguageModelModule(replace(ARCH, vocab_size=20)), own.Counting()
    trainer = Trainer(**QUIET, max_epochs=2, callbacks=[moe_lightning.Probe()])
    trainer.fit(module, data.train_dataloader(), data.val_dataloader())
    assert [entry["step"] for entry in module.run_state.history] == [
        6,
        12,
    ] and "churn/layer_0" in trainer.callback_metrics
    (result,) = trainer.validate(module, data.val_dataloader(), verbose=False)
    assert result["val/loss"] == pytest.approx(module.run_state.history[-1]["val_loss"])
    assert "val/bits_per_byte" not in result
    with pytest.raises(UserError, match="input_ids and targets"):
        trainer.validate(module, torch.utils.data.DataLoader(range(4)))


@pytest.mark.parametrize(
    "reach", [lambda module: module.parameters(), lambda module: module.model.parameters()]
)
def test_weights_frozen_in_a_callbacks_setup_stay_frozen(train, reach):
    before = {}

    def freeze(trainer, module, stage):
        next(reach(module)).requires_grad_(False)
        before.update({name: weight.clone() for name, weight in module.named_parameters()})

    module = train(callbacks=[LambdaCallback(setup=freeze)]).lightning_module
    same = [name for name, weight in module.named_parameters() if torch.equal(weight, before[name])]
    assert same == ["model.token_embedding.weight"]


def test_asking_for_weights_before_the_vocabulary_is_known_says_so():
    with pytest.raises(AttributeError, match="vocab_size"):
        _ = LanguageModelModule(ARCH).model


def test_a_scheduler_by_epochs_steps_although_the_data_has_none(train):
    class ByEpochs(LanguageModelModule):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    with pytest.warns(SetupWarning, match="every optimiser step"):
        assert curve(train(ByEpochs, max_steps=3).log_dir, "optim/lr") == [(1, 1.0), (3, 0.25)]


def test_what_cannot_work_is_refused_in_one_line(train, small_corpus):
    with pytest.raises(UserError, match="max_steps"):
        train(max_steps=-1, max_epochs=1)
    for tune in ("lr_find", "scale_batch_size"):
        with pytest.raises(UserError, match=f"Tuner.{tune}.*moe-lightning"):
            tuner = Tuner(Trainer(**QUIET, max_steps=2))
            getattr(tuner, tune)(
                LanguageModelModule(ARCH), datamodule=CorpusDataModule(source=str(small_corpus))
            )
    module = LanguageModelModule(ARCH)
    module.trainer = Trainer(**QUIET, strategy=ModelParallelStrategy(), devices=1)
    with pytest.raises(UserError, match="fsdp2"):
        module.setup("fit")


def test_each_callback_works_alone(train, fit_small):
    for callback, tag in (
        (moe_lightning.Probe(), "churn/layer_0"),
        (moe_lightning.Diagnosis(), "router_grad_norm/layer_0"),
        (moe_lightning.Dashboard(sample_tokens=2), "perf/tokens_per_second"),
    ):
        assert curve(train(callbacks=[callback]).log_dir, tag)[-1][0] == 8
    whole = train(callbacks=[moe_lightning.SafeCheckpoints("run", keep_every_n_steps=4)])
    assert_same_weights(load("run")[0], whole.lightning_module.model)
    earlier = "run/checkpoints/step-00000004.ckpt"
    assert_same_weights(train(callbacks=[moe_lightning.SafeCheckpoints("again")], ckpt_path=earlier), whole)
    for ckpt_path in (None, earlier):
        with pytest.raises(UserError, match="would be overwritten"):
            train(callbacks=[moe_lightning.SafeCheckpoints("run")], ckpt_path=ckpt_path)


def test_a_stock_lightning_cli_trains_and_continues(small_corpus, monkeypatch):
    keep = {"class_path": "ModelCheckpoint", "init_args": {"every_n_train_steps": 2, "save_top_k": -1}}
    flags = [
        *(f"--model.arch.{key}" for key in ("d_model=16", "n_layers=1", "context_length=16", "moe.top_k=1")),
        "--model.balancers={z: {class_path: ZLoss}, own: {class_path: tests.own.Mine}}",
        *(f"--data.{key}" for key in (f"source={small_corpus}", "batch_size=2", "val_tokens=64")),
        *(f"--trainer.{key}={value}" for key, value in {**QUIET, "max_steps": 4}.items()),
        f"--trainer.callbacks={json.dumps(keep)}",
    ]

    def cli(*words):
        monkeypatch.setattr(sys, "argv", ["cli", *words])
        return LightningCLI(LanguageModelModule, CorpusDataModule)

    whole = cli("fit", *flags)
    config, path = (
        "lightning_logs/version_0/config.yaml",
        "lightning_logs/version_0/checkpoints/epoch=0-step=2.ckpt",
    )
    assert_same_weights(cli("fit", f"--config={config}", f"--ckpt_path={path}").model, whole.model)
    assert EventAccumulator("lightning_logs/version_0").Reload().Histograms("expert_usage/layer_0")
    assert set(LanguageModelModule.load_from_checkpoint(path, allow=["tests.own"]).balancers) == {"z", "own"}
