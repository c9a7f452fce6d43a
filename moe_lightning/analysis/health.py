"""The ways in which routing goes wrong, as rules over what was measured, each with its likely cure."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_lightning.analysis.statistics import entropy
from moe_lightning.model.architecture import Architecture

COLLAPSE = 0.25  # of the way from a token's experts in use to all of them
EVEN_ENOUGH = 0.9  # of all experts: this many in use is no collapse, however many a token takes
DEAD = 0.01  # of an even share
ENOUGH_ASSIGNMENTS = 30  # for each expert, if spread evenly; with fewer an expert may be idle by chance
NO_GRADIENT = 1e-12
LARGE_LOGIT = 30.0
HEAVY_DROPPING = 0.15
ZEROED = 0.05  # of the filled slots
IDLE_LAYER = 0.05  # experts per token
SMALL_LOSS = 0.1  # on a memorised text the loss falls below any auxiliary term, and nothing is wrong
CONSTANT_WEIGHT = (
    "the router gets no gradient from the language loss: with top_k 1 a renormalised weight is always 1. "
    "To let it learn, set --model.arch.moe.router.renormalize=false"
)
UNCHECKED = "model.check_causality was off: the model may see later tokens, and then its loss is void"


class Observation(NamedTuple):
    """One training step, or one pass over validation data."""

    counts: Tensor  # [layers, experts]
    largest_logit: Tensor  # [layers]
    dropped: Tensor | None = None  # [layers], as a share of the assignments
    router_grad_norm: Tensor | None = None  # [layers]; NaN for a router with nothing to learn
    loss: float = torch.nan
    weighted_terms: Mapping[str, float] = {}  # by balancer
    experts_per_token: Tensor | None = None  # [layers]; None: top_k
    zeroed: Tensor | None = None  # [layers]: the share of filled slots whose weight is 0


# Returns a message if the fault shows in all of the observations, and otherwise None.
Rule = Callable[[Sequence[Observation], Architecture], str | None]


def _layers(affected: Tensor, layers: Sequence[int]) -> str:
    names = [str(layer) for layer, is_affected in zip(layers, affected, strict=True) if is_affected]
    more = f" and {len(names) - 6} more" if len(names) > 6 else ""
    return f"layer{'s' * (len(names) > 1)} {', '.join(names[:6])}{more}"


def _balancing_cure(arch: Architecture) -> str:
    if arch.moe and arch.moe.router.class_path == "HashRouter":
        return "A hash is only as even as the tokens are: use fewer experts, or --data.tokenizer=bpe"
    if arch.moe and arch.moe.router.class_path == "ReLURouter":  # no bias revives a score of 0
        return "With ReLURouter, lower --model.optim.router_lr"
    return (
        "Add a balancer (--model.balancers.load=SwitchLoss or --model.balancers.bias=SignBias), "
        "strengthen the one you have, or lower the learning rate"
    )


def _collapse(seen: Sequence[Observation], layers: Sequence[int], top_k: int) -> str | None:
    means = [each.experts_per_token for each in seen if each.experts_per_token is not None]
    taken, experts = torch.stack(means).mean(0) if means else top_k, seen[0].counts.shape[-1]
    counts = torch.stack([each.counts for each in seen]).sum(0)
    in_use = entropy(counts / counts.sum(-1, keepdim=True)).exp()
    affected = (in_use < taken + COLLAPSE * (experts - taken)) & (in_use < EVEN_ENOUGH * experts)
    if counts.mean() < ENOUGH_ASSIGNMENTS or not affected.any():
        return None
    return (
        f"routing has collapsed in {_layers(affected, layers)}: in effect {in_use[affected].min():.1f} "
        f"of {experts} experts do the work"
    )


def _dead_experts(seen: Sequence[Observation], layers: Sequence[int]) -> str | None:
    counts = torch.stack([each.counts for each in seen]).sum(0)
    dead = counts < DEAD * counts.mean()
    if counts.mean() < ENOUGH_ASSIGNMENTS or not dead.any():
        return None
    return (
        f"dead experts in {_layers(dead.any(-1), layers)}: {int(dead.sum())} of the model's {dead.numel()} "
        f"get under {DEAD:.0%} of an even share"
    )


def _large_logits(seen: Sequence[Observation], layers: Sequence[int]) -> str | None:
    affected = (torch.stack([each.largest_logit for each in seen]) > LARGE_LOGIT).all(0)
    if not affected.any():
        return None
    return (
        f"router logits are exploding in {_layers(affected, layers)}: a token's largest averages "
        f"{seen[-1].largest_logit[affected].max():.0f} in size"
    )


def symptoms(seen: Observation, layers: Sequence[int], top_k: int) -> dict[str, str]:
    """For a model that is not ours, where no setting of ours is a cure."""
    found = {
        "collapse": _collapse([seen], layers, top_k),
        "dead_experts": _dead_experts([seen], layers),
        "exploding_logits": _large_logits([seen], layers),
    }
    return {name: symptom for name, symptom in found.items() if symptom}


def collapse(seen: Sequence[Observation], arch: Architecture) -> str | None:
    assert arch.moe is not None
    symptom = _collapse(seen, arch.moe_layers, arch.moe.top_k)
    return symptom and f"{symptom}. {_balancing_cure(arch)}"


def dead_experts(seen: Sequence[Observation], arch: Architecture) -> str | None:
    symptom = _dead_experts(seen, arch.moe_layers)
    return symptom and f"{symptom}. {_balancing_cure(arch)}"


def idle_layer(seen: Sequence[Observation], arch: Architecture) -> str | None:
    means = [each.experts_per_token for each in seen if each.experts_per_token is not None]
    if not means or not (affected := (torch.stack(means) < IDLE_LAYER).all(0)).any():
        return None
    return (
        f"next to no token takes an expert in {_layers(affected, arch.moe_layers)}: "
        f"{means[-1].min():.3f} each. Weaken what pushes the number down, or lower --model.optim.router_lr"
    )


def zeroed_weights(seen: Sequence[Observation], arch: Architecture) -> str | None:
    shares = [each.zeroed for each in seen if each.zeroed is not None]
    if not (arch.has_own_router and shares) or not (affected := (torch.stack(shares) > ZEROED).all(0)).any():
        return None
    return (
        f"the router gives a weight of 0 to up to {shares[-1].max():.0%} of its choices in "
        f"{_layers(affected, arch.moe_layers)}. The figures leave those out, but they are computed, and "
        "balancers count them. Return -1 from `select` to leave a slot empty, and set "
        "--model.arch.moe.target_experts to the mean that you aim for"
    )


def no_router_gradient(seen: Sequence[Observation], arch: Architecture) -> str | None:
    norms = [each.router_grad_norm for each in seen if each.router_grad_norm is not None]
    if not norms or not (affected := (torch.stack(norms) < NO_GRADIENT).all(0)).any():
        return None
    cure = (
        "Set --model.arch.moe.router.renormalize=false"
        if arch.moe and arch.moe.top_k == 1 and arch.moe.renormalizes
        else "The chosen weights must depend on the logits: look for a detach, or for saturated scores"
    )
    return f"the router gets no gradient in {_layers(affected, arch.moe_layers)}, so it cannot learn. {cure}"


def exploding_logits(seen: Sequence[Observation], arch: Architecture) -> str | None:
    symptom = _large_logits(seen, arch.moe_layers)
    return symptom and (
        f"{symptom}. Add --model.balancers.z=ZLoss, lower the learning rate, or raise "
        "--model.arch.moe.router.temperature"
    )


def heavy_dropping(seen: Sequence[Observation], arch: Architecture) -> str | None:
    shares = [each.dropped for each in seen if each.dropped is not None]
    if not shares or not (affected := (torch.stack(shares) > HEAVY_DROPPING).all(0)).any():
        return None
    return (
        f"heavy dropping in {_layers(affected, arch.moe_layers)}: up to {shares[-1].max():.0%} of the "
        "assignments find their expert full. Raise --model.arch.moe.capacity_factor, or balance more strongly"
    )


def auxiliary_dominates(seen: Sequence[Observation], arch: Architecture) -> str | None:
    for name, term in seen[-1].weighted_terms.items():
        # A balancer may have no term at some steps, such as during its warm-up.
        if all(abs(each.weighted_terms.get(name, 0.0)) > max(each.loss, SMALL_LOSS) for each in seen):
            return (
                f"the auxiliary term {name!r} outweighs the language loss, {abs(term):.3g} to "
                f"{seen[-1].loss:.3g}. Bring --model.balancers.{name}.weight closer to 0"
            )
    return None


# Routing is often uneven early in training, so these rules must hold for longer before they are reported.
BALANCE_RULES: tuple[Rule, ...] = (collapse, dead_experts, idle_layer, heavy_dropping)
RULES: tuple[Rule, ...] = (
    *BALANCE_RULES,
    zeroed_weights,
    no_router_gradient,
    exploding_logits,
    auxiliary_dominates,
)
