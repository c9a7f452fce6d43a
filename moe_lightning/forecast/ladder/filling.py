"""Whether a plan would leave the card idle, going by the summaries of its family's rungs."""

import math

from moe_lightning.forecast.ladder.runs import Ladder
from moe_lightning.study.design.arms import Arm
from moe_lightning.study.results import FillingSize
from moe_lightning.training.monitor.speed import FILLING_MARGIN, WIDTH_MULTIPLE


def filling_size_of_plan(ladder: Ladder, arm: Arm, width: int, tokens: float) -> FillingSize | None:
    """None if the plan keeps the card busy.

    A step launches about as many kernels for each layer at every size. What fills the card is therefore the
    work of a batch in one layer, which is its windows times a token's FLOPs there.
    """
    filling_works = []
    busy_works = []
    for run in ladder.runs_of(arm):
        summary = run.summary
        if summary is None:
            continue
        flops_per_layer = summary["flops_per_token"] / run.config.arch.n_layers
        if summary.get("launch_bound"):
            filling_works.append(summary["filling_batch_size"] * flops_per_layer)
        else:
            busy_works.append(run.config.to_dict()["data"]["batch_size"] * flops_per_layer)
    if not filling_works:
        return None

    plan = ladder.arm_at(arm, width, tokens)
    work = plan.batch_size * plan.size.flops_per_token / plan.arch.n_layers
    filling_work = min(filling_works)  # each was rounded up, so the least is the closest
    if work >= min([filling_work / FILLING_MARGIN, *busy_works]):
        return None
    growth = filling_work / work
    wider = width * math.sqrt(growth)  # the FLOPs grow with the square of the width
    return FillingSize(
        batch_size=2 ** math.ceil(math.log2(plan.batch_size * growth)),
        width=WIDTH_MULTIPLE * math.ceil(wider / WIDTH_MULTIPLE),
    )
