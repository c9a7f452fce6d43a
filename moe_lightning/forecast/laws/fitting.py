"""Fits the laws of all families at once, and says how the runs' scatter carries into a prediction.

Fitted alone, two families on a small ladder get unrelated exponents, and their forecasts part by chance.
Here they share each coefficient unless their runs say otherwise, and an error that their twin runs have in
common counts once. Errors are in ln(loss), so they read as fractions.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import least_squares

from moe_lightning.forecast.laws import coefficients as form
from moe_lightning.forecast.laws.coefficients import COEFFICIENTS, Reference
from moe_lightning.forecast.laws.law import (
    Array,
    FinishedRun,
    Law,
    Scale,
    fresh_tokens,
    level_numbers,
    points_of,
)

USUAL_NOISE = 0.005  # it counts as one more run, so that a few runs that happen to fit are not believed
NEAR_FRONTIER = 0.02  # a run this far above the frontier has half the weight
SMALL_RUN_EXPONENT = 0.15  # a run's error grows with this power of the largest compute over its own
OUTLIER = 2.5  # deviations. A run that is further from the law pulls on it less and less
FAILED = 4  # deviations. A run that is further off widens the intervals no further
SEED_SHARE = 0.5  # of a run's variance. The rest is the law's error at that size, which seeds do not average
SAME_SIZE = 0.1  # runs of several families are twins if their sizes and their tokens are this close
HIGHEST_CORRELATION = 0.8
MOST_ROUNDS = 6  # of fitting, each with the weights that the last one gives
SETTLED = 0.002  # the rounds end once the law moves less than this at every run


class LawFit:
    """Its arrays have an entry for each size and length that each family was trained at."""

    def __init__(
        self, runs: Mapping[str, Sequence[FinishedRun]], corpus_tokens: Mapping[str, int | None]
    ) -> None:
        """`corpus_tokens` has the size of each family's corpus, where that is known."""
        self.names = list(runs)
        self.corpus_tokens = {name: corpus_tokens.get(name) for name in runs}
        points = [(index, point) for index, name in enumerate(runs) for point in points_of(runs[name])]
        self.runs = [point.run for _, point in points]
        self.family = np.array([index for index, _ in points])
        self.seeds = np.array([point.seeds for _, point in points])
        self.parameters = np.array([run.active_parameters for run in self.runs])
        self.tokens = np.array([run.tokens for run in self.runs])
        self.losses = np.array([run.val_loss for run in self.runs])
        self.flops = np.array([run.flops for run in self.runs])

        self.reference = self._reference()
        by_family = [
            self._relative(name, self.parameters[self.of(name)], self.tokens[self.of(name)]) for name in runs
        ]
        self._ln_scales = np.concatenate(by_family, axis=1)  # of the parameters, and of the tokens
        self._ln_losses = np.log(self.losses / self.reference.loss)
        self._twins = self._twin_numbers()
        self._prior = prior_precision_root(len(self.names))
        self._typical = np.tile(form.TYPICAL, len(self.names))

        self.noise = 2 * USUAL_NOISE  # of a large run on the frontier
        self.correlation = 0.0  # of twin runs' errors
        self._vector = self._typical
        spreads = self._spreads(excess=0)
        for _ in range(MOST_ROUNDS):
            earlier = self._vector
            self._weights = 1 / (self.noise * spreads)
            self._vector = self._minimise()
            self.residuals = self._residuals(self._vector)
            coefficients = self._by_family(self._vector)[self.family]
            spreads = self._spreads(self._excess_over_frontier(coefficients, *self._ln_scales))
            self._estimate_noise(self.residuals / spreads)
            spreads = spreads * outlier_factors(self.residuals / spreads)
            if abs(self.residuals - self._residuals(earlier)).max() < SETTLED:
                break
        self._weights = 1 / (self.noise * spreads)
        jacobian = self._jacobian(self._vector)
        self._covariance = np.linalg.inv(jacobian.T @ jacobian)

    def _reference(self) -> Reference:
        """The larger half of the runs decides, since forecasts go on from there."""
        compute = self.parameters * self.tokens
        large = compute >= np.median(compute)
        columns = (self.parameters, self.tokens, self.losses)
        return Reference(*(float(np.exp(np.log(column[large]).mean())) for column in columns))

    def _relative(self, name: str, parameters: ArrayLike, tokens: ArrayLike) -> tuple[Array, Array]:
        fresh = fresh_tokens(tokens, self.corpus_tokens[name])
        return np.log(np.divide(parameters, self.reference.parameters)), np.log(fresh / self.reference.tokens)

    def _twin_numbers(self) -> NDArray[np.int64]:
        """Runs of different families that have the same size and length get one number."""
        sizes = level_numbers(self.parameters.tolist(), SAME_SIZE)
        lengths = level_numbers(self.tokens.tolist(), SAME_SIZE)
        numbers: dict[tuple[int, int, int], int] = {}
        seen: dict[tuple[int, int, int], int] = {}
        twins = []
        for key in zip(sizes, lengths, self.family.tolist(), strict=True):
            seen[key] = seen.get(key, 0) + 1  # so that two runs of one family are never twins
            twins.append(numbers.setdefault((*key[:2], seen[key]), len(numbers)))
        return np.array(twins)

    def _spreads(self, excess: Any) -> Array:
        """Each run's error over `noise`. The law is needed for large runs of about the best size."""
        compute = self.parameters * self.tokens
        smallness = (compute.max() / compute) ** SMALL_RUN_EXPONENT
        averaging = np.sqrt(1 - SEED_SHARE + SEED_SHARE / self.seeds)
        return smallness * averaging * np.hypot(1, excess / NEAR_FRONTIER)

    def _excess_over_frontier(self, coefficients: Array, ln_parameters: Array, ln_tokens: Array) -> Array:
        """How much lower the law's loss is for the same compute, at the best ratio that was tried."""
        tried = self._ln_scales[1] - self._ln_scales[0]
        shifts = (np.linspace(tried.min(), tried.max(), 15)[:, None] - (ln_tokens - ln_parameters)) / 2
        lowest = form.ln_loss(coefficients, ln_parameters - shifts, ln_tokens + shifts).min(axis=0)
        return np.maximum(0, form.ln_loss(coefficients, ln_parameters, ln_tokens) - lowest)

    def _estimate_noise(self, errors: Array) -> None:
        jacobian = self._jacobian(self._vector)
        of_runs = jacobian[: len(errors)]
        fitted = np.trace(np.linalg.solve(jacobian.T @ jacobian, of_runs.T @ of_runs))
        self.degrees_of_freedom = len(errors) - float(fitted) + 1
        limit = FAILED * robust_deviation(errors)
        errors = errors.clip(-limit, limit)
        self.noise = math.sqrt((errors @ errors + USUAL_NOISE**2) / self.degrees_of_freedom)

        counts = np.bincount(self._twins)
        products = np.bincount(self._twins, errors) ** 2 - np.bincount(self._twins, errors**2)
        squares = (counts - 1) @ np.bincount(self._twins, errors**2)
        pairs = np.count_nonzero(counts > 1)
        if squares > 0:  # few pairs may agree by chance, so a standard error is taken off
            self.correlation = float(np.clip(products.sum() / squares - pairs**-0.5, 0, HIGHEST_CORRELATION))

    def _by_family(self, vector: Array) -> Array:
        return form.bounded(vector.reshape(-1, COEFFICIENTS))

    def _residuals(self, vector: Array) -> Array:
        return form.ln_loss(self._by_family(vector)[self.family], *self._ln_scales) - self._ln_losses

    def _whitened(self, rows: Array) -> Array:
        """Scale the runs' rows so that their errors are independent, and of variance 1."""
        rows = rows * self._weights[:, None]
        if self.correlation == 0:
            return rows
        counts = np.bincount(self._twins)
        sums = np.zeros((len(counts), rows.shape[1]))
        np.add.at(sums, self._twins, rows)
        own = 1 - self.correlation
        shared = (1 - np.sqrt(own / (own + counts * self.correlation))) / counts
        return (rows - (shared[:, None] * sums)[self._twins]) / math.sqrt(own)

    def _misfit(self, vector: Array) -> Array:
        of_runs = self._whitened(self._residuals(vector)[:, None])[:, 0]
        return np.concatenate([of_runs, self._prior @ (vector - self._typical)])

    def _jacobian(self, vector: Array) -> Array:
        count = len(self.runs)
        rows = np.zeros((count, len(self.names), COEFFICIENTS))
        coefficients = self._by_family(vector)[self.family]
        rows[np.arange(count), self.family] = form.ln_loss_gradient(coefficients, *self._ln_scales)
        return np.vstack([self._whitened(rows.reshape(count, -1)), self._prior])

    def _minimise(self) -> Array:
        return least_squares(self._misfit, self._vector, self._jacobian, method="lm", ftol=1e-4).x

    def of(self, name: str) -> Any:
        """Which entries of the arrays are that family's."""
        return self.family == self.names.index(name)

    def scatter(self, name: str) -> float:
        """The typical distance of the family's runs from its law."""
        return math.sqrt(float(np.mean(self.residuals[self.of(name)] ** 2)))

    def coefficients(self, name: str) -> Array:
        return self._by_family(self._vector)[self.names.index(name)]

    def law(self, name: str) -> Law:
        return form.law_of(self.coefficients(name), self.reference)

    def loss(self, name: str, parameters: ArrayLike, tokens: ArrayLike) -> Any:
        ln_loss = form.ln_loss(self.coefficients(name), *self._relative(name, parameters, tokens))
        return self.reference.loss * np.exp(ln_loss)

    def off_frontier(self, name: str, scale: Scale) -> float:
        """The factor by which the law is less sure of such a run than of one of the best size."""
        excess = self._excess_over_frontier(
            self.coefficients(name), *self._relative(name, [scale[0]], [scale[1]])
        )
        return math.hypot(1, excess[0] / NEAR_FRONTIER)

    def gradient(self, name: str, scale: Scale) -> Array:
        """Of ln(loss), with respect to the coefficients of all families."""
        gradient = np.zeros((len(self.names), COEFFICIENTS))
        ln_scale = self._relative(name, [scale[0]], [scale[1]])
        gradient[self.names.index(name)] = form.ln_loss_gradient(self.coefficients(name), *ln_scale)
        return gradient.ravel()

    def variance(self, gradient: Array) -> float:
        """Of the prediction that has this gradient, by the delta method, if the law's form is right."""
        return float(gradient @ self._covariance @ gradient)

    def gain_of_a_seed(self, name: str, scale: Scale, gradient: Array) -> float:
        """How much one more run at a scale that was trained would lower that variance."""
        distances = abs(np.log(self.parameters / scale[0])) + abs(np.log(self.tokens / scale[1]))
        index = np.argmin(np.where(self.of(name), distances, np.inf))
        seeds = self.seeds[index]
        before = 1 - SEED_SHARE + SEED_SHARE / seeds
        after = 1 - SEED_SHARE + SEED_SHARE / (seeds + 1)
        added_weight = self._weights[index] ** 2 * (before / after - 1)
        own = self.gradient(name, scale)
        return float(gradient @ self._covariance @ own) ** 2 / (1 / added_weight + self.variance(own))


def robust_deviation(errors: Array) -> float:
    return max(USUAL_NOISE, 1.48 * float(np.median(abs(errors))))


def outlier_factors(errors: Array) -> Array:
    return np.hypot(1, (errors / (OUTLIER * robust_deviation(errors))) ** 2)


def prior_precision_root(families: int) -> Array:
    """A matrix that turns the coefficients' distances from the typical ones into independent deviations."""
    together = np.kron(np.ones((families, families)), np.diag(form.SHARED_SPREAD**2))
    apart = np.kron(np.eye(families), np.diag(form.OWN_SPREAD**2))
    return np.linalg.inv(np.linalg.cholesky(together + apart))
