"""All that an analysis needs of a model. `own_model.py` and `transformers_model.py` each provide it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from moe_lightning.analysis.health import Observation
from moe_lightning.analysis.windows import Windows


class Routes(NamedTuple):
    """What one layer is about to do with some tokens. A field is None if the model cannot give it."""

    inputs: Tensor  # [tokens, d_model]: what the experts get
    experts: Tensor  # [tokens, top_k]; -1 for an empty slot
    weights: Tensor  # [tokens, top_k]
    passthrough: Tensor | None = None  # [tokens]: the weight of zero-computation experts
    logits: Tensor | None = None  # [tokens, experts]
    probs: Tensor | None = None  # [tokens, experts]


# A hook gets an index into `layers`, and that layer's routes for the batch, flattened row by row. It may
# return them with other `experts`, `weights` or `passthrough`, which the layer then follows.
Hook = Callable[[int, Routes], Routes | None]


class RoutedModel(Protocol):
    layers: list[int]  # the blocks that have experts
    expert_counts: list[int]  # the number of experts in each of them
    top_k: int  # the largest. A layer with fewer slots shows the others as empty
    reachable_experts: int  # the most that one token can take: not all, if it must keep to some groups
    context_length: int
    router: str  # the name of its class

    def token_losses(self, batch: Windows, hook: Hook) -> Tensor | None:
        """One pass. Returns the loss as [windows, time], 0 where unscored, or None without targets."""

    def with_top_k(self, top_k: int) -> AbstractContextManager[None]:
        """Ask the routers for this many experts. A router with its number built in ignores that."""

    def similarity(self, layer: int, inputs: Tensor) -> Tensor:
        """[i, j]: the cosine of two experts' outputs on the same `inputs`."""

    def diagnose(self, observation: Observation) -> dict[str, str]:
        """The message of each fault in routing, by name."""
