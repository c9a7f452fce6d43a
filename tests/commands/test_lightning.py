"""`fit` as a Lightning user meets it: each Trainer argument and callback, and classes of one's own."""

import inspect
import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Trainer, callbacks

from moe_lightning import LanguageModelModule, UserError, load
from moe_lightning.cli import run
from moe_lightning.errors import SetupWarning
from moe_lightning.runs.checkpoint import Checkpoint
from tests import own
from tests.callbacks import Spy, use
from tests.processes import Job
from tests.readers import contents, curve, summary, weights


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def callback(name, **arguments):
    return "--trainer.callbacks+=" + json.dumps({"class_path": name, "init_args": arguments})


def validated(trainer):
    return [entry["step"] for entry in trainer.lightning_module.run_state.history]


def has(trainer, kind):
    return any(isinstance(each, kind) for each in trainer.callbacks)


# For each argument a value, and what must then be true of the Trainer that has trained.
ACTS = {
    "accelerator": ("cpu", lambda t: t.strategy.root_device.type == "cpu"),
    "devices": ("1", lambda t: t.world_size == 1),
    "precision": ("64-true", lambda t: t.lightning_module.model.head.weight.dtype == torch.float64),
    "logger": ("false", lambda t: not list(Path("run").glob("events.*"))),
    "callbacks": ("tests.callbacks.Spy", lambda t: has(t, Spy)),
    "fast_dev_run": ("2", lambda t: validated(t) == [2] and not list(Path().iterdir())),
    "max_steps": ("3", lambda t: t.global_step == 3),
    "min_steps": ("3 --trainer.max_time=00:00:00:00", lambda t: t.global_step == 3),
    "max_time": ("00:01:00:00", lambda t: has(t, callbacks.Timer)),
    "limit_val_batches": ("1", lambda t: t.lightning_module.run_state.validation["val_tokens"] == 4 * 16),
    "overfit_batches": (
        "2",
        lambda t: Spy.batches[:2] == Spy.batches[2:] and Spy.batches[0] != Spy.batches[1],
    ),
    "val_check_interval": ("3", lambda t: validated(t) == [3, 4]),
    "num_sanity_val_steps": ("2", lambda t: t.num_sanity_val_batches == [2] and validated(t) == [4]),
    "log_every_n_steps": ("2", lambda t: [step for step, _ in curve("run", "train/loss")] == [1, 2, 4]),
    "enable_progress_bar": ("false", lambda t: "StepProgress" not in str(t.callbacks)),
    "enable_model_summary": ("true", lambda t: has(t, callbacks.ModelSummary)),
    "accumulate_grad_batches": ("2", lambda t: len(Spy.batches) == 8),
    "gradient_clip_val": ("0.01", lambda t: torch.nn.utils.get_total_norm(Spy.gradients) < 0.0101),
    "gradient_clip_algorithm": (
        "value --trainer.gradient_clip_val=0.001",
        lambda t: max(each.abs().max() for each in Spy.gradients) == torch.tensor(0.001),
    ),
    "deterministic": ("true", lambda t: torch.are_deterministic_algorithms_enabled()),
    "benchmark": ("true", lambda t: torch.backends.cudnn.benchmark),
    "inference_mode": ("true", lambda t: t.validate_loop.inference_mode and validated(t) == [4]),
    "use_distributed_sampler": ("true", lambda t: validated(t) == [4]),
    "profiler": ("simple", lambda t: "training_step" in t.profiler.summary()),
    "detect_anomaly": ("true", lambda t: Spy.detected_anomalies),
    "plugins": ("DoublePrecision", lambda t: t.lightning_module.model.head.weight.dtype == torch.float64),
    "sync_batchnorm": ("true", lambda t: validated(t) == [4]),
    "default_root_dir": ("there --run_dir=null", lambda t: Path("there/defaults-0/summary.json").exists()),
    "enable_autolog_hparams": (
        "false",
        lambda t: b"hparams" not in next(Path("run").glob("events.*")).read_bytes(),
    ),
}
REFUSED = {
    "max_epochs": ("2", "max_steps"),
    "min_epochs": ("2", "min_steps"),
    "limit_train_batches": ("2", "max_steps"),
    "check_val_every_n_epoch": ("1", "val_check_interval"),
    "reload_dataloaders_every_n_epochs": ("1", "steps"),
    "barebones": ("true", "bench"),
    "model_registry": ("mine", "export"),
}
WARNED = {"limit_test_batches": "1", "limit_predict_batches": "1", "enable_checkpointing": "false"}
IN_SEVERAL_PROCESSES = {"strategy", "num_nodes"}  # tests/parallel


