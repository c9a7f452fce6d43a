"""How wrong a law may be: its backtest, and 95% intervals for a loss and for a difference between families.

The runs' scatter gives one error. Another is for the law's form being wrong, which scatter cannot show, and
grows with the distance from the runs. An interval holds both, and is never narrower than the backtest's
errors would grow to be. All errors are in ln(loss), so they read as fractions.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from moe_lightning.forecast.laws.fitting import SAME_SIZE, LawFit
from moe_lightning.forecast.laws.law import Array, FinishedRun, Scale, level_numbers, points_of, why_too_few

# The form's error for each e-fold of distance. benchmarks/forecast_tables.py calibrates both.
FLOOR = 0.012
DIFFERENCE_FLOOR = 0.006
# A very small model still gains whole abilities as it grows, such as copying, which no smaller run announces.
# This least error for each e-fold holds up to the first number of parameters, and ends at the second.
SMALL_MODEL_FLOOR = 0.027
SMALL_MODELS = 1e6, 1e7
SMALL_MODEL_GAIN = 2  # such an ability only lowers the loss, so below a forecast the floor counts this often
LARGEST_ERROR = 10.0  # keeps the ends of an interval finite
BACKTEST_STEPS = 9, 2.9, 1.9, 1.001  # runs within this factor of the largest's FLOPs are held out
LEAST_KEPT_SHARE = 0.5


class HeldOutRun(NamedTuple):
    """A run, and the loss that smaller runs forecast for it."""

    family: str
    run: FinishedRun
    predicted: float
    compute_ratio: float  # over the largest of those runs

    @property
    def error(self) -> float:
        return math.log(self.predicted / self.run.val_loss)


def backtest(
    runs: Mapping[str, Sequence[FinishedRun]], corpus_tokens: Mapping[str, int | None]
) -> list[HeldOutRun]:
    """Hold out each family's runs within the longest step that leaves enough, and predict them."""
    kept = {name: smaller for name, own in runs.items() if (smaller := runs_to_keep(own))}
    if not kept:
        return []
    fit = LawFit(kept, corpus_tokens)
    held_out = []
    for name, smaller in kept.items():
        largest = max(run.flops for run in smaller)
        for run, _ in points_of([run for run in runs[name] if run.flops > largest]):
            held_out.append(HeldOutRun(name, run, float(fit.loss(name, *run.scale)), run.flops / largest))
    return held_out


def runs_to_keep(runs: Sequence[FinishedRun]) -> list[FinishedRun]:
    largest = max(run.flops for run in runs)
    different = set(runs)
    for step in BACKTEST_STEPS:
        kept = [run for run in runs if run.flops <= largest / step]
        if len(set(kept)) >= LEAST_KEPT_SHARE * len(different) and not why_too_few(kept):
            return kept
    return []


def pair_runs(ours: Sequence[FinishedRun], theirs: Sequence[FinishedRun]) -> list[tuple[int, int]]:
    """The indices of runs of the same compute, the nearest in size first. Each is in one pair at most."""
    gaps = [
        (abs(math.log(run.active_parameters / other.active_parameters)), our_index, their_index)
        for our_index, run in enumerate(ours)
        for their_index, other in enumerate(theirs)
        if abs(math.log(run.flops / other.flops)) <= SAME_SIZE
    ]
    partners: dict[int, int] = {}
    taken = set()
    for _, our_index, their_index in sorted(gaps):
        if our_index not in partners and their_index not in taken:
            partners[our_index] = their_index
            taken.add(their_index)
    return sorted(partners.items())


def as_planned(held_out: Sequence[HeldOutRun]) -> list[HeldOutRun]:
    """At each compute, the run with the lowest forecast. A plan would have had its error."""
    levels = level_numbers([each.run.flops for each in held_out], SAME_SIZE)
    best: dict[int, HeldOutRun] = {}
    for level, each in zip(levels, held_out, strict=True):
        if level not in best or each.predicted < best[level].predicted:
            best[level] = each
    return list(best.values())


def grown_error(errors: Sequence[float], held_out: Sequence[HeldOutRun], distance: float) -> float:
    """Twice a backtest's typical error. Beyond the backtest's own distance it grows as a random walk does."""
    if not errors:
        return 0.0
    tested_distance = max(1.0, *(math.log(each.compute_ratio) for each in held_out))
    return 2 * math.sqrt(fmean(error**2 for error in errors) * max(1, distance / tested_distance))


def log_distance_outside(value: float, seen: Array) -> float:
    return max(0.0, math.log(value / seen.max()), math.log(seen.min() / value))


