"""The head, which turns hidden states into logits."""

import torch.nn.functional as F
from torch import Tensor, nn

from moe_lightning.model.architecture import Architecture
from moe_lightning.model.initialization import init_bias, init_matrix


class Head(nn.Module):
    """The head's own weights. A tied head has no matrix, so no copy or checkpoint can untie it."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        assert arch.vocab_size is not None
        self.weight: nn.Parameter | None = None
        self.bias: nn.Parameter | None = None
        if not arch.tie_embeddings:
            self.weight = nn.Parameter(init_matrix(arch, "head", arch.vocab_size, arch.d_model))
        if arch.head_bias:
            self.bias = nn.Parameter(init_bias(arch, arch.vocab_size, fan_in=arch.d_model))

    def forward(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        """[..., d_model] -> logits [..., vocab]. `embedding` is the token embedding's weight."""
        return F.linear(hidden, embedding if self.weight is None else self.weight, self.bias)
