"""The size of a job, without running it."""

from typing import Any, NamedTuple

import torch

from moe_lightning.config.trainer import TrainerConfig
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.vocabulary import ready_tokenizer
from moe_lightning.devices.cards import gpu_fault
from moe_lightning.errors import UserError
from moe_lightning.model.accounting import measure, twin_mismatch
from moe_lightning.model.architecture import Architecture
from moe_lightning.training.fitting.estimates import Needs, estimate_run
from moe_lightning.training.fitting.setup import RunSetup
from moe_lightning.training.fitting.trainer import count_processes, precision_on
from moe_lightning.training.summary import describe_model


class Job(NamedTuple):
    figures: dict[str, Any]  # under the names of summary.json, where it has them
    needs: Needs
    batch_size: int
    precision: str


def describe_job(setup: RunSetup) -> Job:
    data = setup.datamodule
    if not isinstance(data, CorpusDataModule):
        raise UserError("describe needs data.batch_size. Leave out your DataModule")
    arch = _with_vocabulary(setup, data)
    setup.build_module(arch)  # to refuse what fit would refuse
    config = setup.config.with_arch(arch).with_trainer(precision=_precision(setup.config.trainer))
    trainer = config.trainer
    processes = count_processes(trainer)
    windows = data.batch_size * trainer.accumulate_grad_batches * processes
    figures = {
        **describe_model(arch),
        "steps": trainer.max_steps,
        "tokens": trainer.max_steps * windows * arch.context_length,
        "processes": processes,
    }
    if arch.moe is not None:
        twin = arch.dense_twin()
        figures["twin_active_parameters"] = measure(twin).active_parameters
        figures["twin_d_ff"] = twin.d_ff
        figures["note"] = twin_mismatch(arch)
    return Job(figures, estimate_run(config, processes), data.batch_size, trainer.precision_name)


def _precision(trainer: TrainerConfig) -> str:
    """That of a run here. A config that asks for a card, where there is none, is sized for a recent one."""
    if trainer.precision is not None:
        return trainer.precision_name
    if trainer.accelerator in ("auto", "cuda", "gpu") and torch.cuda.is_available() and gpu_fault() is None:
        return precision_on("cuda", trainer)
    return "bf16-mixed" if trainer.accelerator in ("cuda", "gpu") else "32-true"


def _with_vocabulary(setup: RunSetup, data: CorpusDataModule) -> Architecture:
    """The text is read only if nothing else gives the vocabulary's size."""
    if setup.config.arch.vocab_size is not None:
        return setup.config.arch
    if data.tokenizer in ("char", "bpe"):
        return setup.open_data()
    return setup.arch_for(ready_tokenizer(data).vocab_size)
