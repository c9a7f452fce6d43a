"""Keeps the best experts of each layer, as judged on some text."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from moe_lightning.errors import UserError, require
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import VARYING_ROUTERS, Architecture
from moe_lightning.model.feedforward import feed_forward
from moe_lightning.model.moe import MoELayer
from moe_lightning.model.routing import Routing
from moe_lightning.model.transformer import CausalLM

Score = Literal["weighted_norm", "reap", "tokens", "random"]


def pruned_architecture(arch: Architecture, keep: int) -> Architecture:
    """Refuses what cannot be pruned."""
    moe = arch.moe
    if moe is None:
        raise UserError("this is a dense model, so it has no experts to prune")
    require(
        moe.router.class_path != "HashRouter",
        "a HashRouter cannot be pruned: with fewer experts it would send every token to others",
    )
    require(
        not arch.has_own_router,
        f"{moe.router.class_path} cannot be pruned: we do not know which of its weights are an expert's",
    )
    require(0 < keep < moe.num_experts, f"--keep must be from 1 to {moe.num_experts - 1}, not {keep}")
    top_k, target = moe.top_k, moe.target_experts
    if moe.zero_experts or moe.router.class_path in VARYING_ROUTERS:
        target = moe.expected_experts  # by default it would follow the number of experts, or top_k
    if moe.router.class_path in VARYING_ROUTERS:  # there top_k is only a cap
        top_k = min(top_k, max(keep, math.ceil(moe.expected_experts)))
    require(keep >= top_k, f"--keep must be at least {top_k}, since a token chooses that many (top_k)")
    require(
        keep % moe.router.groups == 0,
        f"--keep must be a multiple of {moe.router.groups}, or the router's groups would be uneven",
    )
    moe = replace(moe, num_experts=keep, d_expert=arch.d_expert, top_k=top_k, target_experts=target)
    return replace(arch, moe=moe)


@torch.no_grad()
def score_experts(model: CausalLM, batches: Iterable[Tensor], seed: int = 0) -> dict[Score, Tensor]:
    """Each score as [layers, experts], on these batches of token ids. Higher is better.

    `weighted_norm` sums, over an expert's tokens, its weight times the length of its output. `reap` is the
    mean of that (Lasby et al. 2025), and `tokens` their number.
    """
    assert model.arch.moe is not None
    layers, device = model.moe_layers(), model.head_weight.device
    sums = torch.zeros(2, len(layers), model.arch.moe.num_experts, dtype=torch.float64)

    def observe(layer: nn.Module, inputs: tuple[Tensor, ...], output: tuple[Tensor, Routing]) -> None:
        assert isinstance(layer, MoELayer)
        x, routing, networks = inputs[0].flatten(0, -2), output[1], layer.experts.weights()
        for expert in range(sums.shape[-1]):
            token, slot = torch.where((routing.experts == expert) & (routing.weights != 0))
            lengths = feed_forward(x[token], networks.expert(expert)).norm(dim=-1)
            weighted = float((routing.weights[token, slot].abs() * lengths).sum())
            sums[:, layers.index(layer), expert] += torch.tensor([weighted, len(token)])

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(observe))
        for ids in batches:
            model(ids.to(device), logits=False)
    weighted, tokens = sums
    random = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(seed))
    return {
        "weighted_norm": weighted,
        "reap": weighted / tokens.clamp(min=1),
        "tokens": tokens,
        "random": random,
    }


def best_experts(scores: Tensor, keep: int, groups: int) -> Tensor:
    """[layers, experts] -> [layers, keep], in their old order, and as many from each group."""
    grouped = scores.unflatten(1, (groups, -1))
    best = grouped.argsort(descending=True, stable=True)[..., : keep // groups].sort().values
    return (best + grouped.shape[-1] * torch.arange(groups)[:, None]).flatten(1)


def prune(model: CausalLM, kept: Tensor) -> CausalLM:
    """The model with the experts `kept`, [layers, keep], alone. It shares its other weights with `model`."""
    assert model.arch.moe is not None
    pruned = skeleton(pruned_architecture(model.arch, kept.shape[1]), model.backend)
    state, shapes, experts = model.state_dict(), pruned.state_dict(), model.arch.moe.num_experts
    for layer, indices in zip(model.arch.moe_layers, kept, strict=True):
        for name, tensor in state.items():
            if name.startswith(f"blocks.{layer}.ffn.") and tensor.shape != shapes[name].shape:
                # A router's rows past the experts are those of zero-computation experts, which all stay.
                state[name] = torch.cat([tensor[indices.to(tensor.device)], tensor[experts:]])
    pruned.load_state_dict(state, assign=True)
    return pruned.eval()
