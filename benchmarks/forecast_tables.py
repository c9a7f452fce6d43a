"""The errors of `forecast` on public tables of runs, and the floors that its intervals need to cover them.

    python benchmarks/forecast_tables.py gadre.csv olmo_ladder.csv

Each family is cut off at every compute that leaves a ladder of 9 runs or more, and all its runs of 2 to 100
times that compute are predicted. The manual's results say where the tables come from.
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_lightning.forecast.laws.intervals import DIFFERENCE_FLOOR, FLOOR, Contrast, Predictor, pair_runs
from moe_lightning.forecast.laws.law import FinishedRun, why_too_few
from moe_lightning.forecast.table import families_of, read_table

FEWEST_KEPT = 9


class Cut(NamedTuple):
    predictor: Predictor  # fitted to the runs up to some compute
    larger_runs: list[FinishedRun]


class Case(NamedTuple):
    """One prediction."""

    error: float
    distance: float
    half_width: Callable[[float], float]  # of its interval, for a given floor


def cuts(runs: list[FinishedRun]) -> dict[float, Cut]:
    """By the FLOPs of the largest run that is kept."""
    found = {}
    for flops in sorted({run.flops for run in runs}):
        kept = [run for run in runs if run.flops <= flops]
        larger = [run for run in runs if 2 * flops <= run.flops <= 100 * flops]
        if larger and len(kept) >= FEWEST_KEPT and not why_too_few(kept):
            found[flops] = Cut(Predictor(kept), larger)
    return found


def log_error(predictor: Predictor, run: FinishedRun) -> float:
    return math.log(predictor.loss(run.scale) / run.val_loss)


def loss_cases(families: Iterable[dict[float, Cut]]) -> list[Case]:
    cases = []
    for family in families:
        for predictor, larger_runs in family.values():
            for run in larger_runs:
                half_width = partial(predictor.error, run.scale)
                cases.append(Case(log_error(predictor, run), predictor.fit.distance(run.scale), half_width))
    return cases


def difference_cases(families: Iterable[dict[float, Cut]]) -> list[Case]:
    cases = []
    for first, second in itertools.combinations(families, 2):
        for flops in first.keys() & second.keys():
            ours, our_runs = first[flops]
            theirs, their_runs = second[flops]
            contrast = Contrast(ours, theirs)
            for our_index, their_index in pair_runs(our_runs, their_runs):
                our_run = our_runs[our_index]
                their_run = their_runs[their_index]
                error = log_error(ours, our_run) - log_error(theirs, their_run)
                half_width = partial(contrast.error, our_run.scale, their_run.scale)
                cases.append(Case(error, ours.fit.distance(our_run.scale), half_width))
    return cases


def coverage(cases: list[Case], floor: float) -> float:
    return float(np.mean([abs(case.error) <= case.half_width(floor) for case in cases]))


def report(name: str, cases: list[Case], floor: float) -> None:
    rates = [abs(case.error) / case.distance for case in cases]
    half_width = np.median([case.half_width(floor) for case in cases])
    print(
        f"{name}: {len(cases)} predictions. Error for each e-fold: median {np.median(rates):.2%}, "
        f"95% within {np.quantile(rates, 0.95):.2%}. Intervals cover {coverage(cases, floor):.1%} "
        f"({coverage(cases, 0):.1%} without the floor), at a median of ±{half_width:.1%}"
    )


def report_largest_models(name: str, runs: list[FinishedRun], limit: float) -> None:
    """Predict the runs of `limit` parameters and more from the smaller ones."""
    smaller = [run for run in runs if run.active_parameters < limit]
    larger = [run for run in runs if run.active_parameters >= limit]
    for least_ratio in (0, 10):
        predictor = Predictor([run for run in smaller if run.tokens >= least_ratio * run.active_parameters])
        errors = [abs(math.expm1(log_error(predictor, run))) for run in larger]
        print(
            f"  {name}, under {limit:g} parameters, from {least_ratio} tokens a parameter: "
            f"{len(errors)} larger run(s), mean error {np.mean(errors):.2%}, worst {max(errors):.2%}"
        )


def main() -> None:
    for path in map(Path, sys.argv[1:]):
        families = families_of(read_table(path))
        cut_families = [cuts(family.runs) for family in families]
        report(f"{path.name}, losses", loss_cases(cut_families), FLOOR)
        if differences := difference_cases(cut_families):
            report(f"{path.name}, differences", differences, DIFFERENCE_FLOOR)
        limit = 5e8 if len(families) > 1 else 2e9  # Gadre's table has three families, and OLMo's one
        for family in families:
            report_largest_models(family.name, family.runs, limit)


if __name__ == "__main__":
    main()
