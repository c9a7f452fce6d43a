"""What a logger of the user's learns of a run. MLflow and W&B are tried where they are installed."""

import json
import sys
from unittest.mock import Mock

import pytest
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import (
    CSVLogger,
    Logger,
    MLFlowLogger,
    TensorBoardLogger,
    WandbLogger,
    mlflow,
    wandb,
)

from moe_lightning import Architecture, CorpusDataModule, LanguageModelModule, SafeCheckpoints
from moe_lightning.runs.flat_settings import flatten, without_credentials
from moe_lightning.training.lightning import compat

ARCH = Architecture(d_model=16, n_layers=1, n_heads=2, d_ff=16, context_length=16)
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Noting(Logger):
    name = "noting"
    version = 0
    calls = []  # noqa: RUF012

    def __init__(self, api_key: str = ""):
        super().__init__()

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, params):
        Noting.calls.append(params)


class Tuned(LanguageModelModule):
    def __init__(self, strength=0.5, **settings):
        super().__init__(**settings)
        self.save_hyperparameters()


def logger_flag(class_path, **arguments):
    return f"--trainer.logger={json.dumps({'class_path': class_path, 'init_args': arguments})}"


def test_a_logger_gets_every_setting_and_the_name_and_then_each_change(fit_small, small_corpus, tmp_path):
    Noting.calls.clear()
    (tmp_path / "study.json").write_text("{}")
    flags = [
        logger_flag(f"{__name__}.Noting", api_key="hush"),
        "--seed_everything=7",
        "--model.optim.lr=0.002",
    ]
    folder = fit_small("arms/moe/seed-7", *flags)
    fit_small("arms/moe/seed-7", *flags, "--model.optim.lr=0.001", "--trainer.max_steps=5")
    first, second = Noting.calls
    assert first["run_name"] == f"{tmp_path.name}/arms/moe/seed-7"
    assert (first["data.source"], first["data.batch_size"]) == (str(small_corpus), 4)
    assert (first["seed_everything"], first["trainer.max_steps"], first["model.optim.lr"]) == (7, 4, 0.002)
    stored = yaml.safe_load((folder / "config.yaml").read_text())
    left_out = {key for key, _ in flatten(stored) if key not in first}
    of_logger = {"trainer.logger.class_path", "trainer.logger.init_args.api_key"}
    assert left_out == {"ckpt_path", "allow", "check_memory", *of_logger}
    assert "hush" not in str(Noting.calls)
    assert second["model.optim.lr"] == 0.001
    assert second["changes.0"] == "after step 4, model.optim.lr was 0.002 and is now 0.001"


def test_under_your_own_trainer_it_gets_your_hyperparameters_too(small_corpus, tmp_path):
    Noting.calls.clear()
    loggers = [Noting(), CSVLogger(tmp_path, "csv"), TensorBoardLogger(tmp_path, "board")]
    trainer = Trainer(max_steps=1, logger=loggers, callbacks=SafeCheckpoints(tmp_path / "mine"), **QUIET)
    module = Tuned(arch=ARCH, seed=3)
    trainer.fit(module, CorpusDataModule(source=str(small_corpus), batch_size=2, val_tokens=64))
    (logged,) = Noting.calls
    expected = {"run_name": "mine", "strength": 0.5, "seed_everything": 3, "data.batch_size": 2}
    expected |= {"model.arch.d_model": 16, "trainer.max_steps": 1, "trainer.num_devices": 1}
    assert expected.items() <= logged.items()
    assert "arch" not in logged and "monitor.pictures" not in logged  # this Trainer has no such setting
    for name in ("csv", "board"):
        assert yaml.safe_load((tmp_path / name / "version_0/hparams.yaml").read_text()) == logged
    assert compat.hyperparameters_to_log(trainer)["strength"] == 0.5  # for the module's next Trainer


