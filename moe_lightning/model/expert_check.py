"""Tries the experts' path on a device before a run trusts it. A driver's bug may raise no error."""

import torch
from torch import Tensor

from moe_lightning.devices.out_of_memory import is_out_of_memory
from moe_lightning.errors import UserError, warn
from moe_lightning.kernels.backends import decide
from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.feedforward import Experts
from moe_lightning.model.transformer import CausalLM

ROUTES = [[0, 3], [3, 2], [0, 2], [3, 0], [2, 3]] * 7  # uneven groups of odd sizes, and expert 1 is idle
EXPERTS = 4
# The error allowed, as a share of each result's norm. One wrong expert gives about a half. Rounding, which
# can flip a ReLU, gives a few percent.
TOLERANCE = 0.1


def small_width(width: int) -> int:
    """A width below 128 with the same alignment, so that the same kernel is chosen for it."""
    return min(width, 64 + width % 64)


def small_results(arch: Architecture, backend: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The output, every gradient and one decoded token, for seeded inputs to small experts of this kind."""
    width = small_width(arch.d_model)
    hidden = small_width(arch.d_expert)
    rows = 2 * hidden if arch.activation == "swiglu" else hidden
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        if len(shape) == 3:  # a stack of matrices
            values = values / shape[-1] ** 0.5
        # Rounded to bfloat16, the values are the same in every dtype.
        return values.bfloat16().to(device, dtype).requires_grad_()

    x = draw(len(ROUTES), width)
    weights = draw(len(ROUTES), 2)
    grad = draw(len(ROUTES), width)
    w_in = draw(EXPERTS, rows, width)
    w_out = draw(EXPERTS, width, hidden)
    b_in = draw(EXPERTS, rows) if arch.ffn_bias else None
    b_out = draw(EXPERTS, width) if arch.ffn_bias else None
    networks = FeedForwardWeights(w_in, w_out, b_in, b_out, arch.activation)
    with torch.device("meta"):  # it computes with `networks`, and needs no weights of its own
        experts = Experts(arch, hidden, EXPERTS)
    experts.backend = backend
    routes = torch.tensor(ROUTES, device=device)
    empty = torch.arange(routes.numel(), device=device).view_as(routes) % 3 == 0
    y = experts.forward(x, routes, weights, networks)
    y = y + experts.forward(x, routes, weights * ~empty, networks, empty)
    leaves = [leaf for leaf in (x, weights, w_in, w_out, b_in, b_out) if leaf is not None]
    results = [y, *torch.autograd.grad(y, leaves, grad.detach())]
    with torch.no_grad():
        results.append(experts.forward(x[:1], routes[:1], weights[:1], networks))
    return [result.detach().cpu().float() for result in results]


@torch.inference_mode(False)
@torch.enable_grad()
def path_fault(arch: Architecture, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with this path, if anything. The reference runs on the CPU, which can be trusted."""
    expected = small_results(arch, "reference", torch.device("cpu"), torch.float32)
    try:
        found = small_results(arch, backend, device, dtype)
    except Exception as error:  # Triton's compiler has classes of its own
        if is_out_of_memory(error):
            raise
        message = str(error).strip() or repr(error)
        return f"fails ({message.splitlines()[0]})"
    for result, reference in zip(found, expected, strict=True):
        is_close = (result - reference).norm() <= TOLERANCE * reference.norm()  # false for NaN too
        if not is_close:
            return "gives wrong results"
    return None


def check_expert_path(model: CausalLM, device: torch.device, dtype: torch.dtype) -> str | None:
    """If the experts' path is wrong with products in `dtype`, switch to a right one and return its name."""
    stacks = [layer.experts for layer in model.moe_layers()]
    if device.type in ("cpu", "meta") or not stacks:
        return None
    arch = model.arch.at_layer(model.arch.moe_layers[0])
    chosen, _ = decide(stacks[0].backend, device, dtype, stacks[0].weights())
    fault = path_fault(arch, chosen, device, dtype)
    if fault is None:
        return None
    problem = f"the {chosen} back end {fault} on this {device.type} device"
    for name in ("sorted", "reference"):
        is_other_path = chosen not in (name, "reference")
        if is_other_path and path_fault(arch, name, device, dtype) is None:
            warn(f"{problem}, so the experts run on {name}, which is slower")
            for stack in stacks:
                stack.backend = name
            return name
    raise UserError(f"{problem}, and no other is right there. Use the CPU, or update torch and the driver")
