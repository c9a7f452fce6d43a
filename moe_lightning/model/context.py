"""What the parts of the model know about the batch, and about the tokens that came before it."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_lightning.errors import UserError
from moe_lightning.kernels.documents import Documents
from moe_lightning.model.rotary import Rotation

NO_TOKEN = -1


class KVCache:
    """Keys and values of the tokens so far, for every layer, in buffers of `capacity` tokens."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._remembered: dict[Hashable, Tensor] = {}

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store [batch, heads, time, d_head] after the first `length` tokens, and return all so far."""
        if layer not in self.layers:
            shape = (*k.shape[:2], self.capacity, k.shape[3])
            self.layers[layer] = (k.new_empty(shape), v.new_empty(shape))
        keys, values = self.layers[layer]
        time = k.shape[2]
        keys.narrow(2, self.length, time).copy_(k)
        values.narrow(2, self.length, time).copy_(v)
        return keys.narrow(2, 0, self.length + time), values.narrow(2, 0, self.length + time)

    def remember(self, key: Hashable, values: Tensor) -> Tensor:
        """Store any [batch, time, ...] under `key` after the first `length` tokens, and return all so far."""
        earlier = self._remembered.get(key)
        if earlier is None:
            joined = values.clone()
        else:
            joined = torch.cat([earlier.narrow(1, 0, self.length), values], dim=1)
        self._remembered[key] = joined
        return joined


class TokenHistory(NamedTuple):
    """A batch's tokens, after those that the cache holds. Each tensor is [batch, cached + time]."""

    ids: Tensor
    time: int
    real: Tensor | None = None  # false for padding
    document_ids: Tensor | None = None

    def earlier_ids(self, n: int) -> Tensor:
        """[batch, time]: the id `n` places before each token, or -1 if its row or document has none."""
        if n < 0:
            raise UserError(f"earlier_ids({n}) would give later tokens. Its argument must be 0 or more")
        ids = self.ids.long()
        if self.real is not None:
            ids = ids.masked_fill(~self.real, NO_TOKEN)
        earlier = self._shifted(ids, n)
        if self.document_ids is not None:
            is_same_document = self._shifted(self.document_ids, n) == self._shifted(self.document_ids, 0)
            earlier = torch.where(is_same_document, earlier, NO_TOKEN)
        return earlier

    def _shifted(self, values: Tensor, n: int) -> Tensor:
        cached = values.shape[1] - self.time
        return F.pad(values, (n, 0), value=NO_TOKEN).narrow(1, cached, self.time)


class BatchContext(NamedTuple):
    """What the embedding, a block, its attention and its MoE layer are told about the batch."""

    token_ids: Tensor  # [batch, time]
    attention_mask: Tensor | None  # [batch, time]; false for padding
    stats_mask: Tensor | None  # [batch, time]; the tokens that count in statistics
    rotation: Rotation | None
    visibility: Tensor | Documents | None  # `visible`, or the documents that stand for it in less memory
    cache: KVCache | None
    history: TokenHistory

    @property
    def visible(self) -> Tensor | None:
        """[batch, 1, time, cached + time], true where a query may see a key. None means the causal mask."""
        return self.visibility.visible() if isinstance(self.visibility, Documents) else self.visibility

    def earlier_ids(self, n: int) -> Tensor:
        """[batch, time]: the id `n` places before each token, or -1 if its row or document has none."""
        return self.history.earlier_ids(n)
