"""Lightning's private names. If one of these fails after an upgrade, mend `training/compat.py`."""

import re
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import ModelParallelStrategy

from moe_lightning.training.lightning import compat

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def test_counters_start_where_they_are_told_and_a_due_validation_is_foreseen(tmp_path):
    seen = []

    def note(trainer, module, outputs, batch, batch_idx):
        seen.append(
            (trainer.global_step, trainer.current_epoch, batch_idx, compat.validation_is_due(trainer))
        )

    trainer = Trainer(
        **QUIET, max_steps=10, limit_train_batches=3, callbacks=LambdaCallback(on_train_batch_end=note)
    )
    compat.start_at(trainer, step=7, batches=7, epoch=2, batch_in_epoch=1)
    trainer.fit(BoringModel())
    assert seen == [(8, 2, 1, False), (9, 2, 2, True), (10, 3, 0, False)]
    trainer.save_checkpoint(tmp_path / "theirs.ckpt")
    dumped = compat.dump_checkpoint(trainer)
    assert dumped.keys() == torch.load(tmp_path / "theirs.ckpt").keys() and compat.batches_done(dumped) == 10


def test_what_is_replaced_exists():
    trainer, strategy = Trainer(**QUIET), ModelParallelStrategy()
    loop = trainer.fit_loop.epoch_loop
    compat.drop_min_epochs(trainer)
    assert trainer.min_epochs == 0
    compat.leave_signals_alone(trainer)
    assert "register_signal_handlers" in trainer._run.__code__.co_names
    assert (
        "_broadcast_sigterm_tensor" in loop.advance.__code__.co_names
        and "_broadcast_sigterm_tensor" in vars(loop)
    )
    strategy.parallel_devices = [torch.device("cpu")] * 3
    before = dict(vars(strategy))
    compat.shard_over_all_processes(strategy)
    assert [(before[key], value) for key, value in vars(strategy).items() if before[key] != value] == [
        ("auto", 3)
    ]


def test_no_other_file_reaches_into_lightning():
    private = re.compile(
        r"\b(trainer|strategy|loop|logger)\._[a-z]|\.fit_loop\b|\._trainer\b|from lightning.* import _"
    )
    files = Path(compat.__file__).parents[1].rglob("*.py")
    assert [path.name for path in files if private.search(path.read_text())] == ["compat.py"]
