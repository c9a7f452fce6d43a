"""One transformer block: attention, then a feed-forward network or an MoE layer."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from moe_lightning.model.architecture import Architecture
from moe_lightning.model.attention import Attention
from moe_lightning.model.context import BatchContext
from moe_lightning.model.feedforward import FeedForward
from moe_lightning.model.moe import MoELayer
from moe_lightning.model.norms import build_norm
from moe_lightning.model.parts import build_part
from moe_lightning.model.routing import Routing
from moe_lightning.seeding import seeded


def scaled(x: Tensor, factor: float) -> Tensor:
    """A factor of 1, which is the usual one, costs no operation."""
    return x if factor == 1 else x * factor


class Block(nn.Module):
    def __init__(self, arch: Architecture, layer: int, seed: int) -> None:
        super().__init__()
        self.attention_dropout = arch.dropout_at("attention_output")
        self.residual_multiplier = arch.residual_multiplier
        self.ffn_dropout = arch.dropout_at("ffn_output")
        self.attention_norm = build_norm(arch, arch.norm_eps)
        with seeded(seed, "attention", layer):
            self.attention = build_part(arch.parts.attention, Attention, arch, layer)
        self.ffn_norm = build_norm(arch, arch.norm_eps)
        self.ffn: MoELayer | FeedForward
        with seeded(seed, "ffn", layer):
            if layer in arch.moe_layers:
                self.ffn = build_part(arch.parts.moe, MoELayer, arch, layer)
            else:
                self.ffn = FeedForward(arch, arch.d_ff)

    def forward(
        self, x: Tensor, context: BatchContext, previous: Routing | None = None
    ) -> tuple[Tensor, Routing | None]:
        """`x` is [batch, time, d_model]. The routing is None in a dense layer."""
        y = self.attention(self.attention_norm(x), context)
        x = self._add_branch(x, y, self.attention_dropout)
        y, routing = self.feed_forward(self.ffn_norm(x), context, previous)
        return self._add_branch(x, y, self.ffn_dropout), routing

    def feed_forward(
        self, x: Tensor, context: BatchContext, previous: Routing | None = None
    ) -> tuple[Tensor, Routing | None]:
        ffn = self.ffn
        if not isinstance(ffn, MoELayer):
            return ffn(x), None
        return ffn(x, context.token_ids, context.attention_mask, context.stats_mask, previous, context)

    def tie_weights(self, earlier: Sequence["Block"]) -> None:
        """A subclass may put modules or weights of the `earlier` blocks in place of its own."""

    def _add_branch(self, x: Tensor, branch: Tensor, dropout: float) -> Tensor:
        if dropout and self.training:
            branch = F.dropout(branch, dropout)
        return x + scaled(branch, self.residual_multiplier)
