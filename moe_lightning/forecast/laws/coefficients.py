"""The law in coefficients that runs can fix one by one, and what is assumed of each until they do.

E, A, α, B, β and k trade off against each other, so that a few runs fix none of them. The same law is also
given by its frontier and by its valley, at a reference compute:

    level       ln of the lowest loss
    slope       ln of how fast that falls: -d ln(loss) / d ln(compute)
    bend        ln of how fast the slope flattens: -d ln(slope) / d ln(compute), at the typical slope
    size        ln of the best size
    growth      the logit of the exponent with which the best size follows compute
    sharpness   ln(α + β), which says how fast the loss rises beside the best size
"""

from typing import NamedTuple

import numpy as np

from moe_lightning.forecast.laws.law import Array, Law

COEFFICIENTS = 6
LEVEL, SLOPE, BEND, SIZE, GROWTH, SHARPNESS = range(COEFFICIENTS)

# benchmarks/forecast_tables.py scores these. The level and the size are relative to the `Reference`.
TYPICAL = np.array([0.0, np.log(0.07), np.log(0.04), 0.0, 0.0, np.log(0.8)])
SHARED_SPREAD = np.array([1.0, 1.0, 0.35, 1.5, 0.3, 0.6])  # how far all families may be from that, together
OWN_SPREAD = np.array([0.3, 0.1, 0.1, 0.3, 0.1, 0.15])  # and how far each from the others
BEND_EXPONENT = 2  # a steeper frontier flattens sooner: its bend follows this power of its slope
FARTHEST = np.array([5, 5, 5, 7.5, 1.5, 3])  # from typical. It keeps the optimiser's trial steps finite
# These keep A and B finite for runs that follow no law.
LOWEST_K = 0.02
SHARPEST = 6


class Reference(NamedTuple):
    """A model in the midst of the runs. Compute is parameters times tokens."""

    parameters: float
    tokens: float
    loss: float


class Exponents(NamedTuple):
    floor: Array  # E's share of the lowest loss at the reference compute
    alpha: Array
    beta: Array
    k: Array


def exponents_of(coefficients: Array) -> Exponents:
    slope = np.exp(coefficients[..., SLOPE])
    bend = np.exp(coefficients[..., BEND] + BEND_EXPONENT * (coefficients[..., SLOPE] - TYPICAL[SLOPE]))
    sharpest = np.minimum(SHARPEST, 4 * (slope + bend) / LOWEST_K)
    sharpness = np.minimum(np.exp(coefficients[..., SHARPNESS]), sharpest)
    beta = sharpness / (1 + np.exp(-coefficients[..., GROWTH]))
    alpha = sharpness - beta
    return Exponents(bend / (slope + bend), alpha, beta, (slope + bend) * sharpness / (alpha * beta))


def bounded(coefficients: Array) -> Array:
    return coefficients.clip(TYPICAL - FARTHEST, TYPICAL + FARTHEST)


def ln_loss(coefficients: Array, ln_parameters: Array, ln_tokens: Array) -> Array:
    """The last axis of `coefficients` has the six. All else is relative to the reference."""
    floor, alpha, beta, k = exponents_of(coefficients)
    size = coefficients[..., SIZE]
    size_term = np.log(beta / (alpha + beta)) - alpha * (ln_parameters - size)
    token_term = np.log(alpha / (alpha + beta)) - beta * (ln_tokens + size)
    above_floor = np.log1p(-floor) + k * np.logaddexp(size_term, token_term)
    return coefficients[..., LEVEL] + np.logaddexp(np.log(floor), above_floor)


def ln_loss_gradient(coefficients: Array, ln_parameters: Array, ln_tokens: Array) -> Array:
    """By central differences. Returns [runs, coefficients]."""
    step = 1e-5
    steps = step * np.stack([np.eye(COEFFICIENTS), -np.eye(COEFFICIENTS)])[:, :, None, :]
    above, below = ln_loss(coefficients + steps, ln_parameters, ln_tokens)
    return (above - below).T / (2 * step)


def law_of(coefficients: Array, reference: Reference) -> Law:
    floor, alpha, beta, k = map(float, exponents_of(coefficients))
    lowest = reference.loss * np.exp(coefficients[LEVEL])
    best_size = reference.parameters * np.exp(coefficients[SIZE])
    best_tokens = reference.tokens / np.exp(coefficients[SIZE])
    both_terms = (lowest * (1 - floor)) ** (1 / k)
    return Law(
        E=float(lowest * floor),
        A=float(both_terms * beta / (alpha + beta) * best_size**alpha),
        alpha=alpha,
        B=float(both_terms * alpha / (alpha + beta) * best_tokens**beta),
        beta=beta,
        k=k,
    )
