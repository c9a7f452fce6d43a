"""What a micro-batch keeps for the backward pass, worked out from shapes alone.

The counts follow what torch's own operators save, which is the path that a GPU takes.
"""

from typing import NamedTuple

from moe_lightning.kernels.cross_entropy import GPU_CHUNK_LOGITS, MIN_CHUNK_TOKENS
from moe_lightning.model.architecture import Architecture

HIDDEN_VALUES = {"swiglu": 4, "relu": 1}  # kept for each hidden unit. Any other activation keeps 2
INDEX_BYTES = 40  # for each assignment of a token to an expert


class ValueBytes(NamedTuple):
    """The size of one value."""

    stored: int  # of a weight, and of the sum of the branches
    computed: int  # of a product's operand

    @classmethod
    def of(cls, precision: str) -> "ValueBytes":
        stored = {"bf16-true": 2, "64-true": 8}.get(precision, 4)
        return cls(stored, 2 if precision.endswith("mixed") else stored)

    @property
    def exact(self) -> int:
        """Of a value in a norm, a router or the loss."""
        return max(4, self.stored)

    @property
    def is_mixed(self) -> bool:
        return self.stored != self.computed


class LossBytes(NamedTuple):
    kept: int
    temporary: int  # at the most, beside those


def block_bytes(arch: Architecture, layer: int, size: ValueBytes, tokens_travel: bool) -> int:
    """For one token."""
    arch = arch.at_layer(layer)
    queries = arch.n_heads * arch.d_head
    keys = arch.kv_heads * arch.d_head
    kept = 2 * _norm_bytes(arch, size)
    values = arch.d_model + 2 * queries + 2 * keys  # the input, the three projections and the result
    if arch.qk_norm or arch.positions != "learned":
        values += queries + keys
    if arch.qk_norm:
        kept += 2 * (queries + keys) * size.exact
    for site in ("attention_output", "ffn_output"):
        if arch.dropout_at(site):
            values += arch.d_model

    moe = arch.moe
    if moe is None or layer not in arch.moe_layers:
        return kept + (values + _network_values(arch, arch.d_ff)) * size.computed
    results = 2 if tokens_travel else 1  # an expert's output is kept where it is weighted
    values += moe.top_k * (_network_values(arch, arch.d_expert) + results * arch.d_model)
    if moe.shared_experts:
        values += _network_values(arch, moe.shared_experts * arch.d_expert)
    routing = (arch.d_model + moe.num_experts) * size.exact + moe.top_k * INDEX_BYTES
    return kept + routing + values * size.computed


def _norm_bytes(arch: Architecture, size: ValueBytes) -> int:
    """torch's RMSNorm on a CPU keeps its input and its unscaled result. The fused one of CUDA keeps less."""
    return arch.d_model * (2 * size.exact if arch.norm == "rmsnorm" else size.stored)


def _network_values(arch: Architecture, hidden: int) -> int:
    values = arch.d_model + hidden * HIDDEN_VALUES.get(arch.activation, 2)
    if arch.dropout_at("ffn_hidden"):
        values += hidden
    if arch.dropout_at("expert_output"):
        values += arch.d_model
    return values


def loss_bytes(arch: Architecture, tokens: int, size: ValueBytes) -> LossBytes:
    """For the last norm, the head and the loss of a whole micro-batch."""
    assert arch.vocab_size is not None
    head = arch.vocab_size * arch.d_model
    cast_head = head * size.computed if size.is_mixed else 0
    norm = tokens * _norm_bytes(arch, size) if arch.final_norm else 0
    chunk = max(MIN_CHUNK_TOKENS, GPU_CHUNK_LOGITS // arch.vocab_size)
    if tokens <= chunk:
        logits = tokens * arch.vocab_size * size.exact
        return LossBytes(norm + tokens * arch.d_model * size.computed + logits + cast_head, 2 * logits)
    # In chunks, the forward pass keeps the gradients of the hidden states and of the head, and no logits.
    gradients = (tokens * arch.d_model + head) * size.exact
    logits = chunk * arch.vocab_size * size.exact
    if size.computed != size.exact:
        logits += (chunk * arch.vocab_size + head) * size.computed
    return LossBytes(norm + gradients, max(logits + cast_head, gradients))


def least_block_values(arch: Architecture, layer: int, fills_every_slot: bool) -> int:
    """For one token, only what every path keeps, however the tokens are routed."""
    arch = arch.at_layer(layer)
    width = arch.d_ff
    moe = arch.moe
    if moe is not None and layer in arch.moe_layers:
        surely_visited = moe.top_k if fills_every_slot and moe.capacity_factor is None else 0
        width = arch.d_expert * (surely_visited + moe.shared_experts)
    # The inputs of both norms, the queries, keys, values and their result, and the first product.
    attention = 2 * arch.d_model + 2 * (arch.n_heads + arch.kv_heads) * arch.d_head
    return attention + width * (2 if arch.activation == "swiglu" else 1)
