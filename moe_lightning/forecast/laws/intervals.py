"""How wrong a law may be: its backtest, and 95% intervals for a loss and for a difference between families.

An interval has two parts. The runs' scatter gives one. The other is for the law's form being wrong, which
scatter cannot show: it grows with the distance from the runs, as the backtest's error did, or at least by a
floor. All errors are in ln(loss), so they read as fractions.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import stats

from moe_lightning.forecast.laws.law import FEWEST_RUNS, SAME_LEVEL, FinishedRun, LawFit, Scale, why_too_few

# The least error for each e-fold of distance. benchmarks/forecast_tables.py calibrates both on public tables.
FLOOR = 0.012
DIFFERENCE_FLOOR = 0.006
LARGEST_ERROR = 10.0  # keeps the ends of an interval finite
BACKTEST_STEPS = 10, 6, 4, 2.9, 1.9, 1.001  # runs within this factor of the largest's FLOPs are held out
LEAST_KEPT_SHARE = 0.6
SAME_SIZE = 0.1  # runs of two families make a pair if their sizes are this close, and their tokens the same
HIGHEST_CORRELATION = 0.9


class HeldOutRun(NamedTuple):
    """A run, and the error on it of the law that was fitted without it."""

    run: FinishedRun
    error: float
    distance: float

    @property
    def predicted(self) -> float:
        return self.run.val_loss * math.exp(self.error)


class Backtest(NamedTuple):
    compute_ratio: float  # the largest held-out run over the largest kept one
    held_out: list[HeldOutRun]


def backtest(runs: Sequence[FinishedRun]) -> Backtest | None:
    """Hold out the runs within the longest step that leaves enough, and predict them from the rest."""
    largest = max(run.flops for run in runs)
    for step in BACKTEST_STEPS:
        kept = [run for run in runs if run.flops <= largest / step]
        if len(kept) < LEAST_KEPT_SHARE * len(runs) or why_too_few(kept):
            continue
        fit = LawFit(kept)
        held_out = [
            HeldOutRun(run, math.log(fit.law.loss(*run.scale) / run.val_loss), fit.distance(run.scale))
            for run in runs
            if run.flops > largest / step
        ]
        return Backtest(largest / float(fit.flops.max()), held_out)
    return None


def scatter_error(variance: float, degrees_of_freedom: int) -> float:
    return stats.t.ppf(0.975, degrees_of_freedom) * math.sqrt(variance)


def form_error(held_out: Sequence[HeldOutRun], distance: float, floor: float) -> float:
    """The backtest's worst error, which grows in proportion beyond the backtest's own distance."""
    tested_distance = max([1.0, *(each.distance for each in held_out)])
    worst = max((abs(each.error) for each in held_out), default=0.0)
    return max(floor * distance, worst * max(1, distance / tested_distance))


def pair_runs(ours: Sequence[FinishedRun], theirs: Sequence[FinishedRun]) -> list[tuple[int, int]]:
    """The indices of runs of the same size and length. Each run is in one pair at most."""
    pairs = []
    unpaired = dict(enumerate(theirs))
    for our_index, run in enumerate(ours):
        for their_index, other in unpaired.items():
            has_same_size = abs(math.log(run.active_parameters / other.active_parameters)) <= SAME_SIZE
            has_same_tokens = abs(math.log(run.tokens / other.tokens)) <= SAME_LEVEL
            if has_same_size and has_same_tokens:
                pairs.append((our_index, their_index))
                del unpaired[their_index]
                break
    return pairs


class Predictor:
    """One family's law, with its error."""

    def __init__(self, runs: Sequence[FinishedRun]) -> None:
        self.fit = LawFit(runs)
        self.law = self.fit.law
        self.backtest = backtest(runs)
        self.held_out = self.backtest.held_out if self.backtest else []

    def loss(self, scale: Scale) -> float:
        return float(self.law.loss(*scale))

    def form_error(self, scale: Scale, floor: float = FLOOR) -> float:
        """Without a backtest, the floor counts twice."""
        return form_error(self.held_out, self.fit.distance(scale), floor if self.backtest else 2 * floor)

    def error(self, scale: Scale, floor: float = FLOOR) -> float:
        scatter = scatter_error(self.fit.variance(scale), self.fit.degrees_of_freedom)
        return min(math.hypot(scatter, self.form_error(scale, floor)), LARGEST_ERROR)

    def interval(self, scale: Scale) -> tuple[float, float]:
        loss = self.loss(scale)
        error = self.error(scale)
        return loss * math.exp(-error), loss * math.exp(error)


class Contrast:
    """One family minus another. An error that their paired runs share cancels."""

    def __init__(self, ours: Predictor, theirs: Predictor) -> None:
        self.ours = ours
        self.theirs = theirs
        pairs = pair_runs(ours.fit.runs, theirs.fit.runs)
        self._our_paired = [index for index, _ in pairs]
        self._their_paired = [index for _, index in pairs]

        held_out = pair_runs([each.run for each in ours.held_out], [each.run for each in theirs.held_out])
        self.held_out_pairs = [(ours.held_out[mine], theirs.held_out[other]) for mine, other in held_out]
        self.held_out = [mine._replace(error=mine.error - other.error) for mine, other in self.held_out_pairs]

    @cached_property
    def correlation(self) -> float:
        """The correlation of the paired runs' residuals."""
        ours = self.ours.fit.residuals[self._our_paired]
        theirs = self.theirs.fit.residuals[self._their_paired]
        norms = np.linalg.norm(ours) * np.linalg.norm(theirs)
        if len(ours) <= FEWEST_RUNS or norms == 0:
            return 0.0
        return float(np.clip(ours @ theirs / norms, 0, HIGHEST_CORRELATION))

    def error(self, our_scale: Scale, their_scale: Scale, floor: float = DIFFERENCE_FLOOR) -> float:
        """The error of ln(our loss / their loss), each at its own scale."""
        scatter = self._scatter_error(our_scale, their_scale)
        return min(math.hypot(scatter, self._form_error(our_scale, their_scale, floor)), LARGEST_ERROR)

    def _scatter_error(self, our_scale: Scale, their_scale: Scale) -> float:
        ours = self.ours.fit
        theirs = self.theirs.fit
        shared = (
            ours.influence(our_scale)[self._our_paired] @ theirs.influence(their_scale)[self._their_paired]
        )
        covariance = self.correlation * ours.noise * theirs.noise * float(shared)
        variance = ours.variance(our_scale) + theirs.variance(their_scale) - 2 * covariance
        return scatter_error(variance, min(ours.degrees_of_freedom, theirs.degrees_of_freedom))

    def _form_error(self, our_scale: Scale, their_scale: Scale, floor: float) -> float:
        independent = math.hypot(self.ours.form_error(our_scale), self.theirs.form_error(their_scale))
        if not self.held_out:
            return independent
        # The errors of the two forms cancel only as far as the two scales are the same.
        uncancelled = FLOOR * math.hypot(*np.log(np.divide(our_scale, their_scale)))
        distance = max(self.ours.fit.distance(our_scale), self.theirs.fit.distance(their_scale))
        return math.hypot(form_error(self.held_out, distance, floor), min(uncancelled, independent))

    def difference(self, our_scale: Scale, their_scale: Scale) -> tuple[float, tuple[float, float]]:
        """The difference in nats, and its interval."""
        ours = self.ours.loss(our_scale)
        theirs = self.theirs.loss(their_scale)
        error = self.error(our_scale, their_scale)
        return ours - theirs, (ours * math.exp(-error) - theirs, ours * math.exp(error) - theirs)
