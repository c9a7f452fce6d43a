"""The ways in which routing goes wrong, as rules over what was measured, each with its likely cure."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_lightning.analysis.statistics import entropy
from moe_lightning.model.architecture import Architecture

# Routing has collapsed if the effective number of experts is less than this share of the way from the number
# that one token takes to the number of all experts.
COLLAPSE = 0.25
EVEN_ENOUGH = 0.9  # with this share of all experts in use there is no collapse, however many a token takes
DEAD = 0.01  # an expert with less than this part of an even share is dead
ENOUGH_ASSIGNMENTS = 30  # for each expert, if spread evenly; with fewer an expert may be idle by chance
NO_GRADIENT = 1e-12
LARGE_LOGIT = 30.0
HEAVY_DROPPING = 0.15  # of the assignments
ZEROED = 0.05  # of the filled slots
IDLE_LAYER = 0.05  # experts per token
SMALL_LOSS = 0.1  # on a memorised text the loss falls below any auxiliary term, and nothing is wrong
NAMED_LAYERS = 6  # a message names this many layers, and counts the others
CONSTANT_WEIGHT = (
    "the router gets no gradient from the language loss: with top_k 1 a renormalised weight is always 1. "
    "To let it learn, set --model.arch.moe.router.renormalize=false"
)
UNCHECKED = "model.check_causality was off: the model may see later tokens, and then its loss is void"


class Observation(NamedTuple):
    """One training step, or one pass over validation data."""

    counts: Sequence[Tensor]  # an [experts] for each layer
    largest_logit: Tensor  # [layers]
    dropped: Tensor | None = None  # [layers], as a share of the assignments
    router_grad_norm: Tensor | None = None  # [layers]; NaN for a router with nothing to learn
    loss: float = torch.nan
    weighted_terms: Mapping[str, float] = {}  # by balancer
    experts_per_token: Tensor | None = None  # [layers]; None: top_k
    zeroed: Tensor | None = None  # [layers]: the share of filled slots whose weight is 0


# A rule returns a message if the fault shows in all of the observations, and otherwise None.
Rule = Callable[[Sequence[Observation], Architecture], str | None]


def _name_layers(affected: Tensor, layers: Sequence[int]) -> str:
    names = [str(layer) for layer, is_affected in zip(layers, affected, strict=True) if is_affected]
    if len(names) == 1:
        return f"layer {names[0]}"
    text = f"layers {', '.join(names[:NAMED_LAYERS])}"
    if len(names) > NAMED_LAYERS:
        text += f" and {len(names) - NAMED_LAYERS} more"
    return text


def _stack_measured(values: Iterable[Tensor | None]) -> Tensor | None:
    """[observations, layers] of those that were measured, or None if none was."""
    measured = [value for value in values if value is not None]
    return torch.stack(measured) if measured else None


def _balancing_cure(arch: Architecture) -> str:
    routers = {moe.router.class_path for moe in arch.moe_settings}
    if routers == {"HashRouter"}:
        return "A hash is only as even as the tokens are: use fewer experts, or --data.tokenizer=bpe"
    if routers == {"ReLURouter"}:  # no bias revives a score of 0
        return "With ReLURouter, lower --model.optim.router_lr"
    cure = (
        "Add a balancer (--model.balancers.load=SwitchLoss or --model.balancers.bias=SignBias), "
        "strengthen the one you have, or lower the learning rate"
    )
    return f"{cure}. No balancer moves a layer with a hash" if "HashRouter" in routers else cure


def _summed_counts(seen: Sequence[Observation]) -> list[Tensor]:
    """Each layer's counts over all the observations."""
    return [torch.stack(layer).sum(0) for layer in zip(*(each.counts for each in seen), strict=True)]


def _collapse(seen: Sequence[Observation], layers: Sequence[int], top_k: int) -> str | None:
    means = _stack_measured(each.experts_per_token for each in seen)
    per_token = top_k if means is None else means.mean(0)
    counts = _summed_counts(seen)
    num_experts = torch.tensor([len(layer) for layer in counts])
    in_use = torch.stack([entropy(layer / layer.sum()).exp() for layer in counts])  # the effective number
    is_few = in_use < per_token + COLLAPSE * (num_experts - per_token)
    affected = is_few & (in_use < EVEN_ENOUGH * num_experts)
    if torch.cat(counts).mean() < ENOUGH_ASSIGNMENTS or not affected.any():
        return None
    worst = in_use.where(affected, torch.inf).argmin()
    return (
        f"routing has collapsed in {_name_layers(affected, layers)}: in effect {in_use[worst]:.1f} "
        f"of {num_experts[worst]} experts do the work"
    )