def test_keys_suit_any_logger_and_addresses_lose_their_credentials():
    mix = {"../a *.txt": 3, "https://me:hush@localhost/b.txt?signature=hush": {"weight": 1}}
    assert dict(flatten(without_credentials({"source": mix, "betas": (0.9, 0.95)}))) == {
        "source.0.name": "../a *.txt",
        "source.0.value": 3,
        "source.1.name": "https://localhost/b.txt",
        "source.1.value.weight": 1,
        "betas": [0.9, 0.95],
    }
    assert without_credentials("hf://datasets/a/b@main/part-?.jsonl") == "hf://datasets/a/b@main/part-?.jsonl"


def test_a_name_or_an_id_that_the_user_gave_wins(monkeypatch):
    """Neither logger needs more of its library than this until it opens a run."""
    monkeypatch.setattr(wandb, "_WANDB_AVAILABLE", True)
    monkeypatch.setattr(mlflow, "_MLFLOW_AVAILABLE", True)
    monkeypatch.setitem(sys.modules, "mlflow.tracking", Mock())
    for given, expected in [({}, "ours"), ({"name": "mine"}, "mine"), ({"id": "a1"}, None)]:
        logger = WandbLogger(**given)
        compat.name_wandb_run(logger, "ours")
        assert logger._wandb_init["name"] == expected
    tagged = {"tags": {"mlflow.runName": "mine"}}
    for given, expected in [
        ({}, "ours"),
        ({"run_name": "mine"}, "mine"),
        ({"run_id": "a1"}, None),
        (tagged, None),
    ]:
        logger = MLFlowLogger(**given)
        compat.name_mlflow_run(logger, "ours")
        assert logger._run_name == expected


@pytest.fixture
def offline(monkeypatch, tmp_path):
    switches = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    switches |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    switches |= {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in switches.items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
def test_mlflow_has_the_name_and_takes_a_changed_setting(fit_small, small_corpus, tmp_path, offline):
    tracking = pytest.importorskip("mlflow.tracking")
    store = f"file:{tmp_path / 'mlruns'}"
    flags = [logger_flag("MLFlowLogger", tracking_uri=store), f"--data.source={{{small_corpus}: 2}}"]
    fit_small("tiny-3", *flags, "--model.optim.lr=0.002")
    client = tracking.MlflowClient(store)
    experiment = client.get_experiment_by_name("lightning_logs").experiment_id
    (run,) = client.search_runs([experiment])
    assert run.info.run_name == "tiny-3"
    assert (run.data.params["data.source.0.name"], run.data.params["data.batch_size"]) == (
        str(small_corpus),
        "4",
    )

    same_run = logger_flag("MLFlowLogger", tracking_uri=store, run_id=run.info.run_id)
    fit_small("tiny-3", *flags, same_run, "--model.optim.lr=0.001", "--trainer.max_steps=5")
    (run,) = client.search_runs([experiment])
    assert (run.data.params["model.optim.lr"], run.data.tags["model.optim.lr"]) == ("0.002", "0.001")
    assert run.data.params["changes.0"] == "after step 4, model.optim.lr was 0.002 and is now 0.001"
    assert [each.step for each in client.get_metric_history(run.info.run_id, "val/loss")] == [4, 5]


@pytest.mark.slow
def test_each_fit_of_one_process_is_a_wandb_run_of_its_own(fit_small, tmp_path, offline, monkeypatch):
    library = pytest.importorskip("wandb")
    finished = []
    finish = library.Run.finish

    def noting_finish(run, *arguments):
        finished.append((run.name, run.config["seed_everything"], run.config["data.batch_size"]))
        finish(run, *arguments)

    monkeypatch.setattr(library.Run, "finish", noting_finish)
    try:
        fit_small("tiny-0", logger_flag("WandbLogger", save_dir=str(tmp_path)))
        fit_small(
            "tiny-1", logger_flag("WandbLogger", save_dir=str(tmp_path), name="mine"), "--seed_everything=1"
        )
    finally:
        library.teardown()
    assert finished == [("tiny-0", 0, 4), ("mine", 1, 4)]
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 2
