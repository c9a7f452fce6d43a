"""The work that a model does for one token: by formula for the built-in parts, and traced for any others."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.model.attention import Attention
from moe_lightning.model.feedforward import Experts, FeedForward
from moe_lightning.model.routers import Router
from moe_lightning.model.transformer import CausalLM

# These read some rows of their first argument.
GATHERS = ("aten.embedding", "aten.index", "aten.index_select", "aten.gather")
# These multiply, and torch has no formula for them. Neither has it for any operator outside aten.
UNCOUNTED_OPERATORS = ("_grouped_mm", "_embedding_bag", "_trilinear", "_cdist", "_fft", "aten.linalg_")
VECTOR_PRODUCTS = ("aten.mv", "aten.dot")


class Work(NamedTuple):
    """For one token, in the forward pass."""

    multiplications: float  # in matrix products
    partly_used: dict[Tensor, float]  # stacks of experts and tables, each with the values that it uses
    uncounted: tuple[str, ...] = ()

    def without_own_modules(self, reason: str) -> "Work":
        sentence = (
            f"the model cannot be traced ({reason}), so its FLOPs are those of the built-in parts alone, "
            "and all other weights count as active"
        )
        return self._replace(uncounted=(sentence,))


def built_in_work(model: CausalLM, visited: Sequence[float]) -> Work:
    """`visited` has the experts per token of each MoE layer."""
    arch = model.arch
    multiplications: float = model.head_weight.numel()
    used: dict[Tensor, float] = defaultdict(float)
    for _, module in model.blocks.named_modules(remove_duplicate=False):
        multiplications += sum(matrix.numel() for matrix in _plain_matrices(module))
        if isinstance(module, Attention):  # queries by keys, and probabilities by values
            multiplications += 2 * module.heads[0] * module.d_head * arch.context_length
            if module.value_embedding is not None:
                used[module.value_embedding.weight] = module.value_embedding.embedding_dim
    for layer, experts in zip(model.moe_layers(), visited, strict=False):
        multiplications += _visit(layer.experts.weights(), experts, used)
    if arch.lookup is not None:
        used[model.lookup.weight] = arch.d_model
    return Work(multiplications, used)


def _plain_matrices(module: nn.Module) -> list[Tensor]:
    """The matrices that a built-in module multiplies every token by."""
    if isinstance(module, Attention):
        layers = [getattr(module, name, None) for name in ("qkv", "output")]
        return [layer.weight for layer in layers if isinstance(layer, nn.Linear)]
    if isinstance(module, FeedForward) and not isinstance(module, Experts):
        return [module.w_in, module.w_out]
    if isinstance(module, Router) and type(module).logits is Router.logits and hasattr(module, "weight"):
        return [module.weight]
    return []


def _visit(networks: FeedForwardWeights, experts: float, used: dict[Tensor, float]) -> float:
    """Add so many experts of these stacks to `used`, and return their multiplications."""
    share = experts / len(networks.w_in)
    for stack in (networks.w_in, networks.w_out, networks.b_in, networks.b_out):
        if stack is not None:
            used[stack] += share * stack.numel()
    return share * (networks.w_in.numel() + networks.w_out.numel())


class _Trace(TorchDispatchMode):
    """Adds up the matrix products of a forward pass, and notes how each weight is read."""

    def __init__(self) -> None:
        super().__init__()
        self.multiplications = 0.0
        self.gathered: dict[Tensor, float] = defaultdict(float)  # the values read by index
        self.visited: dict[Tensor, float] = defaultdict(float)  # the values of the experts that were visited
        self.read_whole: set[Tensor] = set()
        self.unknown_operators: set[str] = set()
        self.filled_slots = 1.0  # the share of slots that hold an expert, in the MoE layer that is running

    def enter_layer(self, filled_slots: float, *_: object) -> None:
        self.filled_slots = filled_slots

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = str(func.overloadpacket)
        if func.overloadpacket in flop_registry:
            self.multiplications += flop_registry[func.overloadpacket](*args, **kwargs, out_val=result) / 2
        elif name in VECTOR_PRODUCTS:
            self.multiplications += args[0].numel()
        elif func.namespace not in ("aten", "prim") or any(part in name for part in UNCOUNTED_OPERATORS):
            self.unknown_operators.add(name)
        weights = [each for each in tree_leaves((args, kwargs)) if isinstance(each, nn.Parameter)]
        if name in GATHERS and isinstance(args[0], nn.Parameter):
            self.gathered[weights.pop(0)] += result.numel()
        self.read_whole.update(weights)
        return result


class _CountedExperts(Experts):
    """Counts in place of `Experts.forward`, which without values would run every expert on every token."""

    trace: _Trace

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        networks: FeedForwardWeights,
        empty: Tensor | None = None,
    ) -> Tensor:
        visits = experts.numel() * self.trace.filled_slots
        _visit(self.weights(), visits, self.trace.visited)
        self.trace.multiplications += _visit(networks, visits, defaultdict(float))
        return x.new_empty(len(x), networks.w_out.shape[1])


def traced_work(model: CausalLM, visited: Sequence[float]) -> Work:
    """Run one full context through `model`, which is on the meta device and is of no use afterwards."""
    fallback = built_in_work(model, visited)
    tokens = model.arch.context_length
    trace = _Trace()
    model.eval().backend = "reference"
    for layer, experts in zip(model.moe_layers(), visited, strict=False):
        layer.register_forward_pre_hook(partial(trace.enter_layer, experts / layer.router.moe.top_k))
    for module in model.modules():
        if isinstance(module, Experts):  # a subclass's forward still runs, and its `super()` is then ours
            bases = (_CountedExperts,) if type(module) is Experts else (type(module), _CountedExperts)
            module.__class__ = type(type(module).__name__, bases, {"trace": trace})
    try:
        with torch.device("meta"), torch.inference_mode(False), torch.no_grad(), trace:
            model(torch.zeros(1, tokens, dtype=torch.long))
    except Exception as error:  # the user's code may need values, and fail in any way without them
        return fallback.without_own_modules(_first_sentence(error))

    # The token and position embeddings count whole, as they do in a model without parts of the user's.
    inputs = [model.token_embedding, getattr(model, "position_embedding", model.token_embedding)]
    whole = trace.read_whole | {module.weight for module in inputs}
    used = {weight: values for weight, values in trace.gathered.items() if weight not in whole}
    used |= trace.visited
    weights = set(model.parameters())
    per_token = {weight: values / tokens for weight, values in used.items() if weight in weights}
    return Work(trace.multiplications / tokens, per_token, _uncounted(model, trace, used))


def _uncounted(model: CausalLM, trace: _Trace, used: dict[Tensor, float]) -> tuple[str, ...]:
    stacked = set()
    for module in model.modules():
        if isinstance(module, Experts):
            stacked |= {weight for weight in module.parameters() if weight.shape[:1] == module.w_in.shape[:1]}
    unclear = []
    for name, weight in model.named_parameters():
        is_unseen = weight not in trace.read_whole and weight not in trace.gathered
        if weight not in used and (is_unseen or weight in stacked):
            unclear.append(name)

    sentences = []
    if unclear:
        others = f" and {len(unclear) - 1} more weight(s)" if len(unclear) > 1 else ""
        sentences.append(
            f"nothing shows how much of {unclear[0]}{others} a token uses, so all of it counts as active"
        )
    if trace.unknown_operators:
        sentences.append(f"the FLOPs leave out {', '.join(sorted(trace.unknown_operators))}")
    return tuple(sentences)


def _first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