def _dead_experts(seen: Sequence[Observation], layers: Sequence[int]) -> str | None:
    counts = _summed_counts(seen)
    assignments = torch.stack([layer.sum() for layer in counts]).mean()
    dead = torch.stack([(layer < DEAD * assignments / len(layer)).sum() for layer in counts])
    all_counts = torch.cat(counts)
    if all_counts.mean() < ENOUGH_ASSIGNMENTS or not dead.any():
        return None
    return (
        f"dead experts in {_name_layers(dead > 0, layers)}: {int(dead.sum())} of the model's "
        f"{len(all_counts)} get under {DEAD:.0%} of an even share"
    )


def _exploding_logits(seen: Sequence[Observation], layers: Sequence[int]) -> str | None:
    largest = torch.stack([each.largest_logit for each in seen])
    affected = (largest > LARGE_LOGIT).all(0)
    if not affected.any():
        return None
    return (
        f"router logits are exploding in {_name_layers(affected, layers)}: a token's largest averages "
        f"{largest[-1][affected].max():.0f} in size"
    )


def symptoms(observation: Observation, layers: Sequence[int], top_k: int) -> dict[str, str]:
    """The faults by name, without cures. A model of transformers has none of our settings."""
    found = {
        "collapse": _collapse([observation], layers, top_k),
        "dead_experts": _dead_experts([observation], layers),
        "exploding_logits": _exploding_logits([observation], layers),
    }
    return {name: symptom for name, symptom in found.items() if symptom}


def collapse(seen: Sequence[Observation], arch: Architecture) -> str | None:
    assert arch.moe is not None
    symptom = _collapse(seen, arch.moe_layers, arch.moe.top_k)
    if symptom is None:
        return None
    return f"{symptom}. {_balancing_cure(arch)}"


def dead_experts(seen: Sequence[Observation], arch: Architecture) -> str | None:
    symptom = _dead_experts(seen, arch.moe_layers)
    if symptom is None:
        return None
    return f"{symptom}. {_balancing_cure(arch)}"


def idle_layer(seen: Sequence[Observation], arch: Architecture) -> str | None:
    means = _stack_measured(each.experts_per_token for each in seen)
    if means is None:
        return None
    affected = (means < IDLE_LAYER).all(0)
    if not affected.any():
        return None
    return (
        f"next to no token takes an expert in {_name_layers(affected, arch.moe_layers)}: "
        f"{means[-1].min():.3f} each. Weaken what pushes the number down, or lower --model.optim.router_lr"
    )


def zeroed_weights(seen: Sequence[Observation], arch: Architecture) -> str | None:
    shares = _stack_measured(each.zeroed for each in seen)
    if shares is None or not arch.has_own_router:
        return None
    affected = (shares > ZEROED).all(0)
    if not affected.any():
        return None
    return (
        f"the router gives a weight of 0 to up to {shares[-1].max():.0%} of its choices in "
        f"{_name_layers(affected, arch.moe_layers)}. The figures leave those out, but they are computed, and "
        "balancers count them. Return -1 from `select` to leave a slot empty, and set "
        "--model.arch.moe.target_experts to the mean that you aim for"
    )


def no_router_gradient(seen: Sequence[Observation], arch: Architecture) -> str | None:
    norms = _stack_measured(each.router_grad_norm for each in seen)
    if norms is None:
        return None
    affected = (norms < NO_GRADIENT).all(0)
    if not affected.any():
        return None
    if any(moe.top_k == 1 and moe.renormalizes for moe in arch.moe_settings):
        cure = "Set --model.arch.moe.router.renormalize=false"
    else:
        cure = "The chosen weights must depend on the logits: look for a detach, or for saturated scores"
    layers = _name_layers(affected, arch.moe_layers)
    return f"the router gets no gradient in {layers}, so it cannot learn. {cure}"


def exploding_logits(seen: Sequence[Observation], arch: Architecture) -> str | None:
    symptom = _exploding_logits(seen, arch.moe_layers)
    if symptom is None:
        return None
    return (
        f"{symptom}. Add --model.balancers.z=ZLoss, lower the learning rate, or raise "
        "--model.arch.moe.router.temperature"
    )


def heavy_dropping(seen: Sequence[Observation], arch: Architecture) -> str | None:
    shares = _stack_measured(each.dropped for each in seen)
    if shares is None:
        return None
    affected = (shares > HEAVY_DROPPING).all(0)
    if not affected.any():
        return None
    return (
        f"heavy dropping in {_name_layers(affected, arch.moe_layers)}: up to {shares[-1].max():.0%} of the "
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


def diagnose(observation: Observation, arch: Architecture) -> dict[str, str]:
    """The message of each fault that one observation shows, by the name of its rule."""
    messages = {rule.__name__: rule([observation], arch) for rule in RULES}
    return {name: message for name, message in messages.items() if message}
