"""Gains, and shares of a gain, with the intervals that a few seeds give them."""

import math

import numpy as np
from scipy import stats

from moe_lightning.study.judging.statistics import CONFIDENCE, difference_between
from moe_lightning.study.why_results import Gain, Share


def gain_of(by_seed: np.ndarray) -> Gain:
    """`by_seed` has each seed's fall in loss."""
    difference = difference_between(by_seed.tolist(), [0.0] * len(by_seed))
    return Gain(float(by_seed.mean()), difference.interval)


def share_of(part: np.ndarray, whole: np.ndarray) -> Share | None:
    """The ratio of two gains, which are given seed by seed.

    None if the whole is no clear gain, or if the interval is wider than both the whole and the share itself.
    """
    if not gain_of(whole).is_gain:
        return None
    share = float(part.mean() / whole.mean())
    low, high = fieller_interval(part, whole)
    return Share(share, (low, high)) if high - low <= max(1, abs(share)) else None


def fieller_interval(part: np.ndarray, whole: np.ndarray) -> tuple[float, float]:
    """Every r for which a t test cannot tell the mean of `part - r * whole` from zero (Fieller's method).

    That is a quadratic in r. Its roots bound the interval only if the whole differs clearly from zero.
    """
    seeds = len(whole)
    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, seeds - 1)
    means = np.array([part.mean(), whole.mean()])
    terms = np.outer(means, means) - quantile**2 * np.cov(part, whole) / seeds
    centre = float(terms[0, 1] / terms[1, 1])
    radius = math.sqrt(max(0.0, centre**2 - terms[0, 0] / terms[1, 1]))  # rounding may leave it just below 0
    return centre - radius, centre + radius
