"""The errors of `forecast` on tables of runs, and how often its intervals cover them.

    python benchmarks/forecast_tables.py gadre.csv olmo_ladder.csv

A table is cut off at each half decade of compute. Its runs of up to 40 times less, which is the span of a
climb, predict those of 7 to 20 times more that are near the frontier. The manual's results say where the
tables come from.
"""

import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_lightning.forecast.laws.fitting import LawFit
from moe_lightning.forecast.laws.intervals import Predictor, backtest, pair_runs
from moe_lightning.forecast.laws.law import FinishedRun, why_too_few
from moe_lightning.forecast.table import families_of, read_table

SPAN = 40
NEAREST = 7
FARTHEST = 20
NEAR_FRONTIER = 0.02

Runs = Mapping[str, Sequence[FinishedRun]]


class Case(NamedTuple):
    """One prediction. Both figures are in ln(loss)."""

    error: float
    half_width: float


def near_frontier(runs: Sequence[FinishedRun]) -> list[FinishedRun]:
    """Those that no run of about their compute, or of less, beats by much."""
    return [
        run
        for run in runs
        if run.val_loss
        <= (1 + NEAR_FRONTIER) * min(each.val_loss for each in runs if each.flops <= 1.3 * run.flops)
    ]


def cuts(families: Runs) -> Iterator[tuple[Runs, Runs]]:
    """The runs to fit, and those to predict."""
    computes = sorted({run.flops for runs in families.values() for run in runs}, reverse=True)
    last_cut = math.inf
    for cut in computes:
        if cut > min(last_cut / 3, computes[0] / NEAREST):
            continue
        last_cut = cut
        kept = {}
        larger = {}
        for name, runs in families.items():
            own = [run for run in runs if cut / SPAN <= run.flops <= cut]
            if not why_too_few(own):
                kept[name] = own
                larger[name] = [run for run in near_frontier(runs) if NEAREST <= run.flops / cut <= FARTHEST]
        if any(larger.values()):
            yield kept, larger


def cases_of(kept: Runs, larger: Runs) -> tuple[list[Case], list[Case]]:
    """For the losses, and for the differences between families."""
    predictor = Predictor(LawFit(kept, {}), backtest(kept, {}))

    def error(name: str, run: FinishedRun) -> float:
        return math.log(predictor.loss(name, run.scale) / run.val_loss)

    losses = [
        Case(error(name, run), predictor.error(name, run.scale)) for name in kept for run in larger[name]
    ]
    differences = []
    for name, other in itertools.combinations(kept, 2):
        for our_index, their_index in pair_runs(larger[name], larger[other]):
            ours = larger[name][our_index]
            theirs = larger[other][their_index]
            half_width = predictor.difference_error(name, ours.scale, other, theirs.scale)
            differences.append(Case(error(name, ours) - error(other, theirs), half_width))
    return losses, differences


def report(name: str, cases: Sequence[Case]) -> None:
    if not cases:
        return
    errors, half_widths = np.array(cases).T
    print(
        f"{name}: {len(cases)} predictions. Error {abs(errors).mean():.1%} in the mean ({errors.mean():+.1%} "
        f"with its sign), {abs(errors).max():.1%} at worst. Intervals cover "
        f"{np.mean(abs(errors) <= half_widths):.0%}, at a median of ±{np.median(half_widths):.1%}"
    )


def main() -> None:
    for path in map(Path, sys.argv[1:]):
        families = {family.name: family.runs for family in families_of(read_table(path))}
        found = [cases_of(kept, larger) for kept, larger in cuts(families)]
        report(f"{path.name}, losses", [case for losses, _ in found for case in losses])
        report(f"{path.name}, differences", [case for _, differences in found for case in differences])


if __name__ == "__main__":
    main()
