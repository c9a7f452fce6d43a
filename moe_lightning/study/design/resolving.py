"""From what the user asks to a study's arms and their trials, each checked as `fit` would check it."""

import math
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
from moe_lightning.runs.comparing import PART_OF_THE_TEXT, unit_of, why_not_comparable
from moe_lightning.runs.record import RunRecord
from moe_lightning.study.design.arms import Arm, ArmSize, ArmText, Controls, Study, leak_in
from moe_lightning.study.design.controls import with_controls
from moe_lightning.study.design.definition import AUTOMATIC, ArmDefinition
from moe_lightning.study.design.equal_training import STEPS, equal_steps, has_own_steps
from moe_lightning.study.design.held_out import cure_for, one_text_for, with_shared_val_source
from moe_lightning.study.design.protocol import StudyProtocol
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
    budget_steps: int | None = None


class OpenedData(NamedTuple):
    module: CorpusDataModule
    record: RunRecord  # of the first arm that read it
    inputs: dict[str, dict[str, str]]
    text: ArmText


class StudyResolver:
    def __init__(self, request: StudyRequest) -> None:
        self.request = request
        # One of each for every arm and trial, to tell which devices they use.
        self.trainers: list[Trainer] = []
        self.configs: list[RunConfig] = []
        self._opened: dict[str, OpenedData] = {}  # by the settings that decide the tokens
        self._scoring: Layer = {}  # what makes all arms score one text, if they would not by themselves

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

        self._scoring = {}
        arms = self._arms(begun, search, protocol)
        if not self._score_the_same_tokens(arms):
            ordered = {definition.baseline: arms[definition.baseline], **arms}
            settings = {name: self._data_of(arm).module.data_settings for name, arm in ordered.items()}
            self._scoring = {"data": one_text_for(settings)}
            arms = self._arms(begun, search, protocol)
        self._check_losses_compare(arms, begun)
        controls: list[Controls] = []
        if request.why:  # last, since they are made of the MoEs as those will train
            all_arms, controls = with_controls(list(arms.values()))
            arms = {arm.name: arm for arm in all_arms}

        data = self._data_of(arms[definition.baseline]).module
        records = {name: self._record(arm) for name, arm in arms.items()}
        return Study(
            title=definition.title,
            arms=list(arms.values()),
            baseline=arms[definition.baseline],
            protocol=protocol,
            data_sha256=data.data_sha256,
            corpus_tokens=data.train_tokens,
            leak=leak_in(records),
            search=search,
            records=records,
            given={name: self._given(arm.definition) for name, arm in arms.items()},
            controls=controls,
            budget_seconds=request.budget_seconds,
            budget_steps=begun.budget_steps,
        )

    def _arms(self, begun: AsBegun, search: Search | None, protocol: StudyProtocol) -> dict[str, Arm]:
        arms: dict[str, Arm] = {}
        for each in self.request.definition.arms:
            try:
                arms[each.name] = self._arm(each, begun.defaults.get(each.folder_name, {}), {})
                require(
                    arms[each.name].uses_our_optimizer or not protocol.learning_rates,
                    "learning_rates tunes model.optim, and another optimiser takes its place. "
                    "Tune its own rate with search, as in optimizer.lr",
                )
            except UserError as error:
                if each.overrides:
                    raise UserError(f"arm {each.name}: {error}") from None
                raise
        for name, arm in self._with_equal_training(arms, begun).items():
            vary = partial(self._arm, arm.definition, begun.defaults.get(arm.folder_name, {}))
            trials = search_trials(arm, search, vary) if search else rate_trials(arm, protocol.learning_rates)
            arms[name] = replace(arm, trials=trials)
        if search:
            check_all_are_used(search, list(arms.values()))
        return arms

    def _with_equal_training(self, arms: Mapping[str, Arm], begun: AsBegun) -> dict[str, Arm]:
        """The study's steps are counted in the baseline's batches. An arm that sets its own keeps those."""
        baseline = arms[self.request.definition.baseline]
        steps = begun.budget_steps or baseline.steps
        if has_own_steps(baseline.definition):
            steps = self.request.setup.config.trainer.max_steps
        unit = unit_of(map(self._record, arms.values()))
        equal = dict(arms)
        for name, arm in arms.items():
            if not has_own_steps(arm.definition) and STEPS not in begun.defaults.get(arm.folder_name, {}):
                equal[name] = arm.with_steps(equal_steps(arm, baseline, steps, unit))
        return equal

    def _arm(self, definition: ArmDefinition, defaults: Mapping[str, Any], trial_settings: Layer) -> Arm:
        setup = self.request.setup
        own = with_shared_val_source(definition.overrides, setup.config)
        layers = [layer for layer in (own, self._scoring, trial_settings) if layer]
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
        inputs = own_inputs(setup) | opened.inputs
        return Arm(definition, config, ArmSize.of(arch), tokens_per_step, inputs=inputs, text=opened.text)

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

    def _data_of(self, arm: Arm) -> OpenedData:
        return self._opened[data_key(arm.config)]

    def _record(self, arm: Arm) -> RunRecord:
        """The record that the arm's runs will have. The digests of its inputs stand for its origin."""
        record = self._data_of(arm).record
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

    def _score_the_same_tokens(self, arms: Mapping[str, Arm]) -> bool:
        records = [self._record(variant) for variant in variants_of(arms).values()]
        return len({(each.model.tokenizer_sha256, each.scoring.val_sha256) for each in records}) == 1

    def _check_losses_compare(self, arms: Mapping[str, Arm], begun: AsBegun) -> None:
        """Ask before training what will be asked of the finished runs."""
        for arm in arms.values():
            for trial in arm.trials:
                require(
                    self._record(trial.arm).model == self._record(arm).model,
                    f"{trial.name} of arm {arm.name}: its init_from brings another tokenizer",
                )
        (first_name, first), *others = variants_of(arms).items()
        for name, variant in others:
            reason = why_not_comparable(self._record(first), self._record(variant))
            if reason is None and not self._see_as_much_in_their_batches(first, variant):
                reason = PART_OF_THE_TEXT
            if reason is not None:
                cure = "Start anew in another --run_dir" if any(begun.defaults.values()) else cure_for(reason)
                raise UserError(
                    f"the losses of {first_name} and {name} would not compare, because {reason}. {cure}"
                )

    def _see_as_much_in_their_batches(self, *arms: Arm) -> bool:
        """False if `limit_val_batches` stops them at other places of the validation text."""
        limits = [arm.config.trainer.limit_val_batches for arm in arms]
        if all(limit is None or (isinstance(limit, float) and limit == 1) for limit in limits):
            return True
        stops = set()
        for arm, limit in zip(arms, limits, strict=True):
            windows = arm.tokens_per_step // arm.config.trainer.accumulate_grad_batches
            stops.add((self._record(arm).scoring.val_sha256, windows * (limit or math.inf)))
        return len(stops) == 1


def variants_of(arms: Mapping[str, Arm]) -> dict[str, Arm]:
    """Every arm and trial, by what a message calls it."""
    variants = {}
    for arm in arms.values():
        variants[f"arm {arm.name}"] = arm
        variants |= {f"{trial.name} of arm {arm.name}": trial.arm for trial in arm.trials}
    return variants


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
