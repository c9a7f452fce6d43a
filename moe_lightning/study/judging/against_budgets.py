"""What the baseline's runs of several lengths say about an arm."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from moe_lightning.study.judging.statistics import CostAndLoss, cost_to_reach, loss_per_log_cost
from moe_lightning.study.results import ArmResults, BaselineNeeds, Curve, RunGroup, StudyOutline


def losses_by_tokens(budgets: Sequence[RunGroup]) -> list[CostAndLoss]:
    return [
        (group.trained_tokens, group.val_loss) for group in budgets if group.trained_tokens and group.val_loss
    ]


def losses_by_seconds(budgets: Sequence[RunGroup]) -> list[CostAndLoss]:
    return [
        (group.train_seconds, group.val_loss) for group in budgets if group.train_seconds and group.val_loss
    ]


def mean_curve(curves: Sequence[Curve]) -> list[CostAndLoss]:
    return [
        (tokens, fmean(curve.val_loss[index] for curve in curves))
        for index, tokens in enumerate(curves[0].tokens)
    ]


def baseline_needs(
    study: StudyOutline, name: str, arms: Mapping[str, ArmResults], budgets: Sequence[RunGroup]
) -> BaselineNeeds | None:
    """None unless the baseline has runs on both sides of the arm's loss."""
    arm = arms[name]
    baseline = arms[study.baseline]
    if arm.val_loss is None or arm.trained_tokens is None:
        return None
    tokens = cost_to_reach(arm.val_loss, losses_by_tokens(budgets))
    if tokens is None:
        return None
    seconds = cost_to_reach(arm.val_loss, losses_by_seconds(budgets))
    if arm.filling_size or baseline.filling_size:  # then the seconds are those of launching kernels
        seconds = None
    token_ratio = tokens / arm.trained_tokens
    return BaselineNeeds(
        tokens=study.amount(study.baseline, tokens) / study.amount(name, arm.trained_tokens),
        flops=token_ratio * baseline.flops_per_token / arm.flops_per_token,
        seconds=seconds / arm.train_seconds if seconds and arm.train_seconds else None,
    )


def allowing_for_price(arm: ArmResults, baseline: ArmResults, budgets: Sequence[RunGroup]) -> ArmResults:
    """The arm, with a verdict at equal time only if that holds over the whole interval of its step's price.

    At another price the baseline would have had other steps, and so another loss.
    """
    matched = arm.at_equal_time
    if matched is None or arm.price is None:
        return arm
    difference = matched.difference
    if difference.mean is None or difference.interval is None:
        return arm
    assert matched.steps is not None  # there is an interval, so no run diverged

    (end_of_matched,) = losses_by_tokens([matched])
    slope = loss_per_log_cost(end_of_matched, losses_by_tokens(budgets))
    if not slope:
        # Within a run the loss falls faster than between whole runs, so this errs on the safe side.
        curve = mean_curve(baseline.curves)
        slope = loss_per_log_cost(curve[-1], curve)
    if slope is None:
        return arm

    shifts = [slope * math.log(ratio * arm.steps / matched.steps) for ratio in arm.price.interval]
    moves_by = max(map(abs, shifts))
    low = difference.interval[0] + min(0, *shifts)
    high = difference.interval[1] + max(0, *shifts)
    price_decides = difference.verdict != "cannot tell" or moves_by > abs(difference.mean)
    difference = replace(difference, price_moves_by=moves_by, interval_with_price=(low, high))
    if low <= 0 <= high and price_decides:
        difference = replace(difference, verdict="cannot tell", seeds_to_settle=None, undone_by_price=True)
    return replace(arm, at_equal_time=replace(matched, difference=difference))
