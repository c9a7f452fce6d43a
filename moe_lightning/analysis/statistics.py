"""Statistics of one layer's routes, after Muennighoff et al. 2024. See docs/reference/analysis.md.

`experts` is [tokens, top_k] throughout, without padding. An empty slot holds -1, and counts nowhere.
"""

from typing import NamedTuple

import torch
from torch import Tensor

MIN_OCCURRENCES = 10  # a rarer token looks specialised by luck alone
Z_95 = 1.96  # the normal quantile of a 95% interval


class TypicalToken(NamedTuple):
    token_id: int
    share: float  # of its occurrences, those that chose the expert
    occurrences: int


class TokenDemand(NamedTuple):
    token_id: int
    experts: float  # the mean number that its occurrences took
    occurrences: int


def experts_per_token(experts: Tensor) -> Tensor:
    """[tokens]: the number of experts that each took."""
    return (experts >= 0).sum(-1).double()


def counts(experts: Tensor, num_experts: int) -> Tensor:
    """[experts]: the tokens that chose each."""
    return experts[experts >= 0].long().bincount(minlength=num_experts).double()


def usage(experts: Tensor, num_experts: int) -> Tensor:
    """[experts]: each one's share of the assignments."""
    return counts(experts, num_experts) / experts_per_token(experts).sum().clamp(min=1)


def entropy(shares: Tensor) -> Tensor:
    """In nats, over the last dimension."""
    return torch.special.entr(shares).sum(-1)


def agreement(experts: Tensor, others: Tensor) -> float:
    """The share of chosen experts that `others` also chooses for the same token, in any order.

    Against the final routes this is saturation; against the previous routes, one minus this is churn.
    """
    is_shared = (experts[:, :, None] == others[:, None, :]).any(-1)  # [tokens, top_k]
    return float(is_shared[experts >= 0].double().mean())


def co_activation(experts: Tensor, num_experts: int) -> Tensor:
    """[i, j]: of the tokens that chose i, the share that also chose j. NaN where i is j, or is unused."""
    pairs = experts.long()[:, :, None] * num_experts + experts[:, None, :]  # [tokens, top_k, top_k]
    is_filled = experts >= 0
    are_both_filled = is_filled[:, :, None] & is_filled[:, None, :]
    both = counts(pairs[are_both_filled], num_experts**2).view(num_experts, num_experts)
    return (both / both.diagonal()[:, None]).fill_diagonal_(torch.nan)


def co_activation_chance(experts: Tensor, num_experts: int) -> float:
    """What `co_activation` would be if each token took as many experts, at random."""
    per_token = experts_per_token(experts)
    partners = (per_token * (per_token - 1)).sum() / per_token.sum()  # of the average assignment
    return float(partners / max(1, num_experts - 1))


def token_demands(experts: Tensor, token_ids: Tensor) -> list[TokenDemand]:
    """The tokens that are not rare, those that take the most experts first."""
    distinct, groups, sizes = token_ids.unique(return_inverse=True, return_counts=True)
    means = groups.bincount(experts_per_token(experts)) / sizes
    demands = map(TokenDemand, distinct.tolist(), means.tolist(), sizes.tolist())
    frequent = [demand for demand in demands if demand.occurrences >= MIN_OCCURRENCES]
    return sorted(frequent, key=lambda demand: -demand.experts)


def _by_group(experts: Tensor, groups: Tensor, num_groups: int, num_experts: int) -> tuple[Tensor, Tensor]:
    """[groups, experts]: each group's tokens that chose each expert; and [groups, 1]: all of its tokens."""
    cells = groups.long()[:, None] * num_experts + experts  # [tokens, top_k]
    chose = counts(cells[experts >= 0], num_groups * num_experts).view(num_groups, num_experts)
    sizes = counts(groups, num_groups)[:, None]
    return chose, sizes


def domain_shares(experts: Tensor, domains: Tensor, num_domains: int, num_experts: int) -> Tensor:
    """[domains, experts]: the share of a domain's tokens that chose each expert."""
    chose, sizes = _by_group(experts, domains, num_domains, num_experts)
    return chose / sizes


def domain_specialization(experts: Tensor, domains: Tensor, num_domains: int, num_experts: int) -> float:
    """The share of assignments that would have to move for every domain to use the experts alike."""
    chose, _ = _by_group(experts, domains, num_domains, num_experts)
    alike = chose.sum(1, keepdim=True) * chose.sum(0) / chose.sum()
    return float((chose - alike).abs().sum() / 2 / chose.sum())


def vocabulary_specialization(experts: Tensor, token_ids: Tensor, num_experts: int) -> float:
    """The share of assignments that go to their token's favourite experts. NaN if all are rare.

    A token has as many favourites as it takes experts in the mean, rounded up.
    """
    distinct, groups = token_ids.unique(return_inverse=True)
    chose, sizes = _by_group(experts, groups, len(distinct), num_experts)
    is_favourite = torch.arange(num_experts) < chose.sum(1, keepdim=True) / sizes
    ranked = chose.sort(descending=True).values.where(sizes >= MIN_OCCURRENCES, 0)
    return float(ranked[is_favourite].sum() / ranked.sum())


def _wilson_lower_bound(successes: Tensor, trials: Tensor) -> Tensor:
    """The lower end of the 95% interval of a share (Wilson 1927)."""
    centre = successes + Z_95**2 / 2
    half_width = Z_95 * (successes * (1 - successes / trials) + Z_95**2 / 4).sqrt()
    return (centre - half_width) / (trials + Z_95**2)


def typical_tokens(
    experts: Tensor, token_ids: Tensor, num_experts: int, limit: int
) -> list[list[TypicalToken]]:
    """For each expert, the tokens that choose it significantly more often than the average token.

    They are ranked by the lower end of their share's 95% interval, so that 90 occurrences of 100 come before
    2 of 2.
    """
    distinct, groups = token_ids.unique(return_inverse=True)
    chose, sizes = _by_group(experts, groups, len(distinct), num_experts)
    lower_bounds = _wilson_lower_bound(chose, sizes)  # [distinct tokens, experts]
    average_shares = chose.sum(0) / len(experts)
    is_typical = (lower_bounds > average_shares) & (chose > 1)
    ranked = lower_bounds.where(is_typical, -1).argsort(dim=0, descending=True, stable=True)[:limit]
    by_expert = []
    for expert, best in enumerate(ranked.T):
        rows = best[is_typical[best, expert]]
        occurrences = sizes[rows, 0]
        shares = chose[rows, expert] / occurrences
        tokens = map(TypicalToken, distinct[rows].tolist(), shares.tolist(), occurrences.long().tolist())
        by_expert.append(list(tokens))
    return by_expert
