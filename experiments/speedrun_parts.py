"""Two ideas that speedrun_ideas.yaml tries. Both are dense blocks with a feed-forward of two matrices."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_lightning import Architecture, BatchContext, Block, Routing


class SquaredReLU(Block):
    """The activation is the square of a ReLU."""

    def feed_forward(
        self, x: Tensor, context: BatchContext, previous: Routing | None = None
    ) -> tuple[Tensor, None]:
        hidden = torch.relu(F.linear(x, self.ffn.w_in)).square()
        return F.linear(hidden, self.ffn.w_out), None


class TableForUpProjection(Block):
    """SwiGLU that reads a row for the token in place of its up-projection, as STEM does."""

    def __init__(self, arch: Architecture, layer: int, seed: int) -> None:
        super().__init__(arch, layer, seed)
        self.table = torch.nn.Embedding(arch.vocab_size, arch.d_ff)
        torch.nn.init.normal_(self.table.weight, std=arch.init_std)

    def feed_forward(
        self, x: Tensor, context: BatchContext, previous: Routing | None = None
    ) -> tuple[Tensor, None]:
        hidden = F.silu(F.linear(x, self.ffn.w_in)) * self.table(context.token_ids)
        return F.linear(hidden, self.ffn.w_out), None
