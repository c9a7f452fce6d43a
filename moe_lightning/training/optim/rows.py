"""Trains the lookup table by the rows that a step has read, so that its size does not decide a step's cost.

The table's gradient is sparse. Every process holds the whole table, and only the rows of the gradient travel.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_lightning.model.transformer import CausalLM
from moe_lightning.parallel.collectives import is_distributed, sum_over_processes
from moe_lightning.training.optim.adamw import adamw_step, new_adamw_state

BY_ROWS = "by_rows"  # true in the optimiser's group for tables
SPARSE_DEVICES = ("cpu", "cuda")  # elsewhere the gradient is dense, which is slower and gives the same


def use_sparse_gradient(model: CausalLM, is_on: bool) -> None:
    """It is on only while a Trainer trains, since most of torch's optimisers refuse a sparse gradient."""
    if model.arch.lookup is not None:
        model.lookup.sparse = is_on and model.lookup.weight.device.type in SPARSE_DEVICES


def keep_from_ddp(module: nn.Module, name: str) -> None:
    """DDP would send the whole table's gradient. It reads this attribute of the module that it wraps."""
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", [])
    vars(module)["_ddp_params_and_buffers_to_ignore"] = sorted({*ignored, name})


def finish_table_gradient(model: CausalLM, optimizer: Optimizer) -> None:
    """Make it the mean over all processes, with each row once. Every process must call this.

    An optimiser that is not ours gets it dense.
    """
    if model.arch.lookup is None:
        return
    weight = model.lookup.weight
    groups = [group for group in optimizer.param_groups if any(each is weight for each in group["params"])]
    gradient = weight.grad
    if not groups or gradient is None:
        return
    if is_distributed():
        gradient = _mean_over_processes(gradient if gradient.is_sparse else gradient.to_sparse(1))
    if gradient.is_sparse:
        weight.grad = gradient.coalesce() if groups[0].get(BY_ROWS) else gradient.coalesce().to_dense()


def _mean_over_processes(gradient: Tensor) -> Tensor:
    gradient = gradient.coalesce()
    rows = gradient.indices()[0]
    processes = dist.get_world_size()
    counts = torch.zeros(processes, dtype=torch.long, device="cpu")
    counts[dist.get_rank()] = len(rows)
    lengths = sum_over_processes(counts).tolist()
    missing = max(lengths) - len(rows)

    def gathered(padded: Tensor) -> Tensor:
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    all_rows = gathered(F.pad(rows, (0, missing)))
    all_values = gathered(F.pad(gradient.values(), (0, 0, 0, missing)))
    return torch.sparse_coo_tensor(
        all_rows[None], all_values / processes, gradient.shape, check_invariants=False
    )


def update_rows(group: dict[str, Any], weight: Tensor, state: dict[str, Tensor]) -> None:
    """AdamW on the rows that have a gradient. The others keep their weights and their moments."""
    assert weight.grad is not None
    if not state:
        state.update(new_adamw_state(weight))
    rows, gradient = _rows_with_gradient(weight.grad)
    wholes = (weight, state["exp_avg"], state["exp_avg_sq"])
    values, exp_avg, exp_avg_sq = (whole.index_select(0, rows) for whole in wholes)
    adamw_step(group, [values], [gradient], [state | {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}])
    for whole, updated in zip(wholes, (values, exp_avg, exp_avg_sq), strict=True):
        whole.index_copy_(0, rows, updated)


def _rows_with_gradient(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """A row that only padding has read has a gradient of zero, and must not move on its momentum."""
    values = gradient
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        values = gradient.values()
    kept = values.abs().amax(1).nonzero()[:, 0]
    rows = gradient.indices()[0].index_select(0, kept) if gradient.is_sparse else kept
    return rows, values.index_select(0, kept)
