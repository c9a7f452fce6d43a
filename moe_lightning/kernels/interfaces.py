"""What the kernels need of the objects whose methods they compute. The classes themselves lie above."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from moe_lightning.kernels.documents import Documents
from moe_lightning.kernels.feedforward import FeedForwardWeights

Rotation = tuple[Tensor, Tensor]  # cos and sin, each [..., time, 1, d_rotary / 2]


class Recorder(Protocol):
    """An object that notes which code ran. See `fast_path.HasFastPaths`."""

    def record_bypass(self, method: str, reason: str) -> None: ...

    def record_path(self, method: str, path: str) -> None: ...


class KVCache(Protocol):
    length: int
    layers: dict[int, tuple[Tensor, Tensor]]


class BatchContext(Protocol):
    @property
    def rotation(self) -> Rotation | None: ...

    @property
    def visibility(self) -> Tensor | Documents | None: ...

    @property
    def cache(self) -> KVCache | None: ...


class RMSNorm(Protocol):
    weight: Tensor
    eps: float


class Attention(Recorder, Protocol):
    layer: int
    heads: list[int]  # how many there are of queries, of keys and of values
    d_head: int
    scale: float
    dropout: float
    training: bool
    qk_norm: str | None
    q_norm: Any  # an RMSNorm, unless the user has put another module in its place
    k_norm: Any
    qkv: nn.Linear
    output: nn.Linear

    def adjust_keys_and_values(self, qkv: Tensor, context: BatchContext) -> Tensor: ...

    def attend(self, qkv: Tensor, context: BatchContext) -> Tensor: ...

    def split_heads(
        self, qkv: Tensor, rotation: Rotation | None, cache: KVCache | None
    ) -> tuple[Tensor, Tensor, Tensor]: ...


class FeedForward(Protocol):
    def weights(self) -> FeedForwardWeights: ...


class Experts(FeedForward, Recorder, Protocol):
    training: bool

    @property
    def backend(self) -> str: ...


class MoELayer(Protocol):
    @property
    def experts(self) -> Experts: ...


class LanguageModel(Recorder, Protocol):
    training_dtype: torch.dtype | None

    @property
    def head(self) -> Any: ...

    @property
    def head_weight(self) -> Tensor: ...

    def moe_layers(self) -> Sequence[MoELayer]: ...


class Muon(Protocol):
    state: Mapping[Tensor, dict[str, Tensor]]

    def orthogonal_steps(self, directions: Tensor) -> Tensor: ...
