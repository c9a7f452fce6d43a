"""What an analysis finds. The fields are the keys of analysis.json, and hold rounded, plain data.

A figure that does not exist, or is not finite, is None.
"""

from dataclasses import dataclass
from typing import TypedDict

Figure = float | None
Matrix = list[list[Figure]]


@dataclass(frozen=True)
class Specialization:
    value: Figure
    chance: Figure  # the same statistic on shuffled routes, which allows for rare tokens and uneven loads


@dataclass(frozen=True)
class TokenShare:
    """A token that is typical of an expert."""

    id: int
    token: str
    share: Figure  # of its occurrences, those that chose the expert
    count: int


@dataclass(frozen=True)
class TokenExperts:
    """How many experts a token takes."""

    id: int
    token: str
    experts: Figure  # the mean over its occurrences
    count: int


@dataclass(frozen=True)
class LayerAnalysis:
    layer: int
    usage: list[Figure]  # [experts]
    max_violation: Figure
    dead_experts: int
    usage_entropy: Figure
    router_entropy: Figure
    largest_logit: Figure
    co_activation: Matrix | None  # [experts, experts]; left out of the page of a very large model
    co_activation_chance: Figure
    experts_per_token: Figure
    tokens_by_experts: list[Figure]  # [top_k + 1]: the share of the tokens that take so many experts
    most_experts: list[TokenExperts]
    fewest_experts: list[TokenExperts]
    similarity: Matrix | None  # [experts, experts]; left out of the page of a very large model
    vocabulary_specialization: Specialization | None
    domain_specialization: Specialization | None
    domain_shares: Matrix  # [sources, experts]
    typical_tokens: list[list[TokenShare]]  # for each expert


@dataclass(frozen=True)
class KnockoutResults:
    tokens: int  # that scored each knock-out
    val_loss: Figure  # on those tokens, with every expert
    increase: Matrix  # [layers, experts]
    standard_error: Matrix  # [layers, experts]
    chosen: int  # experts that some token chose
    measured: int  # of those, the ones that the budget covered
    clear: int  # of those, the ones whose increase is over two standard errors from 0
    too_noisy: bool


@dataclass(frozen=True)
class Increase:
    """A loss minus that of the learned routes, on the same tokens."""

    mean: Figure
    interval: list[Figure]  # 95%


@dataclass(frozen=True)
class ByToken:
    """The routers against a fixed table on the token. A token is unseen if the table's text lacks it."""

    increase: Increase
    increase_but_first: Increase  # with each window's first token left to the routers
    increase_but_first_and_unseen: Increase  # and with the unseen tokens left to them too
    fitted_tokens: int
    routed_tokens: int  # that the model read for those three figures
    unseen_tokens: int  # of those
    explained: list[Specialization | None]  # for each layer, the share of its choices that the table makes
    explained_tokens: int  # that those shares are of: all of the analysis's routed tokens but the unseen


@dataclass(frozen=True)
class Saturation:
    """How far the routes at earlier steps agree with the final ones."""

    steps: list[int]
    layers: Matrix  # [layers, steps]
    chance: float


@dataclass(frozen=True)
class Piece:
    """The shortest stretch of a text that consists of whole tokens and whole characters."""

    text: str
    shown: str  # with signs for white space
    tokens: int


@dataclass(frozen=True)
class RoutedText:
    name: str
    tokens: list[str]
    pieces: list[Piece]
    experts: list[list[list[int]]]  # [layers, tokens, filled slots], the heaviest first
    weights: list[Matrix]  # the same shape


class TrainingFinding(TypedDict):
    """As the Diagnosis callback keeps it in a checkpoint."""

    step: int
    message: str


@dataclass(frozen=True)
class Analysis:
    run: str
    family: str | None  # transformers' model_type. None for a run
    steps: int
    precision: str
    context_length: int
    num_experts: int  # in the layer that has the most
    top_k: int  # likewise
    experts_per_token: Figure
    varies: bool  # whether the tokens of some layer differ in their number of experts
    router: str
    sources: list[str]
    routed_tokens: int
    val_tokens: int  # those of them that are scored. The same goes for interventions and knock-outs
    val_loss: Figure
    seed: int
    findings: dict[str, str]  # the message of each fault in routing, by name
    enough_tokens: bool  # to tell whether experts are dead or routing has collapsed
    training_findings: dict[str, TrainingFinding]
    left_out: dict[str, str]  # what this model could not give, and why
    intervention_tokens: int
    interventions: dict[str, Figure]  # the loss under each
    by_token: ByToken | None
    knockouts: KnockoutResults | None
    saturation: Saturation | None
    layers: list[LayerAnalysis]
    texts: list[RoutedText]

    def without_findings(self) -> str:
        """What it means if `findings` is empty."""
        if self.enough_tokens:
            return "no collapse, dead experts or exploding logits"
        return "too few tokens to tell whether experts are dead or routing has collapsed"

    def knockout_caveats(self) -> list[str]:
        found = self.knockouts
        if found is None:
            return []
        caveats = []
        if found.measured < found.chosen:
            caveats.append(
                f"the budget covered {found.measured:,} of {found.chosen:,} experts, each layer's most "
                "heavily weighted first. Raise --knockout_budget for more"
            )
        if found.too_noisy:
            caveats.append(
                f"too noisy to read. Only {found.clear:,} of {found.measured:,} are over two standard "
                "errors from 0. Raise --knockout_tokens"
            )
        return caveats
