"""An arm's trials: the arm again at each point of a search, or at each rate of a grid."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from moe_lightning.class_paths import find_class
from moe_lightning.config.layers import UNSET
from moe_lightning.config.run_config import RunConfig
from moe_lightning.errors import UserError
from moe_lightning.model.routers import BUILT_IN_ROUTERS, Router
from moe_lightning.study.design.arms import Arm, Trial
from moe_lightning.study.design.search import Search

ROUTER_ARGUMENTS = "model.arch.moe.router.init_args."

Vary = Callable[[dict[str, Any]], Arm]  # gives the arm with these settings on top of its own


def rate_trials(arm: Arm, rates: Sequence[float]) -> tuple[Trial, ...]:
    key = f"model.optim.{arm.rate_key}"
    return tuple(Trial(f"lr-{rate}", {key: rate}, arm.with_rate(rate), f"lr-{rate}") for rate in rates)


def search_trials(arm: Arm, search: Search, vary: Vary) -> tuple[Trial, ...]:
    """Each trial trains on as many tokens as the arm, whatever it does to the batch."""
    trials: list[Trial] = []
    for name, point in search.trials.items():
        try:
            settings, varied = apply_point(arm, point, vary)
        except UserError as error:
            raise UserError(f"search, {name} of arm {arm.name}: {error}") from None
        varied = varied.with_steps(max(1, round(arm.tokens / varied.tokens_per_step)))
        if not point:
            settings = own_values(arm.config, search)
        same = [trial for trial in trials if trial.arm.config == varied.config]
        trials.append(Trial(name, settings, varied, same[0].folder_name if same else name))
    return tuple(trials)


def own_values(config: RunConfig, search: Search) -> dict[str, Any]:
    values = {key: value_of(config, key) for key in search.settings}
    return {key: value for key, value in values.items() if value is not UNSET}


def apply_point(arm: Arm, point: Mapping[str, Any], vary: Vary) -> tuple[dict[str, Any], Arm]:
    """The settings of `point` that the arm has a use for, and the arm with them.

    One setting may bring or remove another, as `optim.name` does, so this repeats until nothing changes.
    """
    applied: dict[str, Any] = {}
    varied = arm
    for _ in range(len(point)):
        usable = {key: value for key, value in point.items() if value_of(varied.config, key) is not UNSET}
        if usable == applied:
            break
        applied = usable
        varied = vary(usable)
    return applied, varied


def value_of(config: RunConfig, key: str) -> Any:
    """The value of a dotted setting, or UNSET if the config has no such setting, or no use for it."""
    moe = config.arch.moe
    if key.startswith("model.optim.muon_") and config.model.optim.name != "muon":
        return UNSET
    if moe is None and key.startswith(("model.balancers.", "model.optim.router_lr")):
        return UNSET
    value: Any = config.to_dict()
    for name in key.split("."):
        if not isinstance(value, Mapping):
            return UNSET
        if name not in value:
            value = value.get("init_args") or {}  # a key may leave this level out
        value = value.get(name, UNSET)
    if value is UNSET and moe and key.startswith(ROUTER_ARGUMENTS):
        return router_default(moe.router.class_path, key.rpartition(".")[2])
    return value


def router_default(class_path: str, argument: str) -> Any:
    """A config does not list the router's arguments that are at their defaults."""
    router = find_class(class_path, Router, BUILT_IN_ROUTERS)
    parameter = inspect.signature(router).parameters.get(argument)
    return UNSET if parameter is None else parameter.default
