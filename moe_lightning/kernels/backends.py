"""Chooses the path on which experts run."""

import torch
from torch import Tensor

from moe_lightning.errors import UserError
from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.kernels.reference import reference_experts

BACKENDS = {"reference": reference_experts}


def choose_backend(
    requested: str, device: torch.device, dtype: torch.dtype, networks: FeedForwardWeights
) -> str:
    """The path that `requested` comes to for these experts, with products in `dtype` on `device`."""
    if requested != "auto" and requested not in BACKENDS:
        raise UserError(f"model.backend must be auto or one of {', '.join(BACKENDS)}, not {requested!r}")
    return "reference"


def run_experts(
    requested: str, x: Tensor, experts: Tensor, weights: Tensor, networks: FeedForwardWeights
) -> Tensor:
    return BACKENDS[choose_backend(requested, x.device, x.dtype, networks)](x, experts, weights, networks)
