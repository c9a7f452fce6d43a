"""From what the user asks to a study's arms and their trials, with equal training and one held-out text."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from moe_lightning.config.layers import Layer
from moe_lightning.config.run_config import TOP_LEVEL_KEYS
from moe_lightning.errors import UserError, require
from moe_lightning.runs.comparing import unit_of
from moe_lightning.study.design.arm_builder import ArmBuilder
from moe_lightning.study.design.arms import Arm, Controls, Study, leak_in
from moe_lightning.study.design.comparable import check_losses_compare, score_the_same_tokens
from moe_lightning.study.design.controls import with_controls
from moe_lightning.study.design.definition import AUTOMATIC, ArmDefinition
from moe_lightning.study.design.equal_training import STEPS, equal_steps, has_own_steps
from moe_lightning.study.design.held_out import one_text_for
from moe_lightning.study.design.protocol import StudyProtocol
from moe_lightning.study.design.request import StudyRequest
from moe_lightning.study.design.search import Search
from moe_lightning.study.design.trials import rate_trials, search_trials


@dataclass(frozen=True)
class AsBegun:
    """What a study that has begun keeps, where a new release or library would give something else."""

    search: Search | None = None
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by arm folder, then dotted key
    budget_steps: int | None = None


class StudyResolver:
    def __init__(self, request: StudyRequest) -> None:
        self.request = request
        self._builder = ArmBuilder(request)
        self.trainers = self._builder.trainers
        self.configs = self._builder.configs

    def resolve(self, begun: AsBegun | None = None) -> Study:
        """Check every arm and trial, and read the data."""
        begun = begun or AsBegun()
        request = self.request
        builder = self._builder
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

        builder.scoring = {}
        arms = self._arms(begun, search, protocol)
        if not score_the_same_tokens(arms, builder.record_of):
            ordered = {definition.baseline: arms[definition.baseline], **arms}
            settings = {name: builder.data_of(arm).module.data_settings for name, arm in ordered.items()}
            builder.scoring = {"data": one_text_for(settings)}
            arms = self._arms(begun, search, protocol)
        check_losses_compare(arms, builder.record_of, keeps_old_defaults=any(begun.defaults.values()))
        controls: list[Controls] = []
        if request.why:  # last, since they are made of the MoEs as those will train
            all_arms, controls = with_controls(list(arms.values()))
            arms = {arm.name: arm for arm in all_arms}

        data = builder.data_of(arms[definition.baseline]).module
        records = {name: builder.record_of(arm) for name, arm in arms.items()}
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
                arms[each.name] = self._builder.build(each, begun.defaults.get(each.folder_name, {}), {})
                require(
                    arms[each.name].uses_our_optimizer or not protocol.learning_rates,
                    "learning_rates tunes model.optim, and another optimiser takes its place. "
                    "Tune its own rate with search, as in optimizer.lr",
                )
            except UserError as error:
                if each.overrides or each.twin:
                    raise UserError(f"arm {each.name}: {error}") from None
                raise
        for name, arm in self._with_equal_training(arms, begun).items():
            vary = partial(self._builder.build, arm.definition, begun.defaults.get(arm.folder_name, {}))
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
        unit = unit_of(map(self._builder.record_of, arms.values()))
        equal = dict(arms)
        for name, arm in arms.items():
            if not has_own_steps(arm.definition) and STEPS not in begun.defaults.get(arm.folder_name, {}):
                equal[name] = arm.with_steps(equal_steps(arm, baseline, steps, unit))
        return equal

    def _given(self, definition: ArmDefinition) -> dict[str, Any]:
        arguments = self.request.setup.arguments.with_flags(definition.overrides)
        files = [run_settings(layer) for _, layer in arguments.files]
        flags = [run_settings(layer) for layer in arguments.flags]
        return {
            "files": [layer for layer in files if layer],
            "flags": [layer for layer in flags if layer],
            "twin": definition.twin,
        }


def run_settings(layer: Layer) -> Layer:
    """The part of a layer that decides what an arm trains, whatever its seeds and its folder."""
    keys = set(TOP_LEVEL_KEYS) - {"seed_everything", "run_dir", "check_memory"}
    return {key: value for key, value in layer.items() if key.removesuffix("+") in keys}


def check_all_are_used(search: Search, arms: list[Arm]) -> None:
    used = {key for arm in arms for trial in arm.trials for key in trial.settings}
    for key in search.settings:
        require(
            key in used,
            f"search names {key}, and no arm has a use for such a setting. `fit --print_config` lists them",
        )
