"""Chooses the path on which experts run."""

import importlib.util
import os

import torch
from torch import Tensor

from moe_lightning.devices.cards import is_before_ampere
from moe_lightning.errors import UserError, warn
from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.kernels.grouped import grouped_mm_experts, sorted_experts, supports_grouped_mm
from moe_lightning.kernels.native import experts as native
from moe_lightning.kernels.precision import product_dtype


def triton_experts(
    x: Tensor, experts: Tensor, weights: Tensor, networks: FeedForwardWeights, empty: Tensor | None = None
) -> Tensor:
    from moe_lightning.kernels.fused import fused_experts  # triton is an extra

    return fused_experts(x, experts, weights, networks, empty)


KERNELS = {
    "sorted": sorted_experts,
    "grouped_mm": grouped_mm_experts,
    "triton": triton_experts,
}
BACKENDS = ("reference", *KERNELS)  # the reference is the model's own code
HAS_TRITON = importlib.util.find_spec("triton") is not None
GROUPED_MM_MAJORS = (9, 10)  # Hopper and data-centre Blackwell. On other cards torch loops over experts
GROUPED_MM_MAX_EXPERTS = 1023


def check_backend(name: str) -> None:
    if name != "auto" and name not in BACKENDS:
        raise UserError(f"model.backend must be auto or one of {', '.join(BACKENDS)}, not {name!r}")


def unsupported_reason(
    name: str, device: torch.device, dtype: torch.dtype, networks: FeedForwardWeights
) -> str | None:
    """Why the path cannot run these experts, if it cannot."""
    if name in ("reference", "sorted"):
        return None
    if dtype == torch.float64:
        return "has no float64"
    if name == "triton":
        if not HAS_TRITON:
            return "needs the extra moe-lightning[triton]"
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            return "needs a GPU"
        return None
    if device.type not in ("cpu", "cuda"):
        return f"does not run on {device.type}"
    if not supports_grouped_mm(networks.w_out, dtype):
        return f"needs d_model and d_expert to be multiples of {16 // dtype.itemsize}"
    if device.type == "cuda" and len(networks.w_in) > GROUPED_MM_MAX_EXPERTS:
        return f"takes at most {GROUPED_MM_MAX_EXPERTS} experts"
    return None


def grouped_mm_drawback(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why grouped_mm would be slow on this GPU, if it would."""
    if torch.cuda.get_device_capability(device)[0] not in GROUPED_MM_MAJORS:
        return "is fast only on Hopper and Blackwell data-centre cards"
    if dtype != torch.bfloat16:
        return "is fast only in bfloat16 (trainer.precision=bf16-mixed)"
    return None


def grouped_mm_obstacle(device: torch.device, dtype: torch.dtype, networks: FeedForwardWeights) -> str | None:
    """Why `auto` does not choose grouped_mm on this GPU, if it does not."""
    return grouped_mm_drawback(device, dtype) or unsupported_reason("grouped_mm", device, dtype, networks)


def decide(
    requested: str, device: torch.device, dtype: torch.dtype, networks: FeedForwardWeights
) -> tuple[str, str | None]:
    """The path that will run, and a sentence that says why if it is not the one asked for."""
    if requested == "auto":
        if device.type == "cuda" and grouped_mm_obstacle(device, dtype, networks) is None:
            return "grouped_mm", None
        return "sorted", None
    check_backend(requested)
    reason = unsupported_reason(requested, device, dtype, networks)
    if reason is not None:
        name, _ = decide("auto", device, dtype, networks)
        return name, f"the {requested} back end {reason}, so the experts run on {name}"
    return requested, None


def advice(
    requested: str, device: torch.device, dtype: torch.dtype, networks: FeedForwardWeights
) -> str | None:
    """What would train faster on this card, if anything would."""
    if device.type == "mps":  # pytorch issue 181213
        return (
            "Apple's GPU keeps a graph for each size of an expert's batch, so memory grows as the run goes. "
            "trainer.accelerator=cpu does not"
        )
    if device.type != "cuda":
        return None
    if requested == "triton" and is_before_ampere(device):
        return "the triton back end uses no tensor cores on this card, and model.backend=auto does"
    if requested == "grouped_mm":
        drawback = grouped_mm_drawback(device, dtype)
        return None if drawback is None else f"the grouped_mm back end {drawback}"
    obstacle = grouped_mm_obstacle(device, dtype, networks)
    if requested != "auto" or obstacle is None or is_before_ampere(device):
        return None
    slow = f"the grouped_mm back end {obstacle}, so the experts run on sorted, which waits for the GPU"
    if unsupported_reason("triton", device, dtype, networks):
        return slow
    return f"{slow}. model.backend=triton does not, but is experimental"


def choose_backend(
    requested: str, device: torch.device, dtype: torch.dtype, networks: FeedForwardWeights
) -> str:
    """The path that will run these experts, with products in `dtype` on `device`.

    Call it at the start of training. It warns if that path is not the one asked for, or is slow.
    """
    name, complaint = decide(requested, device, dtype, networks)
    if complaint is None:
        complaint = advice(requested, device, dtype, networks)
    if complaint is not None:
        warn(complaint)
    return name


def run_experts(
    requested: str,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    networks: FeedForwardWeights,
    empty: Tensor | None = None,
) -> Tensor:
    """`Experts.forward` on any back end but the reference."""
    if x.ndim != 2 or experts.ndim != 2 or experts.shape != weights.shape or x.shape[0] != experts.shape[0]:
        raise IndexError(
            f"inputs of {list(x.shape)} need experts and weights of [tokens, top_k], "
            f"not {list(experts.shape)} and {list(weights.shape)}"
        )
    dtype = product_dtype(x)
    name, complaint = decide(requested, x.device, dtype, networks)
    if complaint and not torch.compiler.is_compiling():
        warn(complaint)
    if name == "sorted" and native.supports(x, networks):  # it needs no cast under autocast
        return native.native_experts(x, experts, weights, networks, empty)
    if x.dtype == dtype:
        return KERNELS[name](x, experts, weights, networks.to(dtype), empty)
    return KERNELS[name](x.to(dtype), experts, weights, networks.to(dtype), empty).to(x.dtype)


@torch.compiler.disable  # the number of rows changes with every batch
def run_filled_slots(
    requested: str, x: Tensor, experts: Tensor, weights: Tensor, networks: FeedForwardWeights, empty: Tensor
) -> Tensor:
    """`run_experts` where slots may be empty. On a GPU sorting them out waits for the device, once."""
    if not empty.numel() or (empty.is_cpu and not empty.any()):
        return run_experts(requested, x, experts, weights, networks)
    weights = weights.masked_fill(empty, 0.0)  # this discards the kernels' gradient for an empty slot
    # If all slots are empty, one is computed: the kernels need a row, and the experts a gradient of zero.
    empty = empty.clone()
    empty[0, 0].logical_xor_(empty.all())
    if len(x) == 1:  # the kernels for one token do not sort, so they cannot skip empty slots
        return run_experts(requested, x, experts[~empty][None], weights[~empty][None], networks)
    return run_experts(requested, x, experts, weights, networks, empty)
