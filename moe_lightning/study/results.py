"""From a study's finished runs to results.json, from which the reports are rendered."""

import dataclasses
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from moe_lightning.errors import UserError
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.prices import Price
from moe_lightning.launch.provenance import our_version
from moe_lightning.study.arms import Arm, Study
from moe_lightning.study.caveats import Decisive, caveats
from moe_lightning.study.estimates import Pace, work_left
from moe_lightning.study.schedule import Schedule, WholeRunSchedule
from moe_lightning.study.statistics import (
    Difference,
    cost_to_reach,
    loss_per_log_cost,
    paired_difference,
    unpaired_difference,
)
from moe_lightning.training.summary import describe_model

FORMAT_VERSION = 2


def relative_paths(value: Any) -> Any:
    """`value` with paths below the working folder made relative, so that results can be shared."""
    if isinstance(value, dict):
        return {relative_paths(key): relative_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [relative_paths(item) for item in value]
    return value.removeprefix(f"{Path.cwd()}{os.sep}") if isinstance(value, str) else value


def describe_plan(study: Study, clock: str) -> dict[str, Any]:
    """The part of the results that is known before any run."""

    def describe(arm: Arm) -> dict[str, Any]:
        (count, mismatch), moe = study.match(arm), arm.arch.moe
        return {
            "model": arm.describe(),
            **arm.size,
            "top_k": moe and moe.top_k,
            "planned_experts_per_token": moe and moe.expected_experts,
            "match": {"parameters": count, "off_by": mismatch},
            "steps": arm.steps,
            "tokens": arm.tokens,
            "passes": study.passes(arm.tokens),
            "overrides": relative_paths(arm.definition.overrides),
            "twin": arm.definition.twin,
            "equal_time": study.is_timed(arm),
            "seeds": [seed + arm.definition.seed_offset for seed in study.seeds],
        }

    return {
        "format_version": FORMAT_VERSION,
        "title": study.title,
        "baseline": study.baseline.name,
        **dataclasses.asdict(study.protocol),
        "search": study.search and study.search.describe(),
        "clock": clock,
        "data_sha256": study.data_sha256,
        "corpus_tokens": study.corpus_tokens,
        "leak": study.leak,
        "arms": {arm.name: describe(arm) for arm in study.arms},
    }


def describe_work(schedule: Schedule, paces: dict[str, Pace], slots: int | None) -> dict[str, Any]:
    """The plan, with what is left of it. Without `slots`, as on a cluster, no time is estimated."""
    plan, left = describe_plan(schedule.study, schedule.clock), work_left(schedule, paces)
    for name, arm in plan["arms"].items():
        arm["estimated_train_seconds"] = slots and arm["steps"] * paces[name].step_seconds
    seconds = slots and sum(left) / slots
    return plan | {"run_dir": str(schedule.root), "runs_left": len(left), "estimated_seconds": seconds}


def mean_of(runs: Sequence[PlannedRun], key: str) -> float | None:
    """None unless every run has the figure: a mean over the others would hide a run that diverged."""
    values = [(run.summary or {}).get(key) for run in runs]
    return None if None in values else fmean(value for value in values if value is not None)


def all_or_none(runs: Iterable[PlannedRun | None]) -> list[PlannedRun]:
    """All of `runs`, or none if one of them could not be scheduled."""
    listed = list(runs)
    return [run for run in listed if run] if all(listed) else []


def describe_runs(schedule: Schedule, arm: Arm, runs: list[PlannedRun]) -> dict[str, Any]:
    """The losses and curves of `runs`, which train `arm`'s model once for each seed."""
    price, timed = schedule.price(arm), schedule.study.protocol.equal_time
    curves = []
    for history in (summary["history"] for run in runs if (summary := run.summary)):
        curves.append(curve := {key: [point[key] for point in history] for key in ("tokens", "val_loss")})
        if timed and isinstance(schedule, WholeRunSchedule):
            curve["train_seconds"] = [point["train_seconds"] for point in history]
        elif timed and price:
            curve["train_seconds"] = [point["step"] * price.seconds for point in history]
    ends = [curve["train_seconds"][-1] for curve in curves if "train_seconds" in curve]
    return {
        "runs": [relative_paths(str(run.path)) for run in runs],
        "val_losses": [run.loss for run in runs],
        "diverged": {str(run.seed): run.divergence for run in runs if run.divergence},
        "val_loss": mean_of(runs, "val_loss"),
        "val_bits_per_byte": mean_of(runs, "val_bits_per_byte"),
        "trained_tokens": mean_of(runs, "tokens"),
        "train_seconds": fmean(ends) if len(ends) == len(runs) else None,
        "curves": curves,
    }


def compare_runs(ours: list[PlannedRun], theirs: list[PlannedRun], paired: bool) -> dict[str, Any]:
    losses: Any = [run.loss for run in ours], [run.loss for run in theirs]
    return (paired_difference if paired else unpaired_difference)(*losses)._asdict() | {"paired": paired}


def describe_tuning(schedule: Schedule, arm: Arm) -> dict[str, Any]:
    trials = []
    for trial in arm.trials:
        loss = schedule.tuning_loss(arm, trial)
        facts = {"trial": trial.name, "settings": trial.settings, "learning_rate": trial.arm.rate}
        trials.append(facts | {"val_loss": loss if math.isfinite(loss) else None})
    best = schedule.best_trial(arm)
    return {
        "tuning": trials,
        "best_trial": best and best.name,
        "learning_rate": (best.arm if best else arm).rate,
    }


def describe_arm(schedule: Schedule, arm: Arm) -> dict[str, Any]:
    study, runs, price = schedule.study, schedule.reported_runs(arm), schedule.price(arm)
    first = next((run for run in runs if run.summary), runs[0])
    shown = first.summary or {}
    result = {
        "seeds": [run.seed for run in runs],
        **describe_runs(schedule, arm, runs),
        **describe_tuning(schedule, arm),
        "price": price and price._asdict(),
        **{
            key: mean_of(runs, key)
            for key in ("peak_memory_bytes", "max_violation", "dead_experts", "experts_per_token")
        },
        "causality_unchecked": any((run.summary or {}).get("causality_unchecked") for run in runs),
        "devices": sorted({summary["device"] for run in runs if (summary := run.summary)}),
        "kernels": sorted({name for run in runs if (name := (run.summary or {}).get("kernels"))}),
        # Expert 3 of one seed has nothing to do with expert 3 of another, so these are one run's.
        "shown": {
            "seed": first.seed,
            "moe_layers": (schedule.tuned(arm) or arm).arch.moe_layers,
            **{key: shown.get(key) for key in ("expert_usage", "sample")},
        },
        "difference": Difference(0.0, (0.0, 0.0), "baseline")._asdict(),
        "at_equal_time": None,
        "against_total_twin": None,
    }
    result["tokens_per_second"] = (
        result["train_seconds"] and result["trained_tokens"] / result["train_seconds"]
    )
    if arm is study.baseline:
        return result

    def against(other: Arm, theirs: list[PlannedRun]) -> dict[str, Any]:
        seeds = (
            [run.seed - each.definition.seed_offset for run in side]
            for each, side in ((arm, runs), (other, theirs))
        )
        return compare_runs(runs, theirs, paired=next(seeds) == next(seeds))

    result["difference"] = against(study.baseline, schedule.reported_runs(study.baseline))
    if study.is_timed(arm) and (
        matched := all_or_none(schedule.equal_time(arm, seed) for seed in study.seeds)
    ):
        result["at_equal_time"] = describe_runs(schedule, study.baseline, matched) | {
            "steps": mean_of(matched, "steps"),
            "difference": against(study.baseline, matched),
        }
    for twin in study.arms:
        if twin.matched_total == arm.size["total_parameters"] and arm.arch.moe and twin is not study.baseline:
            result["against_total_twin"] = {
                "arm": twin.name,
                "difference": against(twin, schedule.reported_runs(twin)),
            }
    return result


def allow_for_price(arm: dict[str, Any], baseline: dict[str, Any], budgets: list[dict[str, Any]]) -> None:
    """Had the price been at an end of its interval, the baseline would have had other steps and another loss.

    A verdict at equal time stands only if it would have stood then too.
    """
    matched, price = arm["at_equal_time"], Price(**arm["price"])
    difference = matched["difference"]
    if difference["interval"] is None:
        return
    ends = [(each["trained_tokens"], each["val_loss"]) for each in budgets if each["val_loss"] is not None]
    curves = baseline["curves"]
    curve = list(
        zip(
            curves[0]["tokens"],
            map(fmean, zip(*(each["val_loss"] for each in curves), strict=True)),
            strict=True,
        )
    )
    point = matched["trained_tokens"], matched["val_loss"]
    # Within a run the loss falls faster than between whole runs, so the second errs on the safe side.
    slope = loss_per_log_cost(point, ends) or loss_per_log_cost(curve[-1], curve)
    if slope is None:
        difference["price_moves_by"] = difference["interval_with_price"] = None
        return
    shifts = [slope * math.log(ratio * arm["steps"] / matched["steps"]) for ratio in price.interval]
    low, high = difference["interval"][0] + min(0, *shifts), difference["interval"][1] + max(0, *shifts)
    difference |= {"price_moves_by": max(map(abs, shifts)), "interval_with_price": (low, high)}
    undone = difference["verdict"] != "cannot tell" or difference["price_moves_by"] > abs(difference["mean"])
    if low <= 0 <= high and undone:
        difference |= {"verdict": "cannot tell", "seeds_to_settle": None, "undone_by_price": True}


def baseline_needs(
    arm: dict[str, Any], baseline: dict[str, Any], budgets: list[dict[str, Any]]
) -> dict[str, float | None] | None:
    """How many times an arm's tokens, FLOPs and seconds the baseline needs for the arm's loss, or None."""
    if arm["val_loss"] is None:
        return None
    ended = [budget for budget in budgets if budget["val_loss"] is not None]

    def times(key: str) -> float | None:
        if arm[key] is None:
            return None
        cost = cost_to_reach(arm["val_loss"], [(budget[key], budget["val_loss"]) for budget in ended])
        return cost and cost / arm[key]

    tokens = times("trained_tokens")
    if tokens is None:
        return None
    flops = tokens * baseline["flops_per_token"] / arm["flops_per_token"]
    return {"tokens": tokens, "flops": flops, "seconds": times("train_seconds")}


def as_measured(schedule: Schedule) -> Study:
    """Each arm as tuned, and with its size at the mean number of experts that its runs' tokens took."""
    study, arms = schedule.study, {}
    for arm in study.arms:
        runs, tuned = [run for run in schedule.reported_runs(arm) if run.summary], schedule.tuned(arm) or arm
        mean = mean_of(runs, "experts_per_token") if runs else None
        size = tuned.size if mean is None or schedule.clock == "none" else describe_model(tuned.arch, mean)
        arms[arm.name] = dataclasses.replace(tuned, size=size)
    return dataclasses.replace(study, arms=list(arms.values()), baseline=arms[study.baseline.name])


def check_data(schedule: Schedule) -> None:
    """Each run reads the corpus anew when it starts."""
    for run in schedule.runs() if schedule.clock != "none" else []:
        if (summary := run.summary) and summary["data_sha256"] != schedule.study.data_sha256:
            raise UserError(
                f"the text changed while the study ran, and {run.path} trained on the other. "
                "Delete that folder, and repeat the command"
            )


def gather(schedule: Schedule, command: str, manifest: dict[str, Any]) -> dict[str, Any]:
    check_data(schedule)
    study, measured = schedule.study, as_measured(schedule)
    results = describe_plan(measured, schedule.clock)
    arms = results["arms"]
    for arm in study.arms:
        arms[arm.name] |= describe_arm(schedule, arm)
    baseline = arms[study.baseline.name]
    budgets = [baseline, *(arm["at_equal_time"] for arm in arms.values() if arm["at_equal_time"])]
    for multiple in study.protocol.budgets:
        runs = all_or_none(schedule.budget(multiple, seed) for seed in study.seeds)
        budgets.append(describe_runs(schedule, study.baseline, runs))
    keys = ("runs", "val_losses", "diverged", "val_loss", "trained_tokens", "train_seconds")
    distinct = {tuple(budget["runs"]): {key: budget[key] for key in keys} for budget in budgets}
    results["baseline_budgets"] = sorted(distinct.values(), key=lambda each: each["trained_tokens"] or 0)
    for arm in arms.values():
        needs = baseline_needs(arm, baseline, results["baseline_budgets"])
        arm["baseline_needs"] = None if arm is baseline else needs
        if arm["at_equal_time"] and arm["price"]:
            allow_for_price(arm, baseline, results["baseline_budgets"])
    machines = [
        *manifest.get("machines", []),
        *(machine for run in schedule.runs() for machine in run.machines),
    ]
    results |= {
        "command": command,
        "machines": list({str(machine): machine for machine in machines}.values()),
        "moe_lightning": our_version(),
        "inputs": sorted({what for arm in measured.arms for what in arm.inputs}),
        "inputs_recorded": manifest.get("format_version") != 1,
    }
    found = caveats(results)
    return results | {
        "caveats": found,
        "decisive_caveats": [caveat for caveat in found if isinstance(caveat, Decisive)],
        "baseline_config": relative_paths(measured.baseline.values),
    }
