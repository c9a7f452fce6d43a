"""Reasons to trust a verdict less, each given only where it applies."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

from moe_lightning.analysis.health import UNCHECKED
from moe_lightning.model.architecture import TWIN_TOLERANCE
from moe_lightning.runs.checkpoint.format import overfits
from moe_lightning.study.search import is_number

CLOCK_TOLERANCE = 0.05
TOKEN_TOLERANCE = 0.01  # a batch of another size rarely divides the tokens evenly
MANY_ARMS = 4
EDGE = 0.1  # of a range


class Decisive(str):
    """A caveat that can undo a verdict, and so stands in it."""


def same_tokens(*arms: dict[str, Any]) -> bool:
    tokens = [arm["tokens"] for arm in arms]
    return max(tokens) <= (1 + TOKEN_TOLERANCE) * min(tokens)


def varies(arm: dict[str, Any]) -> bool:
    """Whether its tokens take other than top_k experts: as measured, or before that as planned."""
    return arm.get("experts_per_token", arm.get("planned_experts_per_token")) not in (None, arm.get("top_k"))


def join_names(names: Iterable[str]) -> str:
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last


def used_by_runs(results: dict[str, Any], key: str) -> list[str]:
    """The "devices" or the "kernels" of all arms' runs."""
    return sorted({each for arm in results["arms"].values() for each in arm.get(key, [])})


def plan_caveats(results: dict[str, Any]) -> Iterator[str]:
    """The caveats that are known before training."""
    arms, baseline = results["arms"], results["arms"][results["baseline"]]
    trains = results.get("clock") != "none"
    if len(results["seeds"]) == 1:
        yield f"One seed gives no verdict. Use at least three{': --seeds=[0,1,2]' * trains}."
    if leak := results.get("leak"):
        yield Decisive(f"The data leaks: {leak}. That favours the model that memorises more.")
    budgets = [each["trained_tokens"] or 0 for each in results.get("baseline_budgets", [])]
    most = max(*budgets, *(arm["tokens"] for arm in arms.values()))
    if results["corpus_tokens"] and most > results["corpus_tokens"]:
        yield (
            f"The data is repeated: up to {most / results['corpus_tokens']:,.1f} passes. "
            "A model with more parameters gains less from repeats, and overfits sooner."
        )
    for name, arm in arms.items():
        count, off = arm["match"]["parameters"], arm["match"]["off_by"]
        if abs(off) > TWIN_TOLERANCE:
            other = "its MoE" if count == "total" else results["baseline"]
            yield Decisive(f"{name} does not match {other}: its {count} parameters differ by {off:+.1%}.")
        if not same_tokens(arm, baseline):
            yield (
                f"{name} trains on {arm['tokens']:,} tokens and {results['baseline']} on "
                f"{baseline['tokens']:,}, so they are not compared at equal tokens."
            )
    if not trains:
        yield "These runs were trained elsewhere, so nothing shows that they were tuned alike."
    elif len(results["learning_rates"]) < 2 and not results.get("search"):
        yield "This study tunes nothing. --learning_rates, or search in a study file, tunes every arm alike."


def run_caveats(results: dict[str, Any]) -> Iterator[str]:
    arms = results["arms"]
    groups = dict(arms)
    for budget in results["baseline_budgets"]:
        if budget["diverged"] and budget["runs"] != arms[results["baseline"]]["runs"]:
            groups[f"{results['baseline']} at another budget ({budget['runs'][0]})"] = budget
    for name, group in groups.items():
        for seed, reason in group["diverged"].items():
            yield f"{name} diverged with seed {seed}: {reason}."
    for name, arm in arms.items():
        if arm["at_equal_time"]:
            groups[f"{results['baseline']} in {name}'s time"] = arm["at_equal_time"]
    for name, group in groups.items():
        if curves := [curve["val_loss"] for curve in group.get("curves", [])]:
            last, best = fmean(curve[-1] for curve in curves), fmean(min(curve) for curve in curves)
            if overfits(last, best):
                yield Decisive(
                    f"{name} overfits or is unstable: its loss rose from {best:.4f} to {last:.4f}."
                )
    for name, arm in arms.items():
        if arm.get("causality_unchecked"):
            yield Decisive(f"In {name}, {UNCHECKED}.")
        if arm["dead_experts"]:
            yield f"{name} has dead experts: {arm['dead_experts']:.3g} a run, over all its layers."
    if len(arms) > MANY_ARMS and len(results["seeds"]) > 1:
        yield (
            f"Each interval holds for its own arm. Among {len(arms) - 1} comparisons, "
            "the chance that one of them misleads is well above 5%."
        )


def edge_of(value: Any, space: Any, tried: list[Any]) -> str | None:
    """Which end `value` is at, if nothing beyond it was tried, or it is in the outer tenth of its range."""
    if not all(map(is_number, tried)) or len(set(tried)) < 2:
        return None
    share = 0.5
    if isinstance(space, dict) and (not space["log"] or value > 0):
        scale = math.log if space["log"] else float
        share = (scale(value) - scale(space["min"])) / (scale(space["max"]) - scale(space["min"]))
    if value == min(tried) or share < EDGE:
        return None if value == 0 else "lowest"  # there is seldom anything below none
    return "highest" if value == max(tried) or share > 1 - EDGE else None