def test_every_trainer_argument_has_been_thought_of():
    arguments = set(inspect.signature(Trainer).parameters)
    assert arguments == {*ACTS, *REFUSED, *WARNED, *IN_SEVERAL_PROCESSES}


@pytest.mark.parametrize("name", ACTS)
def test_a_trainer_argument_acts(name, fit_small):
    value, holds = ACTS[name]
    try:
        fit_small("run", *f"--trainer.{name}={value}".split(), *([use("Spy")] if name != "callbacks" else []))
        assert holds(Spy.trainer)
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark = False


def assert_refused(fit_small, cure, *flags):
    with pytest.raises(UserError, match=cure) as error:
        fit_small("run", *flags)
    assert "\n" not in str(error.value) and not Path("run").exists()


@pytest.mark.parametrize("name", REFUSED)
def test_a_trainer_argument_is_refused_with_our_way(name, fit_small):
    assert_refused(fit_small, f"{name}.*{REFUSED[name][1]}", f"--trainer.{name}={REFUSED[name][0]}")


def test_trainer_arguments_without_effect_say_so(fit_small):
    with pytest.warns(SetupWarning) as caught:
        fit_small("run", *(f"--trainer.{name}={value}" for name, value in WARNED.items()))
    assert {
        re.match(r"trainer\.(\w+) has no effect", str(each.message))[1]
        for each in caught
        if each.category is SetupWarning
    } == set(WARNED)


def logged(tag):
    return any(tag in name for name in Spy.trainer.logged_metrics)


# For each callback its arguments, and what must then be true of the output.
CALLBACK_ACTS = {
    "DeviceStatsMonitor": ({"cpu_stats": False}, lambda out: "step 4/4" in out),
    "EarlyStopping": ({"monitor": "train/loss", "stopping_threshold": 100}, lambda out: "step 2 of 4" in out),
    "EMAWeightAveraging": ({}, lambda out: "current_model_state" in Checkpoint("run").contents),
    "WeightAveraging": ({}, lambda out: "current_model_state" in Checkpoint("run").contents),
    "LambdaCallback": ({"on_train_end": "builtins.print"}, lambda out: "Trainer object" in out),
    "LearningRateMonitor": ({}, lambda out: len(curve("run", "lr-AdamW/pg1")) >= 4),
    "ModelCheckpoint": (
        {"monitor": "val/loss"},
        lambda out: load(next(Path("run/model_checkpoints").iterdir())),
    ),
    "ModelSummary": ({}, lambda out: "step 4/4" in out),
    "RichModelSummary": ({}, lambda out: "Trainable params" in out),
    "RichProgressBar": ({}, lambda out: "Epoch 0" in out and "step 4/4" not in out),
    "TQDMProgressBar": ({}, lambda out: "train/loss" in out and "step 4/4" not in out),
    "SpikeDetection": ({}, lambda out: "step 4/4" in out),
    "ThroughputMonitor": ({"batch_size_fn": "builtins.len"}, lambda out: logged("train/samples")),
    "Timer": ({"duration": "00:00:00:00"}, lambda out: "the time ran out" in out),
}
CALLBACK_REFUSED = {
    "BackboneFinetuning": ({}, "init_from"),
    "BasePredictionWriter": ({}, "generate"),
    "BatchSizeFinder": ({}, "describe"),
    "GradientAccumulationScheduler": ({"scheduling": {0: 2}}, "accumulate_grad_batches"),
    "LearningRateFinder": ({}, "compare"),
    "ModelPruning": ({"pruning_fn": "l1_unstructured"}, "loaded model"),
    "OnExceptionCheckpoint": ({"dirpath": "somewhere"}, "signal"),
    "StochasticWeightAveraging": ({"swa_lrs": 0.1}, "EMAWeightAveraging"),
}
BASE_CLASSES = {"BaseFinetuning", "Callback", "Checkpoint", "ProgressBar"}


