"""Chooses the path on which experts run."""

import torch
from torch import Tensor

from moe_lightning.errors import UserError
from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.kernels.precision import product_dtype
from moe_lightning.kernels.reference import reference_experts
from moe_lightning.kernels.sorted import sorted_experts

BACKENDS = {"reference": reference_experts, "sorted": sorted_experts}


def choose_backend(
    requested: str, device: torch.device, dtype: torch.dtype, networks: FeedForwardWeights
) -> str:
    """The path that `requested` comes to for these experts, with products in `dtype` on `device`."""
    if requested != "auto" and requested not in BACKENDS:
        raise UserError(f"model.backend must be auto or one of {', '.join(BACKENDS)}, not {requested!r}")
    return "sorted" if requested == "auto" else requested


def run_experts(
    requested: str, x: Tensor, experts: Tensor, weights: Tensor, networks: FeedForwardWeights
) -> Tensor:
    """y[t] = sum over k of weights[t, k] * networks[experts[t, k]](x[t]), in the dtype of `x`."""
    dtype = product_dtype(x)
    name = choose_backend(requested, x.device, dtype, networks)
    if name == "reference":
        return reference_experts(x, experts, weights, networks)
    return BACKENDS[name](x.to(dtype), experts, weights, networks.to(dtype)).to(x.dtype)
