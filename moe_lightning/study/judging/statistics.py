"""What a few seeds can say about a difference in loss."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, stdev

import numpy as np
from scipy import stats

from moe_lightning.report.verdicts import verdict_of
from moe_lightning.study.results import Difference, Interval

CONFIDENCE = 0.95
POWER = 0.8
MAX_SEEDS = 1000
LEAST_LOG_DISTANCE = 0.1  # between two costs; over less, noise would decide the slope of the loss

CostAndLoss = tuple[float, float]


def difference_between(
    arm: Sequence[float | None], other: Sequence[float | None], paired: bool = True
) -> Difference:
    """Student's t interval on the differences seed by seed, or Welch's if the seeds are not `paired`.

    None stands for a run that diverged. Leaving it out would favour the less stable side, so then there is
    no interval.
    """
    ours = [loss for loss in arm if loss is not None]
    theirs = [loss for loss in other if loss is not None]
    if len(ours) < len(arm) or len(theirs) < len(other):
        return Difference(None, None, "diverged", paired=paired)
    mean = fmean(ours) - fmean(theirs)
    if len(ours) == 1 or len(theirs) == 1:
        return Difference(mean, None, "one seed", paired=paired)

    spread = spread_of_difference(ours, theirs, paired)
    # Identical arms have no spread, for which SciPy's test divides by zero.
    interval = t_interval(ours, theirs, paired) if spread else (mean, mean)
    verdict = verdict_of(interval)
    seeds = seeds_to_settle(mean, spread) if verdict == "cannot tell" else None
    return Difference(mean, interval, verdict, seeds, paired)


def spread_of_difference(ours: Sequence[float], theirs: Sequence[float], paired: bool) -> float:
    """The standard deviation of one seed's difference."""
    if paired:
        return stdev(np.subtract(ours, theirs).tolist())
    return math.hypot(stdev(ours), stdev(theirs))


def t_interval(ours: Sequence[float], theirs: Sequence[float], paired: bool) -> Interval:
    test = stats.ttest_rel(ours, theirs) if paired else stats.ttest_ind(ours, theirs, equal_var=False)
    low, high = test.confidence_interval(CONFIDENCE)
    return float(low), float(high)


def seeds_to_settle(mean: float, spread: float) -> int | None:
    """How many seeds give 80% power, if `mean` and `spread` are the true difference and its deviation.

    None if that takes more than MAX_SEEDS, or if there is no difference to find.
    """
    if mean == 0:
        return None
    seeds = np.arange(2, MAX_SEEDS + 1)
    quantiles = stats.t.ppf((1 + CONFIDENCE) / 2, seeds - 1) + stats.t.ppf(POWER, seeds - 1)
    enough = seeds[quantiles * spread <= abs(mean) * np.sqrt(seeds)]
    return int(enough[0]) if len(enough) else None


def cost_to_reach(loss: float, runs: Sequence[CostAndLoss]) -> float | None:
    """The least cost at which complete runs come down to `loss`. None outside their range.

    Between two neighbours, loss is taken as linear in the logarithm of cost.
    """
    ordered = sorted(runs)
    if not ordered or ordered[0][1] < loss:  # the cheapest run is already better
        return None
    for (cost, above), (next_cost, below) in pairwise(ordered):
        if above >= loss >= below and above > below:
            return cost * (next_cost / cost) ** ((above - loss) / (above - below))
    return None


def loss_per_log_cost(point: CostAndLoss, others: Sequence[CostAndLoss]) -> float | None:
    """The size of the slope between `point` and the nearest other that is far enough away."""
    own_cost, own_loss = point
    apart = [(abs(math.log(cost / own_cost)), abs(loss - own_loss)) for cost, loss in others]
    for distance, change in sorted(apart):
        if distance >= LEAST_LOG_DISTANCE:
            return change / distance
    return None