def test_every_built_in_callback_has_been_thought_of():
    assert set(callbacks.__all__) == {*CALLBACK_ACTS, *CALLBACK_REFUSED, *BASE_CLASSES}


@pytest.mark.parametrize("name", CALLBACK_ACTS)
def test_a_built_in_callback_acts(name, fit_small, capsys):
    arguments, holds = CALLBACK_ACTS[name]
    often = "--trainer.val_check_interval=2", "--trainer.log_every_n_steps=1"
    fit_small("run", *often, use("Spy"), callback(f"lightning.pytorch.callbacks.{name}", **arguments))
    assert holds(capsys.readouterr().out) and has(Spy.trainer, getattr(callbacks, name))


@pytest.mark.parametrize("name", CALLBACK_REFUSED)
def test_a_built_in_callback_is_refused_with_our_way(name, fit_small):
    arguments, cure = CALLBACK_REFUSED[name]
    assert_refused(fit_small, f"{name}.*{cure}", callback(f"lightning.pytorch.callbacks.{name}", **arguments))


@pytest.mark.parametrize("name", ["ModelCheckpoint", "EMAWeightAveraging"])
def test_what_needs_a_whole_model_is_refused_under_sharding(name, fit_small):
    assert_refused(fit_small, f"{name}.*sharded", callback(name), "--trainer.strategy=fsdp2")


def test_early_stopping_says_why_and_the_same_command_changes_nothing(fit_small, capsys):
    flags = ["--trainer.max_steps=9", "--trainer.val_check_interval=1", "--trainer.callbacks=EarlyStopping"]
    flags += ["--trainer.callbacks.monitor=val/loss", "--trainer.callbacks.min_delta=9"]
    folder = fit_small("run", *flags, "--trainer.callbacks.patience=1")
    assert "stopped at step 2 of 9: EarlyStopping: Monitored metric val/loss" in capsys.readouterr().out
    before = contents(folder)
    fit_small("run", *flags, "--trainer.callbacks.patience=1")
    assert "stopped early: EarlyStopping" in capsys.readouterr().out and contents(folder) == before
    assert summary(fit_small("run", *flags, "--trainer.callbacks.patience=4"))["steps"] == 5


@pytest.mark.parametrize("name", ["EarlyStopping", "ModelCheckpoint"])
def test_monitoring_a_name_that_is_not_logged_lists_those_that_are(fit_small, name):
    with pytest.raises(UserError, match=r"val_loss.*val/loss") as error:
        fit_small("run", "--trainer.val_check_interval=1", callback(name, monitor="val_loss"))
    assert "\n" not in str(error.value)


def test_each_attempt_gets_the_whole_of_max_time(fit_small, monkeypatch, capsys):
    monkeypatch.setattr("lightning.pytorch.callbacks.timer.time", Spy)  # a second for each batch
    flags = ["--trainer.max_steps=5", "--trainer.accumulate_grad_batches=2", use("Spy")]
    for steps in (2, 4, 5):
        assert summary(fit_small("run", *flags, "--trainer.max_time=00:00:00:05"))["steps"] == steps
        assert ("the time ran out" in capsys.readouterr().out) == (steps < 5)
    torch.testing.assert_close(weights("run"), weights(fit_small("whole", *flags)), rtol=0, atol=0)


def test_averaged_weights_are_those_that_are_validated_and_saved_and_they_continue(fit_small, capsys):
    flags = [
        callback("EMAWeightAveraging", decay=0.5),
        "--checkpoint.keep_every_n_steps=2",
        "--model.optim.lr=0.03",
    ]
    folder = fit_small("run", *flags)
    capsys.readouterr()
    run(["validate", str(folder / "checkpoints/best.ckpt"), "--json"])
    assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(
        summary(folder)["val_loss"], abs=1e-6
    )
    continued = fit_small("continued", *flags, f"--ckpt_path={folder}/checkpoints/step-00000002.ckpt")
    torch.testing.assert_close(weights(continued), weights(folder), rtol=0, atol=0)


