"""The arms that `why` adds to a study: for each MoE its dense twin, its lookup twin and its hash twin."""

from collections.abc import Sequence
from dataclasses import replace

from moe_lightning.config.layers import UNSET
from moe_lightning.config.run_config import RunConfig
from moe_lightning.errors import UserError, require
from moe_lightning.study.design.arm_builder import check_model
from moe_lightning.study.design.arms import Arm, Controls, Trial
from moe_lightning.study.design.trials import value_of
from moe_lightning.study.design.twins import as_twin, hash_twin, routes_by_hash

CONTROL_NAMES = {"active": "dense", "hash": "hash", "lookup": "lookup"}  # by the kind of twin
ROUTER_SETTINGS = ("model.arch.moe.router.", "model.optim.router_lr")


def with_controls(arms: Sequence[Arm]) -> tuple[list[Arm], list[Controls]]:
    """`arms` and the controls that they lack, and which arms control each MoE.

    An arm that trains the same as a control is that control, so several MoEs may share theirs.
    """
    moes = [arm for arm in arms if arm.arch.moe is not None and arm.definition.why]
    require(moes, "why explains what an MoE gains, and this study has no MoE to explain. Leave it out")
    all_arms = list(arms)
    explained: list[Controls] = []
    for moe in sorted(moes, key=lambda arm: routes_by_hash(arm.arch)):
        if any(moe.name == each.hash for each in explained):
            continue
        try:
            check_search_keeps_size(moe)
            names = {twin: find_or_add(moe, twin, all_arms) for twin in CONTROL_NAMES}
        except UserError as error:
            way_out = " (or give that arm `why: false`)" if len(moes) > 1 else ""
            raise UserError(f"why cannot make the controls of arm {moe.name}: {error}{way_out}") from None
        explained.append(Controls(moe.name, names["active"], names["lookup"], names["hash"]))
    return all_arms, explained


def check_search_keeps_size(moe: Arm) -> None:
    """Each arm keeps its own best trial, so the controls could end at another size than the MoE."""
    for trial in moe.trials:
        require(
            trial.arm.size == moe.size,
            f"they must have its size, which the search changes in {trial.name}. "
            "Give the study the best sizes as settings, and search only the rest",
        )


def find_or_add(moe: Arm, twin: str, arms: list[Arm]) -> str:
    """The name of the arm that is this twin of `moe`. If `arms` has none, it is added to them."""
    control = make_control(moe, twin, free_name(CONTROL_NAMES[twin], moe, arms))
    for arm in (moe, *arms):
        if what_it_trains(arm) == what_it_trains(control):
            return arm.name
    check_model(control.config)
    arms.append(control)
    return control.name


def free_name(name: str, moe: Arm, arms: Sequence[Arm]) -> str:
    taken = {arm.folder_name.casefold() for arm in arms}
    if name in taken:
        name = f"{name}_{moe.name}"
    while replace(moe.definition, name=name).folder_name.casefold() in taken:
        name += "_"
    return name


def make_control(moe: Arm, twin: str, name: str) -> Arm:
    """It is made of the MoE as resolved, so it has the defaults that a study has kept, and its trials."""
    definition = replace(moe.definition, name=name, twin=twin, equal_time=False, is_control=True)
    trials: list[Trial] = []
    for trial in moe.trials:
        varied = as_twin(replace(trial.arm, definition=definition))
        varied = replace(varied, config=without_idle_settings(varied.config))
        settings = {key: value for key, value in trial.settings.items() if acts_on(varied.config, key)}
        same = [each for each in trials if each.arm.config == varied.config]
        trials.append(Trial(trial.name, settings, varied, same[0].folder_name if same else trial.name))
    return as_twin(replace(moe, definition=definition, trials=tuple(trials)))


def acts_on(control: RunConfig, key: str) -> bool:
    is_of_learned_router = key.startswith(ROUTER_SETTINGS) and not key.endswith(".scale")
    return not is_of_learned_router and value_of(control, key) is not UNSET


def what_it_trains(arm: Arm) -> list[RunConfig]:
    return [without_idle_settings(each.config) for each in (arm, *(trial.arm for trial in arm.trials))]


def without_idle_settings(config: RunConfig) -> RunConfig:
    """A model that learns no router trains the same whatever its balancers and its router's settings."""
    arch = config.arch
    if routes_by_hash(arch):
        arch = hash_twin(arch)
    elif arch.moe is not None:
        return config
    return config.with_model(arch=arch, balancers={}).with_optim(router_lr=None)
