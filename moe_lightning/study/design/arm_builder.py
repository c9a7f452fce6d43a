"""Makes one arm of its definition: reads its data, and checks it as `fit` would."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from moe_lightning.config.layers import Layer, merge, nest
from moe_lightning.config.run_config import RunConfig
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.sources.mix import list_sources
from moe_lightning.errors import UserError, require
from moe_lightning.launch.provenance import digests, own_source
from moe_lightning.runs.record import RunRecord
from moe_lightning.study.design.arms import Arm, ArmSize, ArmText
from moe_lightning.study.design.definition import ArmDefinition
from moe_lightning.study.design.held_out import with_shared_val_source
from moe_lightning.study.design.request import StudyRequest
from moe_lightning.study.design.twins import total_to_match, twin_config
from moe_lightning.training.causality import check_causality
from moe_lightning.training.fitting.setup import RunSetup

STREAMED_FILES = "the streamed files"


class OpenedData(NamedTuple):
    module: CorpusDataModule
    record: RunRecord  # of the first arm that read it
    inputs: dict[str, dict[str, str]]
    text: ArmText


class ArmBuilder:
    def __init__(self, request: StudyRequest) -> None:
        self.request = request
        self.scoring: Layer = {}  # what makes all arms score one text, if they would not by themselves
        # One of each for every arm and trial, to tell which devices they use.
        self.trainers: list[Trainer] = []
        self.configs: list[RunConfig] = []
        self._opened: dict[str, OpenedData] = {}  # by the settings that decide the tokens

    def build(self, definition: ArmDefinition, defaults: Mapping[str, Any], trial_settings: Layer) -> Arm:
        """`defaults` are those that the arm's study began with, where today's would be others."""
        setup = self.request.setup
        own = with_shared_val_source(definition.overrides, setup.config)
        layers = [layer for layer in (own, self.scoring, trial_settings) if layer]
        if layers:
            setup = setup.with_flags(*layers)
        arm = self._with_precision(self._checked_arm(definition, setup, definition.twin))

        kept = {key: value for key, value in defaults.items() if key not in trial_settings}
        if not kept:
            return arm
        values = arm.config.to_dict()
        for key, value in kept.items():
            merge(values, nest(key, value))
        setup = RunSetup.from_config(RunConfig.from_dict(values))
        as_begun = self._checked_arm(definition, setup, twin=None)  # these values are the twin's already
        return replace(as_begun, matched_total=arm.matched_total)

    def _with_precision(self, arm: Arm) -> Arm:
        """Fix the precision that this machine has just chosen for it, so that all its runs take that one.

        A cluster's login node cannot tell what the other nodes have, so there each job chooses.
        """
        if arm.config.trainer.precision is not None or self.request.slurm is not None:
            return arm
        return replace(arm, config=arm.config.with_trainer(precision=self.trainers[-1].precision))

    def _checked_arm(self, definition: ArmDefinition, setup: RunSetup, twin: str | None) -> Arm:
        data = setup.datamodule
        if not isinstance(data, CorpusDataModule):
            raise UserError(
                "a study must know its arms' tokens. Use data.source, or subclass CorpusDataModule"
            )
        trainer = self._planning_trainer(setup)
        self.trainers.append(trainer)
        self.configs.append(setup.config)
        opened = self._open_data(setup, data, trainer)
        arch = setup.build_module(setup.arch_for(opened.module.text_tokenizer.vocab_size)).arch
        config = replace(setup.config.with_arch(arch), run_dir=None)
        check_whole_runs(config, trainer)
        config = twin_config(config, twin)
        check_model(config)
        tokens_per_step = data.windows_per_step(trainer) * arch.context_length
        inputs = own_inputs(setup) | opened.inputs
        size = ArmSize.of(config.arch)
        matched_total = total_to_match(arch, twin)
        return Arm(definition, config, size, tokens_per_step, matched_total, inputs, text=opened.text)

    def _planning_trainer(self, setup: RunSetup) -> Trainer:
        """A Trainer with the run's number of processes. A cluster's login node need not have its devices."""
        if self.request.slurm is None:
            return setup.build_trainer()
        trainer = setup.config.trainer
        require(
            str(trainer.devices).isdigit() or trainer.devices == trainer.strategy == "auto",
            "with --launcher=slurm, trainer.devices must be the number of devices of one run",
        )
        return setup.build_trainer(accelerator="cpu")

    def _open_data(self, setup: RunSetup, data: CorpusDataModule, trainer: Trainer) -> OpenedData:
        key = data_key(setup.config)
        if key not in self._opened:
            record = setup.describe(setup.open_data(), trainer)
            inputs = {STREAMED_FILES: streamed_files(data)} if data.stream else {}
            text = ArmText(data.train_tokens, record.training.bytes_per_token, data.filled_share())
            self._opened[key] = OpenedData(data, record, inputs, text)
        return self._opened[key]

    def data_of(self, arm: Arm) -> OpenedData:
        return self._opened[data_key(arm.config)]

    def record_of(self, arm: Arm) -> RunRecord:
        """The record that the arm's runs will have. The digests of its inputs stand for its origin."""
        record = self.data_of(arm).record
        training = replace(record.training, windows_per_step=arm.tokens_per_step // arm.arch.context_length)
        return replace(record, config=arm.config, training=training, command=None, origin=None)


def data_key(config: RunConfig) -> str:
    """Arms with the same key read the same tokens, so their data is opened once."""
    data = config.to_dict()["data"] | {"batch_size": None, "num_workers": None}
    return repr([data, config.init_from, config.arch.context_length])


def own_inputs(setup: RunSetup) -> dict[str, dict[str, str]]:
    """The digests of the user's code and weights, by what they are."""
    sources = own_source(setup.config.to_dict())
    inputs = {f"the source of {module}": digests([file]) for module, file in sources.items()}
    if setup.start is not None:
        path = setup.start.path
        files = sorted(path.resolve().iterdir()) if path.is_dir() else [path]
        inputs["the weights of init_from"] = digests(files)
    return inputs


def streamed_files(data: CorpusDataModule) -> dict[str, str]:
    """A stream has no hash of its text, so its files get digests."""
    sources = list_sources(data.data_settings.weighted_sources())
    files = [file for listed in sources.values() for file in listed]
    remote = {file.path: f"{file.size} {file.stamp}" for file in files if "://" in file.path}
    return digests([Path(file.path) for file in files if file.path not in remote]) | remote


def check_whole_runs(config: RunConfig, trainer: Trainer) -> None:
    require(trainer.limit_val_batches, "a study compares validation losses. Unset trainer.limit_val_batches")
    require(trainer.num_nodes == 1, "each run of a study trains on one machine. Set trainer.num_nodes=1")
    shortcuts = {
        "ckpt_path": config.ckpt_path,
        "trainer.fast_dev_run": config.trainer.fast_dev_run,
        "trainer.overfit_batches": config.trainer.overfit_batches,
    }
    for key, value in shortcuts.items():
        require(not value, f"a study trains each run from end to end. Leave out {key}")


def check_model(config: RunConfig) -> None:
    """Give it the model that trains. A part of the user's may work in an MoE and not in its twin."""
    if config.model.check_causality:
        check_causality(config.arch, config.trainer.max_steps)