def test_the_rate_monitor_shows_the_rate_that_each_step_used(fit_small):
    folder = fit_small(
        "run",
        callback("LearningRateMonitor", logging_interval="step"),
        "--trainer.log_every_n_steps=1",
        "--model.optim.warmup_steps=2",
    )
    theirs, ours = ([value for _, value in curve(folder, tag)] for tag in ("lr-AdamW/pg1", "optim/lr"))
    assert theirs == ours and ours[:2] == pytest.approx([0.0015, 0.003])


@pytest.mark.slow
def test_reports_and_warnings_are_shown(small_flags, tmp_path):
    csv = {"class_path": "CSVLogger", "init_args": {"save_dir": str(tmp_path / "csv"), "version": 0}}
    flags = [
        *small_flags,
        f"--trainer.logger={json.dumps(csv)}",
        "--model.arch.moe.router.class_path=tests.own.Talkative",
    ]
    first = Job(tmp_path / "run", [*flags, "--trainer.profiler=simple", callback("ModelSummary")])
    assert first.finish() and "Trainable params" in first.output
    assert "warning: my router has something to say" in first.output
    assert "FIT Profiler Report" in first.output
    again = Job(tmp_path / "run", [*flags, "--trainer.max_steps=5"])
    assert again.finish() and re.search("warning: .*exists and is not empty", again.output)


def test_ckpt_path_continues_into_another_folder_and_never_overwrites_a_later_checkpoint(fit_small, capsys):
    keep = callback("ModelCheckpoint", every_n_train_steps=1, save_top_k=-1, filename="{step}")
    folder = fit_small("run", "--checkpoint.keep_every_n_steps=2", "--model.arch.dropout=0.1", keep)
    assert sorted(path.name for path in folder.glob("checkpoints/step*")) == [
        "step-00000002.ckpt",
        "step-00000004.ckpt",
    ]
    before = contents(folder)
    for number, name in enumerate(["checkpoints/step-00000002.ckpt", "model_checkpoints/step=1.ckpt"]):
        again = ["fit", f"--config={folder}", f"--ckpt_path={folder / name}"]
        run(again)
        torch.testing.assert_close(weights(f"runs/run-{number}"), weights(folder), rtol=0, atol=0)
        with pytest.raises(UserError, match="would overwrite"):
            run([*again, f"--run_dir={folder}"])
    capsys.readouterr()
    run([*again, "--run_dir=runs/run-1"])
    assert "has finished" in capsys.readouterr().out and contents(folder) == before


def test_ckpt_path_takes_a_trainers_checkpoint(fit_small, small_corpus):
    from moe_lightning import Architecture, CorpusDataModule, MoEConfig

    module = LanguageModelModule(Architecture(None, 16, 2, 2, 16, 32, moe=MoEConfig(4)), seed=0)
    keep = callbacks.ModelCheckpoint("own", "{step}", every_n_train_steps=2, save_top_k=-1)
    data = CorpusDataModule(source=str(small_corpus), batch_size=4, val_tokens=300)
    Trainer(accelerator="cpu", max_steps=4, callbacks=[keep], enable_progress_bar=False).fit(module, data)
    continued = fit_small("run", "--ckpt_path=own/step=2.ckpt")
    torch.testing.assert_close(weights(continued), module.model.state_dict(), rtol=0, atol=0)


SGD = ["--optimizer=torch.optim.SGD", "--optimizer.lr=0.1", "--optimizer.momentum=0.9"]
HALVING = ["--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.5"]
PLATEAU = ["--lr_scheduler=lightning.pytorch.cli.ReduceLROnPlateau", "--lr_scheduler.monitor=val/loss"]
PLATEAU += ["--lr_scheduler.patience=0", "--lr_scheduler.threshold=0.9", "--trainer.val_check_interval=1"]


