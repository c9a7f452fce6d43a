"""Turns recorded routes into the parts of an Analysis."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_lightning.analysis import interventions, noise, statistics
from moe_lightning.analysis.by_token import TableTrial, TokenTables
from moe_lightning.analysis.health import Observation
from moe_lightning.analysis.knockouts import knock_out
from moe_lightning.analysis.probes import ProbeRoutes
from moe_lightning.analysis.recording import Recording, record
from moe_lightning.analysis.results import (
    ByToken,
    Increase,
    KnockoutResults,
    LayerAnalysis,
    Piece,
    RoutedText,
    Saturation,
    Specialization,
    TokenExperts,
    TokenShare,
)
from moe_lightning.analysis.routed_model import RoutedModel
from moe_lightning.analysis.spelling import Speller, visible
from moe_lightning.analysis.windows import Windows, padded
from moe_lightning.progress import Progress, no_progress

LISTED_TOKENS = 12  # the length of each list of tokens


def rounded(value: Tensor | float | list[Any], digits: int = 4) -> Any:
    """A number or nested lists for JSON: rounded, with None for NaN and infinity."""
    if isinstance(value, Tensor):
        return rounded(value.tolist(), digits)
    if isinstance(value, list):
        return [rounded(item, digits) for item in value]
    return round(value, digits) if math.isfinite(value) else None


def describe_layers(
    model: RoutedModel, windows: Windows, learned: Recording, num_sources: int, speller: Speller, seed: int
) -> list[LayerAnalysis]:
    assert windows.sources is not None
    token_ids = windows.token_ids
    domains = windows.for_each_token(windows.sources)
    shuffled = interventions.shuffled(learned, seed)
    layers = []
    for index, layer in enumerate(model.layers):
        num_experts = model.expert_counts[index]
        experts = learned.experts[index]
        by_chance = shuffled.experts[index]
        shares = statistics.usage(experts, num_experts)
        per_token = statistics.experts_per_token(experts)
        most, fewest = _most_and_fewest_experts(experts, token_ids, speller)
        by_vocabulary = _specialization(
            statistics.vocabulary_specialization(experts, token_ids, num_experts),
            statistics.vocabulary_specialization(by_chance, token_ids, num_experts),
        )
        by_domain = None
        if num_sources > 1:
            by_domain = _specialization(
                statistics.domain_specialization(experts, domains, num_sources, num_experts),
                statistics.domain_specialization(by_chance, domains, num_sources, num_experts),
            )
        layers.append(
            LayerAnalysis(
                layer=layer,
                usage=rounded(shares, 6),
                max_violation=rounded((shares.max() * num_experts - 1).clamp(min=0)),
                dead_experts=int((shares == 0).sum()),
                usage_entropy=rounded(statistics.entropy(shares)),
                router_entropy=rounded(learned.router_entropy[index]),
                largest_logit=rounded(learned.largest_logit[index]),
                co_activation=rounded(statistics.co_activation(experts, num_experts), 3),
                co_activation_chance=rounded(statistics.co_activation_chance(experts, num_experts)),
                experts_per_token=rounded(per_token.mean()),
                tokens_by_experts=rounded(statistics.counts(per_token, model.top_k + 1) / len(per_token)),
                most_experts=most,
                fewest_experts=fewest,
                similarity=rounded(model.similarity(index, learned.inputs[index]), 3),
                vocabulary_specialization=by_vocabulary,
                domain_specialization=by_domain,
                domain_shares=rounded(statistics.domain_shares(experts, domains, num_sources, num_experts)),
                typical_tokens=_typical_tokens(experts, token_ids, num_experts, speller),
            )
        )
    return layers


def _specialization(value: float, chance: float) -> Specialization | None:
    if not math.isfinite(value):
        return None
    return Specialization(rounded(value), rounded(chance))


def _typical_tokens(
    experts: Tensor, token_ids: Tensor, num_experts: int, speller: Speller
) -> list[list[TokenShare]]:
    def labelled(token: statistics.TypicalToken) -> TokenShare:
        label = speller.label(token.token_id)
        return TokenShare(token.token_id, label, rounded(token.share), token.occurrences)

    by_expert = statistics.typical_tokens(experts, token_ids, num_experts, LISTED_TOKENS)
    return [[labelled(token) for token in tokens] for tokens in by_expert]


def _most_and_fewest_experts(
    experts: Tensor, token_ids: Tensor, speller: Speller
) -> tuple[list[TokenExperts], list[TokenExperts]]:
    """The tokens that take the most experts, and those that take the fewest. Empty if all take as many."""
    per_token = statistics.experts_per_token(experts)
    if per_token.min() == per_token.max():
        return [], []
    ranked = [
        TokenExperts(token_id, speller.label(token_id), rounded(mean), occurrences)
        for token_id, mean, occurrences in statistics.token_demands(experts, token_ids)
    ]
    length = min(LISTED_TOKENS, len(ranked) // 2)
    return ranked[:length], ranked[::-1][:length]


def findings(model: RoutedModel, learned: Recording) -> dict[str, str]:
    """The diagnoses that need no training step."""
    layers = zip(learned.experts, model.expert_counts, strict=True)
    counts = [statistics.counts(experts, num_experts) for experts, num_experts in layers]
    means = statistics.experts_per_token(learned.experts).mean(-1)
    observation = Observation(counts, learned.largest_logit, experts_per_token=means, zeroed=learned.zeroed)
    return model.diagnose(observation)


def saturation(model: RoutedModel, step: int, probes: Sequence[ProbeRoutes]) -> Saturation | None:
    """How far each probe before `step` agrees with `model`, whose own routes are the last point."""
    earlier = [probe for probe in probes if probe.step < step]
    if not earlier:
        return None
    input_ids = earlier[-1].input_ids
    final = record(model, Windows(input_ids)).experts
    comparable = [
        probe
        for probe in earlier
        if torch.equal(probe.input_ids, input_ids) and probe.experts.shape == final.shape
    ]
    comparable.append(ProbeRoutes(step, input_ids, final))
    curves = []
    for index, experts in enumerate(final):
        curves.append([statistics.agreement(probe.experts[index], experts) for probe in comparable])
    chance = float((statistics.experts_per_token(final).mean(-1) / torch.tensor(model.expert_counts)).mean())
    return Saturation([probe.step for probe in comparable], rounded(curves), chance)


def route_text(model: RoutedModel, speller: Speller, name: str, token_ids: Sequence[int]) -> RoutedText:
    """A text longer than the context is read in windows, one after another."""
    rows = [row.tolist() for row in torch.tensor(token_ids).split(model.context_length)]
    routes = record(model, Windows(padded(rows))).sorted_by_weight()
    filled = statistics.experts_per_token(routes.experts).int().tolist()  # [layers, tokens]

    def without_empty_slots(values: Tensor) -> list[list[list[Any]]]:
        layers = []
        for tokens, counts in zip(values.tolist(), filled, strict=True):
            layers.append([slots[:count] for slots, count in zip(tokens, counts, strict=True)])
        return layers

    return RoutedText(
        name=name,
        tokens=[speller.label(token_id) for token_id in token_ids],
        pieces=[Piece(text, visible(text), tokens) for text, tokens in speller.pieces(token_ids)],
        experts=without_empty_slots(routes.experts),
        weights=rounded(without_empty_slots(routes.weights), 3),
    )


def describe_knockouts(
    model: RoutedModel, windows: Windows, budget: int | None = None, progress: Progress = no_progress
) -> KnockoutResults:
    found = knock_out(model, windows, budget, progress)
    return KnockoutResults(
        tokens=windows.scored_tokens,
        val_loss=rounded(found.loss, 8),
        increase=rounded(found.increase, 6),
        standard_error=rounded(found.standard_error, 6),
        chosen=found.chosen,
        measured=found.measured,
        clear=found.clear,
        too_noisy=found.too_noisy,
    )


def describe_by_token(tables: TokenTables, trial: TableTrial, learned: Recording, seed: int) -> ByToken:
    """`learned` is the recording of the windows of the `trial`."""

    def increase(losses: Tensor) -> Increase:
        rises = losses - learned.losses
        return Increase(rounded(rises.mean(), 6), rounded(list(noise.interval(rises, trial.windows)), 6))

    return ByToken(
        increase=increase(trial.losses),
        increase_but_first=increase(trial.losses_but_first),
        increase_but_first_and_unseen=increase(trial.losses_but_first_and_unseen),
        fitted_tokens=tables.fitted_tokens,
        routed_tokens=len(trial.is_unseen),
        unseen_tokens=int(trial.is_unseen.sum()),
        explained=list(map(_specialization, tables.explained(), tables.explained_by_chance(seed))),
        explained_tokens=int((~tables.is_unseen).sum()),
    )


def left_out(
    model: RoutedModel, learned: Recording, wanted: Collection[str], losses: Mapping[str, float]
) -> dict[str, str]:
    """What this model could not give, and why. `losses` are those of the `wanted` interventions."""
    reasons = {}
    if learned.largest_logit.isnan().all() and not learned.weights.isnan().any():
        reasons["router_logits"] = (
            "router entropy and largest logit, since this router's weights are not a softmax or sigmoid of "
            "logits that it returns"
        )
    refused = [str(top_k) for top_k in interventions.other_top_ks(model) if f"top_{top_k}" not in losses]
    if "top_k" in wanted and refused:
        reasons["top_k"] = f"the loss with top {', '.join(refused)}, since this router takes no such top_k"
    if "by_token" in wanted and "by_token" not in losses:
        reasons["by_token"] = (
            "the fixed table on the token, since one window leaves no other text to fit it on. "
            "Use more text, or a lower --context_length"
        )
    return reasons
