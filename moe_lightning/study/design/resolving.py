"""From what the user asks to a study's arms and their trials, each checked as `fit` would check it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from moe_lightning.config.layers import Layer, merge, nest
from moe_lightning.config.run_config import TOP_LEVEL_KEYS, RunConfig
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.sources.mix import list_sources
from moe_lightning.errors import UserError, require
from moe_lightning.launch.provenance import digests, own_source
from moe_lightning.runs.record import RunRecord
from moe_lightning.study.design.arms import Arm, ArmSize, Controls, Study
from moe_lightning.study.design.controls import with_controls
from moe_lightning.study.design.definition import AUTOMATIC, ArmDefinition
from moe_lightning.study.design.request import StudyRequest
from moe_lightning.study.design.search import Search
from moe_lightning.study.design.trials import rate_trials, search_trials
from moe_lightning.study.design.twins import as_twin
from moe_lightning.training.causality import check_causality
from moe_lightning.training.fitting.setup import RunSetup

STREAMED_FILES = "the streamed files"


@dataclass(frozen=True)
class AsBegun:
    """What a study that has begun keeps, where a new release or library would give something else."""

    search: Search | None = None
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by arm folder, then dotted key


class OpenedData(NamedTuple):
    module: CorpusDataModule
    record: RunRecord  # of the first arm that read it
    inputs: dict[str, dict[str, str]]


class StudyResolver:
    def __init__(self, request: StudyRequest) -> None:
        self.request = request
        # One of each for every arm and trial, to tell which devices they use.
        self.trainers: list[Trainer] = []
        self.configs: list[RunConfig] = []
        self._opened: dict[str, OpenedData] = {}  # by the settings that decide the tokens

    def resolve(self, begun: AsBegun | None = None) -> Study:
        """Check every arm and trial, and read the data."""
        begun = begun or AsBegun()
        request = self.request
        definition = request.definition
        search = begun.search or definition.search
        offsets = {arm.seed_offset for arm in definition.arms}
        protocol = request.protocol.with_seeds(
            request.setup.config.seed_everything, offsets, search is not None
        )
        require(
            definition is not AUTOMATIC or request.setup.config.arch.moe is not None,
            "this config is dense, so there is no MoE to compare. Set --model.arch.moe.num_experts=8, "
            "or name the arms in a study file",
        )

        arms: dict[str, Arm] = {}
        for each in definition.arms:
            vary = partial(self._arm, each, begun.defaults.get(each.folder_name, {}))
            try:
                arm = vary({})
                require(
                    arm.uses_our_optimizer or not protocol.learning_rates,
                    "learning_rates tunes model.optim, and another optimiser takes its place. "
                    "Tune its own rate with search, as in optimizer.lr",
                )
            except UserError as error:
                if each.overrides:
                    raise UserError(f"arm {each.name}: {error}") from None
                raise
            trials = search_trials(arm, search, vary) if search else rate_trials(arm, protocol.learning_rates)
            arms[arm.name] = replace(arm, trials=trials)
        if search:
            check_all_are_used(search, list(arms.values()))
        self._check_scored_alike(list(arms.values()))
        controls: list[Controls] = []
        if request.why:  # last, since they are made of the MoEs as those will train
            all_arms, controls = with_controls(list(arms.values()))
            arms = {arm.name: arm for arm in all_arms}

        data = self._opened[data_key(arms[definition.baseline].config)].module
        return Study(
            title=definition.title,
            arms=list(arms.values()),
            baseline=arms[definition.baseline],
            protocol=protocol,
            data_sha256=data.data_sha256,
            corpus_tokens=data.train_tokens,
            leak=data.leak,
            search=search,
            records={name: self._record(arm) for name, arm in arms.items()},
            given={name: self._given(arm.definition) for name, arm in arms.items()},
            controls=controls,
        )

    def _arm(self, definition: ArmDefinition, defaults: Mapping[str, Any], trial_settings: Layer) -> Arm:
        setup = self.request.setup
        layers = [layer for layer in (definition.overrides, trial_settings) if layer]
        if layers:
            setup = setup.with_flags(*layers)
        arm = as_twin(self._with_precision(self._checked_arm(definition, setup)))

        kept = {key: value for key, value in defaults.items() if key not in trial_settings}
        if not kept:
            return arm
        values = arm.config.to_dict()
        for key, value in kept.items():
            merge(values, nest(key, value))
        as_begun = self._checked_arm(definition, RunSetup.from_config(RunConfig.from_dict(values)))
        return replace(as_begun, matched_total=arm.matched_total)

    def _with_precision(self, arm: Arm) -> Arm:
        """Fix the precision that this machine has just chosen for it, so that all its runs take that one.

        A cluster's login node cannot tell what the other nodes have, so there each job chooses.
        """
        if arm.config.trainer.precision is not None or self.request.slurm is not None:
            return arm
        return replace(arm, config=arm.config.with_trainer(precision=self.trainers[-1].precision))

    def _checked_arm(self, definition: ArmDefinition, setup: RunSetup) -> Arm:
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
        if config.model.check_causality:
            check_causality(arch, trainer.max_steps)
        tokens_per_step = data.windows_per_step(trainer) * arch.context_length
        return Arm(
            definition, config, ArmSize.of(arch), tokens_per_step, inputs=own_inputs(setup) | opened.inputs
        )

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
            self._opened[key] = OpenedData(data, record, inputs)
        return self._opened[key]

    def _record(self, arm: Arm) -> RunRecord:
        """The record that the arm's runs will have. The digests of its inputs stand for its origin."""
        record = self._opened[data_key(arm.config)].record
        training = replace(record.training, windows_per_step=arm.tokens_per_step // arm.arch.context_length)
        return replace(record, config=arm.config, training=training, command=None, origin=None)

    def _given(self, definition: ArmDefinition) -> dict[str, Any]:
        arguments = self.request.setup.arguments.with_flags(definition.overrides)
        files = [run_settings(layer) for _, layer in arguments.files]
        flags = [run_settings(layer) for layer in arguments.flags]
        return {
            "files": [layer for layer in files if layer],
            "flags": [layer for layer in flags if layer],
            "twin": definition.twin,
        }

    def _check_scored_alike(self, arms: list[Arm]) -> None:
        """Ask before training what will be asked of the finished runs."""
        first = self._record(arms[0])
        for arm in arms:
            variants = {f"arm {arm.name}": arm}
            variants |= {f"{trial.name} of arm {arm.name}": trial.arm for trial in arm.trials}
            for name, variant in variants.items():
                record = self._record(variant)
                require(record.model == first.model, f"{name}: its init_from brings another tokenizer")
                if reason := first.why_losses_differ_in_kind(record):
                    raise UserError(
                        f"the losses of arm {arms[0].name} and {name} would not compare, because {reason}. "
                        "Give all arms and trials one context length"
                    )


def data_key(config: RunConfig) -> str:
    """Arms with the same key read the same tokens, so their data is opened once."""
    data = config.to_dict()["data"] | {"batch_size": None, "num_workers": None}
    return repr([data, config.init_from, config.arch.context_length])


def run_settings(layer: Layer) -> Layer:
    """The part of a layer that decides what an arm trains, whatever its seeds and its folder."""
    keys = set(TOP_LEVEL_KEYS) - {"seed_everything", "run_dir", "check_memory"}
    return {key: value for key, value in layer.items() if key.removesuffix("+") in keys}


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


def check_all_are_used(search: Search, arms: list[Arm]) -> None:
    used = {key for arm in arms for trial in arm.trials for key in trial.settings}
    for key in search.settings:
        require(
            key in used,
            f"search names {key}, and no arm has a use for such a setting. `fit --print_config` lists them",
        )