@pytest.mark.parametrize(
    "flags, rates",
    [
        (SGD, [0.1] * 4),
        (SGD + HALVING, [0.1, 0.05, 0.025, 0.0125]),
        (HALVING, [0.003, 0.0015, 0.00075, 0.000375]),
        (SGD + PLATEAU, [0.1, 0.1, 0.01, 0.001]),
        (["--model=tests.own.WithSGD"], [0.1, 0.05, 0.025, 0.0125]),
    ],
)
def test_an_optimiser_and_a_scheduler_take_the_place_of_ours_and_continue_exactly(fit_small, flags, rates):
    flags = [*flags, "--trainer.log_every_n_steps=1", "--checkpoint.keep_every_n_steps=2"]
    folder = fit_small("run", *flags)
    assert [rate for _, rate in curve(folder, "optim/lr")] == pytest.approx(rates)
    run(
        [
            "fit",
            f"--config={folder}",
            f"--ckpt_path={folder}/checkpoints/step-00000002.ckpt",
            "--run_dir=again",
        ]
    )
    torch.testing.assert_close(weights("again"), weights(folder), rtol=0, atol=0)


def test_an_optimisers_setting_acts_or_is_refused(fit_small):
    assert_refused(fit_small, "model.optim.lr would do nothing", *SGD, "--model.optim.lr=0.5")
    assert_refused(fit_small, "nesterow", *SGD, "--optimizer.nesterow=true")
    folder = fit_small("run", *SGD)
    fit_small("run", *SGD, "--optimizer.lr=0.25", "--trainer.max_steps=5")
    assert curve(folder, "optim/lr")[-1] == (5, 0.25)
    with pytest.raises(UserError, match=r"optimizer was torch\.optim\.SGD"):
        fit_small("run", "--trainer.max_steps=6")


def test_a_subclass_takes_its_own_settings_by_flag_or_class_path_and_keeps_its_own_weights(fit_small):
    keep = "--checkpoint.keep_every_n_steps=2"
    folder = fit_small(
        "run", "--model=tests.own.Scaled", "--model.factor=2", keep, "--trainer.log_every_n_steps=1"
    )
    assert curve(folder, "own/factor")[-1][1] == 2
    module = own.Scaled.load_from_checkpoint(folder)
    assert module.factor == 2 and module.offset < 1
    Path("own.yaml").write_text(
        "model: {class_path: tests.own.Scaled, init_args: {factor: 2, arch: {d_ff: 99}}}"
    )
    again = fit_small("again", "--config=own.yaml", f"--ckpt_path={folder}/checkpoints/step-00000002.ckpt")
    torch.testing.assert_close(
        own.Scaled.load_from_checkpoint(again).state_dict(), module.state_dict(), rtol=0, atol=0
    )
    with pytest.raises(UserError, match=r"must call super\(\)\.on_save_checkpoint"):
        fit_small("lost", "--model=tests.own.Forgetful")
    fit_small("deaf", "--model=tests.own.Deaf")
    with pytest.raises(UserError, match=r"must call super\(\)\.on_load_checkpoint"):
        fit_small("deaf", "--model=tests.own.Deaf", "--trainer.max_steps=5")


def test_a_datamodule_of_ones_own_trains_and_continues(capsys):
    flags = ["fit", "--config=tiny_top2", "--data=tests.own.Counting", "--data.batch_size=4", "--run_dir=run"]
    flags += ["--trainer.val_check_interval=3", "--trainer.accelerator=cpu", "--monitor.pictures=false"]
    with pytest.raises(UserError, match="vocab_size"):
        run([*flags, "--model.arch.vocab_size=null"])
    for steps in (3, 7):
        run([*flags, "--model.arch.vocab_size=20", f"--trainer.max_steps={steps}"])
    result = summary(Path("run"))
    assert [entry["step"] for entry in result["history"]] == [3, 6, 7]
    assert (result["tokens"], result["val_bits_per_byte"]) == (7 * 4 * 8, None)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"] == {
        "class_path": "tests.own.Counting",
        "rows": 12,
        "batch_size": 4,
    }
    assert load("run")[1] is None
    with pytest.raises(UserError, match="no tokenizer"):
        run(["generate", "run"])


def test_help_has_our_settings_before_lightnings(capsys):
    with pytest.raises(SystemExit):
        run(["fit", "--help"])
    text = capsys.readouterr().out
    places = [
        text.index(f"  --{key}")
        for key in ("run_dir", "model.arch.d_model", "data.source", "trainer.devices")
    ]
    assert places == sorted(places)
