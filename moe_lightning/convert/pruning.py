"""Keeps the best experts of each layer, as judged on some text."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from moe_lightning.convert.assembling import assemble
from moe_lightning.errors import UserError, require
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import VARYING_ROUTERS, Architecture
from moe_lightning.model.feedforward import feed_forward
from moe_lightning.model.moe import MoELayer
from moe_lightning.model.routing import Routing
from moe_lightning.model.transformer import CausalLM

Score = Literal["weighted_norm", "reap", "tokens", "random"]


def pruned_architecture(arch: Architecture, keep: int) -> Architecture:
    """The architecture with `keep` experts in each layer. What cannot be pruned is refused."""
    moe = arch.moe
    if moe is None:
        raise UserError("this is a dense model, so it has no experts to prune")
    require(
        not moe.by_layer,
        "prune treats all layers alike, so it cannot take a model with model.arch.moe.by_layer",
    )
    for part in (arch.parts.block, arch.parts.moe, arch.parts.experts):
        if part is not None:
            raise UserError(f"{part.class_path} cannot be pruned: we do not know how it uses the experts")
    require(
        moe.router.class_path != "HashRouter",
        "a HashRouter cannot be pruned: with fewer experts it would send every token to others",
    )
    require(
        not arch.has_own_router,
        f"{moe.router.class_path} cannot be pruned: we do not know which of its weights are an expert's",
    )
    require(0 < keep < moe.num_experts, f"--keep must be from 1 to {moe.num_experts - 1}, not {keep}")
    top_k = moe.top_k
    target = moe.target_experts
    varies = moe.router.class_path in VARYING_ROUTERS
    if moe.zero_experts or varies:
        target = moe.expected_experts  # by default it would follow the number of experts, or top_k
    if varies:  # there top_k is only a cap
        top_k = min(top_k, max(keep, math.ceil(moe.expected_experts)))
    require(keep >= top_k, f"--keep must be at least {top_k}, since a token chooses that many (top_k)")
    require(
        keep % moe.router.groups == 0,
        f"--keep must be a multiple of {moe.router.groups}, or the router's groups would be uneven",
    )
    moe = replace(moe, num_experts=keep, d_expert=arch.d_expert, top_k=top_k, target_experts=target)
    return replace(arch, moe=moe)


@torch.no_grad()
def score_experts(
    model: CausalLM, batches: Iterable[Mapping[str, Tensor]], seed: int = 0
) -> dict[Score, Tensor]:
    """Each score as [layers, experts], on batches of `input_ids` and their masks. Higher is better.

    `weighted_norm` sums, over an expert's tokens, its weight times the norm of its output. `reap` is the
    mean of that (Lasby et al. 2025), and `tokens` their number.
    """
    assert model.arch.moe is not None
    num_experts = model.arch.moe.num_experts
    layers = model.moe_layers()
    device = model.head_weight.device
    weighted = torch.zeros(len(layers), num_experts, dtype=torch.float64)
    tokens = torch.zeros_like(weighted)

    def observe(layer: nn.Module, inputs: tuple[Tensor, ...], output: tuple[Tensor, Routing]) -> None:
        assert isinstance(layer, MoELayer)
        index = layers.index(layer)
        x = inputs[0].flatten(0, -2)  # [tokens, d_model]
        _, routing = output
        networks = layer.experts.weights()
        for expert in range(num_experts):
            is_used = (routing.weights != 0) & routing.mask[:, None]
            rows, slots = torch.where((routing.experts == expert) & is_used)
            norms = feed_forward(x[rows], networks.expert(expert)).norm(dim=-1)
            weighted[index, expert] += float((routing.weights[rows, slots].abs() * norms).sum())
            tokens[index, expert] += len(rows)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(observe))
        for batch in batches:
            model(**{name: value.to(device) for name, value in batch.items()}, logits=False)
    random = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(seed))
    return {
        "weighted_norm": weighted,
        "reap": weighted / tokens.clamp(min=1),
        "tokens": tokens,
        "random": random,
    }


def best_experts(scores: Tensor, keep: int, groups: int) -> Tensor:
    """[layers, experts] -> [layers, keep], in their old order, and as many from each group."""
    grouped = scores.unflatten(1, (groups, -1))  # [layers, groups, experts of a group]
    ranked = grouped.argsort(descending=True, stable=True)
    best = ranked[..., : keep // groups].sort().values
    group_starts = grouped.shape[-1] * torch.arange(groups)[:, None]
    return (group_starts + best).flatten(1)


def prune(model: CausalLM, kept: Tensor) -> CausalLM:
    """The model with only the experts `kept`, [layers, keep]. It shares its other weights with `model`."""
    assert model.arch.moe is not None
    arch = pruned_architecture(model.arch, kept.shape[1])
    num_experts = model.arch.moe.num_experts
    state = model.state_dict()
    shapes = {name: tensor.shape for name, tensor in skeleton(arch).state_dict().items()}
    for layer, indices in zip(model.arch.moe_layers, kept, strict=True):
        for name, tensor in state.items():
            if name.startswith(f"blocks.{layer}.ffn.") and tensor.shape != shapes[name]:
                # A router's rows past the experts are those of zero-computation experts, which all stay.
                state[name] = torch.cat([tensor[indices.to(tensor.device)], tensor[num_experts:]])
    return assemble(arch, state, model.backend)
