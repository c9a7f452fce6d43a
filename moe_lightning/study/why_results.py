"""What `compare --why` finds. These types are `why` in results.json: a field's name is its key."""

from dataclasses import dataclass
from typing import Literal

Cause = Literal["parameters", "experts", "router"]


@dataclass(frozen=True)
class Gain:
    """By how much a loss falls, so above zero is better. The interval is paired over the seeds."""

    mean: float
    interval: tuple[float, float] | None  # None with one seed

    @property
    def is_gain(self) -> bool:
        return self.interval is not None and self.interval[0] > 0

    @property
    def is_loss(self) -> bool:
        return self.interval is not None and self.interval[1] < 0


@dataclass(frozen=True)
class Share:
    """A part as a multiple of the whole gain. It may be negative, or above 1."""

    mean: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Part:
    """One step on the way from the dense twin to the MoE."""

    cause: Cause
    before: str  # the names of two arms
    after: str
    gain: Gain
    share: Share | None  # None unless there is a whole gain, and the seeds fix this part's share of it


@dataclass(frozen=True)
class TokenKind:
    frequent: bool
    seen: bool  # earlier in its window
    tokens: int
    losses: dict[str, float]  # the mean on these tokens, by arm
    gains: dict[str, Gain]  # over the dense twin on these tokens, by arm


@dataclass(frozen=True)
class Contrast:
    """The MoE's gain on the tokens that have a property, and on the others."""

    with_it: Gain
    without_it: Gain
    difference: Gain  # the first less the second


@dataclass(frozen=True)
class ByToken:
    """In nats per token, whatever the study's unit: an MoE and its controls share a tokenizer."""

    kinds: list[TokenKind]  # every scored token is of one kind. Kinds without tokens are left out
    frequent_ids: int  # how many of the vocabulary's tokens count as frequent
    frequent_share: float  # of the training tokens
    counted_tokens: int  # the training tokens on which those two are counted
    frequent: Contrast | None  # None if all scored tokens are alike in this
    seen: Contrast | None

    @property
    def tokens(self) -> int:
        return sum(kind.tokens for kind in self.kinds)


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Where one MoE's gain over its dense twin comes from, at equal tokens."""

    moe: str
    dense: str
    lookup: str
    hash: str  # the MoE's own name, if it routes by a hash
    unit: str  # of all figures but those of `by_token`
    lookup_rows: int
    lookup_order: int
    moe_has_table: bool
    learns_router: bool  # false if a router is a class of the user's, of which nothing is known
    gain: Gain | None  # None if a run diverged
    parts: list[Part]  # their gains add up to `gain`
    over_controls: dict[str, Gain]  # the MoE's gain over its lookup twin and its hash twin, by arm
    by_token: ByToken | None
    missing: str | None  # why `gain` or `by_token` is None


@dataclass(frozen=True)
class WhyResults:
    added_arms: list[str]  # those that the study has only as controls
    explanations: list[Explanation]
