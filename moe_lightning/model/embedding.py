"""Tables that turn token ids into vectors: the token embedding, and the lookup table of n-grams."""

import torch
from torch import Tensor, nn

from moe_lightning.model.architecture import Architecture
from moe_lightning.model.context import BatchContext, TokenHistory
from moe_lightning.model.initialization import init_matrix

# A polynomial hash. Both numbers are below 2**31, so no product overflows and every device agrees.
HASH_MODULUS = 2**31 - 1
HASH_MULTIPLIER = 1_540_483_477


class Embedding(nn.Embedding):
    def __init__(self, arch: Architecture) -> None:
        assert arch.vocab_size is not None
        weight = init_matrix(arch, "embedding", arch.vocab_size, arch.d_model)
        super().__init__(arch.vocab_size, arch.d_model, _weight=weight)

    def forward(self, token_ids: Tensor, context: BatchContext | None = None) -> Tensor:
        """[batch, time] -> [batch, time, d_model]. `context` is there for a subclass."""
        return super().forward(token_ids)


class LookupTable(nn.Embedding):
    """One row for each hash of the last `order` tokens. It starts at zero, where it changes nothing."""

    def __init__(self, arch: Architecture) -> None:
        assert arch.lookup is not None
        rows = arch.lookup.rows
        super().__init__(rows, arch.d_model, _weight=torch.zeros(rows, arch.d_model))
        self.order = arch.lookup.order

    def rows_for(self, history: TokenHistory) -> Tensor:
        """[batch, time]: the row that each token reads."""
        key = history.ids.new_zeros((), dtype=torch.long)
        for n in range(self.order):
            key = (key + history.earlier_ids(n) + 1) * HASH_MULTIPLIER % HASH_MODULUS
            key = key ^ (key >> 15)  # without this, some numbers of rows leave many of them unused
        return key % self.num_embeddings


def lookup_tables(model: nn.Module) -> set[Tensor]:
    """The weights of those that are anywhere in `model`."""
    return {module.weight for module in model.modules() if isinstance(module, LookupTable)}