class Predictor:
    """The families' laws, with their errors."""

    def __init__(self, fit: LawFit, held_out: Sequence[HeldOutRun]) -> None:
        self.fit = fit
        self.held_out = {name: [each for each in held_out if each.family == name] for name in fit.names}
        self._deviations = float(stdtrit(fit.degrees_of_freedom, 0.975))  # in half of a 95% interval
        ln_largest = np.log(fit.parameters.max())
        self._least_error = float(np.interp(ln_largest, np.log(SMALL_MODELS), (SMALL_MODEL_FLOOR, 0)))
        self._planned = {name: as_planned(own) for name, own in self.held_out.items()}
        self._off_frontier = {
            each: fit.off_frontier(each.family, each.run.scale)
            for own in self._planned.values()
            for each in own
        }
        self._pairs: dict[tuple[str, str], list[tuple[HeldOutRun, HeldOutRun]]] = {}

    def loss(self, name: str, scale: Scale) -> float:
        return float(self.fit.loss(name, *scale))

    def distance(self, name: str, scale: Scale) -> float:
        """How far `scale` is outside the family's runs, in e-folds of compute and of tokens a parameter."""
        own = self.fit.of(name)
        parameters = self.fit.parameters[own]
        tokens = self.fit.tokens[own]
        in_compute = log_distance_outside(scale[0] * scale[1], parameters * tokens)
        return in_compute + log_distance_outside(scale[1] / scale[0], tokens / parameters)

    def error(self, name: str, scale: Scale) -> float:
        """Without a backtest, the floor counts twice."""
        held_out = self._planned[name]
        distance = self.distance(name, scale)
        off_frontier = self.fit.off_frontier(name, scale)
        variance = self.fit.variance(self.fit.gradient(name, scale)) + (off_frontier * self.fit.noise) ** 2
        form_error = FLOOR * distance * (1 if held_out else 2)
        expected = math.hypot(self._deviations * math.sqrt(variance), form_error)
        seen = grown_error([each.error / self._off_frontier[each] for each in held_out], held_out, distance)
        return min(max(expected, seen, self._least_error * distance), LARGEST_ERROR)

    def interval(self, name: str, scale: Scale) -> tuple[float, float]:
        loss = self.loss(name, scale)
        error = self.error(name, scale)
        error_below = max(error, SMALL_MODEL_GAIN * self._least_error * self.distance(name, scale))
        return loss * math.exp(-error_below), loss * math.exp(error)

    def held_out_pairs(self, name: str, other: str) -> list[tuple[HeldOutRun, HeldOutRun]]:
        if (name, other) not in self._pairs:
            ours = self._planned[name]
            theirs = self._planned[other]
            pairs = pair_runs([each.run for each in ours], [each.run for each in theirs])
            self._pairs[name, other] = [(ours[mine], theirs[its]) for mine, its in pairs]
        return self._pairs[name, other]

    def difference_error(self, name: str, scale: Scale, other: str, other_scale: Scale) -> float:
        """The error of ln(our loss / their loss), each at its own scale. What both get wrong cancels."""
        fit = self.fit
        gradient = fit.gradient(name, scale) - fit.gradient(other, other_scale)
        variance = fit.variance(gradient) + 2 * (1 - fit.correlation) * fit.noise**2
        pairs = self.held_out_pairs(name, other)
        distance = max(self.distance(name, scale), self.distance(other, other_scale))
        form_error = DIFFERENCE_FLOOR * distance * (1 if pairs else 2)
        # The errors of the two forms cancel only as far as the two scales are the same.
        uncancelled = DIFFERENCE_FLOOR * math.hypot(*np.log(np.divide(scale, other_scale)))
        expected = math.hypot(self._deviations * math.sqrt(variance), form_error, uncancelled)
        errors = [(ours.error - theirs.error) / self._off_frontier[ours] for ours, theirs in pairs]
        seen = grown_error(errors, [ours for ours, _ in pairs], distance)
        return min(max(expected, seen), LARGEST_ERROR)

    def difference_interval(
        self, name: str, scale: Scale, other: str, other_scale: Scale
    ) -> tuple[float, float]:
        """Of our loss minus theirs. It holds zero just if that of theirs minus ours does."""
        ours = self.loss(name, scale)
        theirs = self.loss(other, other_scale)
        half_width = math.sqrt(ours * theirs) * self.difference_error(name, scale, other, other_scale)
        return ours - theirs - half_width, ours - theirs + half_width