def tuning_caveats(results: dict[str, Any]) -> Iterator[str]:
    search, edges = results.get("search"), defaultdict(list)
    for name, arm in results["arms"].items():
        failed = [each for each in arm["tuning"] if each["val_loss"] is None]
        if failed and search:
            yield f"{name} diverged while tuning, in {join_names(each['trial'] for each in failed)}."
        elif failed:
            rates = join_names(f"{each['learning_rate']:g}" for each in failed)
            yield f"{name} diverged while tuning, at a rate of {rates}."
        best: Any = next(
            (each for each in arm["tuning"] if each["trial"] == arm["best_trial"]), {"settings": {}}
        )
        for key, value in best["settings"].items():
            tried = [each["settings"][key] for each in arm["tuning"] if key in each["settings"]]
            if edge := edge_of(value, search and search["settings"][key], tried):
                edges[key if search else "rate", edge, value].append(name)
    for (key, edge, value), names in edges.items():
        where = f"at the search's {edge} end" if search else f"the grid's {edge}"
        yield Decisive(
            f"The best {key} of {join_names(names)} is {where}, {value:g}, and a better one may lie beyond. "
            f"Extend the {'search' if search else 'grid'}."
        )


def unequal_times(results: dict[str, Any], name: str) -> str | None:
    """Why the verdict on this arm at equal time is not to be trusted, if it is not."""
    arm, matched = results["arms"][name], results["arms"][name]["at_equal_time"] or {}
    if matched.get("difference", {}).get("undone_by_price"):
        low, high = arm["price"]["interval"]
        return (
            f"The price of {name}'s step is too uncertain: {low:.3f} to {high:.3f} times "
            f"{results['baseline']}'s, which moves the difference by up to "
            f"{matched['difference']['price_moves_by']:.4f}. If the machine was busy, delete clock.json and "
            "repeat the command."
        )
    # Seed by seed: in the means, a run that was too fast would hide one that was too slow.
    pairs = [
        (ours["train_seconds"][-1], theirs["train_seconds"][-1])
        for ours, theirs in zip(arm["curves"], matched.get("curves", []), strict=False)
    ]
    ours, theirs = max(pairs, key=lambda pair: abs(pair[1] / pair[0] - 1), default=(1.0, 1.0))
    if abs(theirs / ours - 1) <= CLOCK_TOLERANCE:
        return None
    cause = "The machine's speed drifted, or something else used it. A new study prices its steps instead"
    return (
        f"The times are not equal: on the worst seed {results['baseline']} took {theirs:.3g} s against "
        f"{name}'s {ours:.3g} s. {'There are too few steps to match them' if arm.get('price') else cause}."
    )


def clock_caveats(results: dict[str, Any]) -> Iterator[str]:
    if not results["equal_time"]:
        return
    arms, is_priced = results["arms"], results.get("clock") == "priced"
    yield from filter(None, (unequal_times(results, name) for name in arms))
    prices = [arm["price"] for arm in arms.values() if arm.get("price")]
    machines = {
        (each["cpu"], each["threads"], each["torch"])
        for each in [*results["machines"], *(price["machine"] for price in prices)]
    }
    if max(map(len, (used_by_runs(results, "devices"), used_by_runs(results, "kernels"), machines))) > 1:
        mixed = "The runs differ in hardware, threads, kernels or versions"
        yield (
            f"{mixed}. The prices hold where they were timed."
            if is_priced
            else Decisive(f"{mixed}, so their times may not compare.")
        )
    if not all(price["machine"]["in_turns"] for price in prices):
        yield Decisive(
            "The arms were timed one after another, so any drift in the machine's speed is in their prices."
        )
    if names := [name for name, arm in arms.items() if arm.get("price") and varies(arm)]:
        yield Decisive(
            f"The steps of {join_names(names)} were priced at the end of training. Earlier, tokens may "
            "have taken more experts, or fewer."
        )
    if used_by_runs(results, "kernels") == ["torch"]:
        yield "The compiled CPU kernels were not in use. With them the verdict on time may differ."


def origin_caveats(results: dict[str, Any]) -> Iterator[str]:
    versions = sorted({machine["moe_lightning"] for machine in results["machines"]})
    if len(versions) > 1:
        yield Decisive(f"The runs were trained by several versions of moe-lightning: {join_names(versions)}.")
    elif versions and versions != [results["moe_lightning"]]:
        yield f"The runs were trained by moe-lightning {versions[0]}, and this is {results['moe_lightning']}."
    if results["inputs"] and not results["inputs_recorded"]:
        yield Decisive(
            f"This study began without a record of {join_names(results['inputs'])}. If there was a change "
            "before this version first opened it, start anew in another --run_dir."
        )


def caveats(results: dict[str, Any]) -> list[str]:
    kinds = plan_caveats, run_caveats, tuning_caveats, clock_caveats, origin_caveats
    return [caveat for kind in kinds for caveat in kind(results)]
