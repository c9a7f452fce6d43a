"""A scaling law, L = E + A/N^α + B/D^β (Hoffmann et al. 2022), fitted to one family's runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import least_squares, nnls

Array = NDArray[np.float64]
Scale = tuple[float, float]  # a run's active parameters and its tokens

COEFFICIENTS = 5
FEWEST_RUNS = COEFFICIENTS + 1
FEWEST_LEVELS = 3  # of size and of tokens, because two points say nothing of a curve's bend
SAME_LEVEL = 0.02  # counts whose logarithms are this close are one level
LOWEST_EXPONENT = 0.02
HIGHEST_EXPONENT = 2.0
OUTLIER = 0.005  # a run that is further from the law than this share of its loss pulls on it less and less
FAILED = 0.04  # a run further off than this, and than 3 deviations, widens the intervals no further
PRIOR_WIDTHS = np.array([1, 3, 3, 0.5, 0.5])  # how far each coefficient may be off if the runs do not fix it


@dataclass(frozen=True)
class FinishedRun:
    """A run that had its whole learning-rate schedule."""

    active_parameters: float
    tokens: float
    val_loss: float
    flops: float

    @property
    def scale(self) -> Scale:
        return self.active_parameters, self.tokens


@dataclass(frozen=True)
class Law:
    E: float
    A: float
    alpha: float
    B: float
    beta: float

    def size_term(self, parameters: ArrayLike) -> Any:
        return self.A * np.power(parameters, -self.alpha)

    def token_term(self, tokens: ArrayLike) -> Any:
        return self.B * np.power(tokens, -self.beta)

    def loss(self, parameters: ArrayLike, tokens: ArrayLike) -> Any:
        return self.E + (self.size_term(parameters) + self.token_term(tokens))


def count_levels(values: Sequence[float]) -> int:
    """How many of the values differ noticeably."""
    if not values:
        return 0
    gaps = np.diff(np.sort(np.log(values)))
    return 1 + int(np.count_nonzero(gaps > SAME_LEVEL))


def why_too_few(runs: Sequence[FinishedRun]) -> str | None:
    """Why these runs cannot fix a law, if they cannot."""
    scales = {run.scale for run in runs}
    sizes = count_levels([parameters for parameters, _ in scales])
    lengths = count_levels([tokens for _, tokens in scales])
    if len(scales) >= FEWEST_RUNS and min(sizes, lengths) >= FEWEST_LEVELS:
        return None
    return (
        f"it has {len(scales)} different run(s), of {sizes} size(s) and {lengths} token count(s), and a law "
        f"needs {FEWEST_RUNS}, of {FEWEST_LEVELS} sizes and {FEWEST_LEVELS} token counts"
    )


def log_distance_outside(value: float, seen: Array) -> float:
    return max(0.0, np.log(value / seen.max()), np.log(seen.min() / value))


class LawFit:
    """The law of some runs, and how their scatter carries into its predictions. Errors are in ln(loss).

    The optimiser works on the vector (E, ln A, ln B, α, β), with losses in units of the lowest, and with
    sizes and tokens in units of their geometric means. That makes the coefficients nearly independent.
    """

    def __init__(self, runs: Sequence[FinishedRun]) -> None:
        self.runs = list(runs)
        self.parameters = np.array([run.active_parameters for run in runs], dtype=float)
        self.tokens = np.array([run.tokens for run in runs], dtype=float)
        self.losses = np.array([run.val_loss for run in runs], dtype=float)
        self.flops = np.array([run.flops for run in runs], dtype=float)
        self._size_unit = np.exp(np.log(self.parameters).mean())
        self._token_unit = np.exp(np.log(self.tokens).mean())
        self._loss_unit = self.losses.min()

        self.law = self._search()
        self.residuals = self._residuals(self.law)
        self.degrees_of_freedom = len(runs) - COEFFICIENTS
        self.scatter = self._deviation(self.residuals)
        three_deviations = 4.5 * float(np.median(abs(self.residuals)))
        cap = max(FAILED, three_deviations)
        self.noise = self._deviation(self.residuals.clip(-cap, cap))

        self._jacobian = self._gradient(self.law, self.parameters, self.tokens)  # [runs, coefficients]
        prior = np.diag((max(self.noise, 1e-5) / PRIOR_WIDTHS) ** 2)
        self._inverse_hessian = np.linalg.inv(self._jacobian.T @ self._jacobian + prior)

    def _residuals(self, law: Law) -> Array:
        return np.log(law.loss(self.parameters, self.tokens) / self.losses)

    def _deviation(self, residuals: Array) -> float:
        return float(np.linalg.norm(residuals)) / self.degrees_of_freedom**0.5

    def _law_of(self, vector: Array) -> Law:
        floor, ln_a, ln_b, alpha, beta = vector
        return Law(
            E=float(self._loss_unit * floor),
            A=float(self._loss_unit * (np.exp(ln_a) * self._size_unit**alpha)),
            alpha=float(alpha),
            B=float(self._loss_unit * (np.exp(ln_b) * self._token_unit**beta)),
            beta=float(beta),
        )

    def _gradient(self, law: Law, parameters: Any, tokens: Any) -> Array:
        """The gradient of ln(loss) with respect to the optimiser's vector."""
        size_term = law.size_term(parameters)
        token_term = law.token_term(tokens)
        columns = [
            np.full_like(size_term, self._loss_unit),
            size_term,
            token_term,
            -size_term * np.log(parameters / self._size_unit),
            -token_term * np.log(tokens / self._token_unit),
        ]
        return (np.array(columns) / (law.E + size_term + token_term)).T

    def _search(self) -> Law:
        """Huber's loss gets near the best fit, and Cauchy's then discounts runs that are far off the law."""
        near = self._minimise(self._start(), "huber")
        return self._law_of(self._minimise(near, "cauchy"))

    def _minimise(self, start: ArrayLike, loss: str) -> Array:
        lowest = [0, -20, -20, LOWEST_EXPONENT, LOWEST_EXPONENT]
        highest = [1, 5, 5, HIGHEST_EXPONENT, HIGHEST_EXPONENT]
        result = least_squares(
            lambda vector: self._residuals(self._law_of(vector)),
            start,
            jac=lambda vector: self._gradient(self._law_of(vector), self.parameters, self.tokens),
            bounds=(lowest, highest),
            loss=loss,
            f_scale=OUTLIER,
            ftol=1e-5,
        )
        return result.x

    def _start(self) -> list[float]:
        """The best of a grid of exponents, at each of which the other coefficients are a linear problem."""
        sizes = self.parameters / self._size_unit
        tokens = self.tokens / self._token_unit
        weights = (self._loss_unit / self.losses)[:, None]
        candidates = []
        for alpha, beta in product(np.geomspace(0.05, 1.5, 9), repeat=2):
            columns = np.column_stack([np.ones_like(sizes), sizes**-alpha, tokens**-beta])
            linear, misfit = nnls(columns * weights, np.ones_like(self.losses))
            floor = np.clip(linear[0], 0.01, 0.99)
            ln_a, ln_b = np.log(linear[1:].clip(1e-3, 99))
            candidates.append((misfit, [floor, ln_a, ln_b, alpha, beta]))
        _, best = min(candidates)
        return best

    def variance(self, scale: Scale) -> float:
        """The variance of a new run about the law, by the delta method, if the law's form is right."""
        gradient = self._gradient(self.law, *scale)
        return self.noise**2 * float(1 + gradient @ self._inverse_hessian @ gradient)

    def influence(self, scale: Scale) -> Array:
        """How much of a change in each run's ln(loss) goes into the prediction at `scale`."""
        return self._jacobian @ self._inverse_hessian @ self._gradient(self.law, *scale)

    def distance(self, scale: Scale) -> float:
        """How far `scale` is outside the runs, in e-folds of compute, or of size and tokens if more."""
        parameters, tokens = scale
        in_size = log_distance_outside(parameters, self.parameters)
        in_tokens = log_distance_outside(tokens, self.tokens)
        in_compute = log_distance_outside(parameters * tokens, self.parameters * self.tokens)
        return float(max(in_size + in_tokens, in_compute))

    def at_bounds(self) -> list[str]:
        """The coefficients that the runs pushed to a limit."""
        law = self.law
        negligible = 1e-3 * self._loss_unit
        found = []
        if negligible > law.E:
            found.append("E is 0")
        for name, exponent, term, cause in (
            ("α", law.alpha, law.size_term(self.parameters), "size"),
            ("β", law.beta, law.token_term(self.tokens), "tokens"),
        ):
            if np.ptp(term) < negligible:
                found.append(f"the loss does not fall with {cause}")
            elif not 1.01 * LOWEST_EXPONENT < exponent < 0.99 * HIGHEST_EXPONENT:
                found.append(f"{name} is {exponent:.2g}")
        return found
