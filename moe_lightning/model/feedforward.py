"""Feed-forward networks, alone or as a stack of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_lightning.kernels.autograd import has_values
from moe_lightning.kernels.fast_path import BackendModule, fast_path
from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.kernels.paths import fast_experts, fast_feed_forward
from moe_lightning.kernels.sorting import check_experts
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.initialization import init_bias, init_matrix


def feed_forward(x: Tensor, network: FeedForwardWeights) -> Tensor:
    h = F.linear(x, network.w_in, network.b_in)
    if network.activation == "swiglu":  # Shazeer 2020
        gate, up = h.chunk(2, dim=-1)
        h = F.silu(gate) * up
    else:
        h = getattr(F, network.activation)(h)
    h = F.dropout(h, network.hidden_dropout)
    y = F.linear(h, network.w_out, network.b_out)
    return F.dropout(y, network.output_dropout)


class FeedForward(BackendModule):
    """One network of `hidden` width, or `experts` of them stacked as [experts, out, in].

    For SwiGLU, `w_in` holds the gate's rows and then the up projection's.
    """

    def __init__(self, arch: Architecture, hidden: int, experts: int | None = None) -> None:
        super().__init__()
        stack = () if experts is None else (experts,)
        rows = 2 * hidden if arch.activation == "swiglu" else hidden
        self.activation = arch.activation
        self.hidden_dropout = arch.dropout_at("ffn_hidden")
        self.output_dropout = arch.dropout_at("expert_output")
        self.w_in = nn.Parameter(init_matrix(arch, "ffn_input", *stack, rows, arch.d_model))
        self.w_out = nn.Parameter(init_matrix(arch, "ffn_output", *stack, arch.d_model, hidden))
        self.b_in: nn.Parameter | None = None
        self.b_out: nn.Parameter | None = None
        if arch.ffn_bias:
            self.b_in = nn.Parameter(init_bias(arch, *stack, rows, fan_in=arch.d_model))
            self.b_out = nn.Parameter(init_bias(arch, *stack, arch.d_model, fan_in=hidden))

    def weights(self) -> FeedForwardWeights:
        hidden_dropout = self.hidden_dropout if self.training else 0.0
        output_dropout = self.output_dropout if self.training else 0.0
        return FeedForwardWeights(
            self.w_in, self.w_out, self.b_in, self.b_out, self.activation, hidden_dropout, output_dropout
        )

    @fast_path(fast_feed_forward, covers=[feed_forward])
    def forward(self, x: Tensor) -> Tensor:
        return feed_forward(x, self.weights())


class Experts(FeedForward):
    @fast_path(fast_experts, covers=[feed_forward])
    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        networks: FeedForwardWeights,
        empty: Tensor | None = None,
    ) -> Tensor:
        """y[t] = sum over k of weights[t, k] * networks[experts[t, k]](x[t])

        `networks` is `self.weights()`, or under expert parallelism this process's part of them.
        Slots where `empty` is true have a weight of 0, and are not computed.
        """
        num_experts = len(networks.w_in)
        check_experts(experts, num_experts)
        gates = weights.new_zeros(x.shape[0], num_experts).scatter_add(1, experts.long(), weights)
        chosen = experts if empty is None else experts.masked_fill(empty, -1)
        y = torch.zeros_like(x)
        for expert in range(num_experts):
            visits = (chosen == expert).any(-1)  # [tokens]
            # Where the routes cannot be read, as under vmap, all tokens visit, most of them with a gate of 0.
            tokens = visits.nonzero()[:, 0] if has_values(visits) else torch.arange(len(x), device=x.device)
            computed = gates[tokens, expert, None] * feed_forward(x[tokens], networks.expert(expert))
            y = y.index_add(0, tokens, computed.to(y.dtype))
        return y
