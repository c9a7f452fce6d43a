"""The weights of a feed-forward network, alone or as a stack of experts."""

from torch import Tensor, nn

from moe_lightning.kernels.feedforward import FeedForwardWeights, feed_forward
from moe_lightning.kernels.native.experts import native_feed_forward, suits
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.initialization import init_bias, init_matrix


class FeedForward(nn.Module):
    """One network of `hidden` width, or `experts` of them stacked as [experts, out, in].

    For SwiGLU, `w_in` holds the gate's rows and then the up projection's.
    """

    def __init__(self, arch: Architecture, hidden: int, experts: int | None = None) -> None:
        super().__init__()
        stack = () if experts is None else (experts,)
        rows = 2 * hidden if arch.activation == "swiglu" else hidden
        self.activation = arch.activation
        self.dropout = arch.dropout_at("ffn_hidden"), arch.dropout_at("expert_output")
        self.w_in = nn.Parameter(init_matrix(arch, "ffn_input", *stack, rows, arch.d_model))
        self.w_out = nn.Parameter(init_matrix(arch, "ffn_output", *stack, arch.d_model, hidden))
        self.b_in: nn.Parameter | None = None
        self.b_out: nn.Parameter | None = None
        if arch.ffn_bias:
            self.b_in = nn.Parameter(init_bias(arch, *stack, rows, fan_in=arch.d_model))
            self.b_out = nn.Parameter(init_bias(arch, *stack, arch.d_model, fan_in=hidden))

    def weights(self) -> FeedForwardWeights:
        dropout = self.dropout if self.training else (0.0, 0.0)
        return FeedForwardWeights(self.w_in, self.w_out, self.b_in, self.b_out, self.activation, *dropout)

    def forward(self, x: Tensor) -> Tensor:
        network = self.weights()
        return (native_feed_forward if suits(x, network) else feed_forward)(x, network)
