"""The causal language model."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_lightning.errors import UserError
from moe_lightning.kernels.fast_path import BackendModule, fast_path
from moe_lightning.kernels.paths import fast_cross_entropy
from moe_lightning.kernels.precision import product_dtype
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.attention import Attention, KVCache, visibility
from moe_lightning.model.feedforward import FeedForward
from moe_lightning.model.initialization import embedding, init_bias, init_matrix
from moe_lightning.model.moe import MoELayer
from moe_lightning.model.norms import build_norm
from moe_lightning.model.rotary import Rotation, rotation_at
from moe_lightning.model.routing import Routing
from moe_lightning.seeding import seeded


class ModelOutput(NamedTuple):
    logits: Tensor | None  # [batch, time, vocab]; None with `targets` or `logits=False`
    routings: list[Routing]  # one for each MoE layer
    hidden: Tensor  # [batch, time, d_model], what the head reads
    loss: Tensor | None  # with `targets`: their cross-entropy in nats, with no auxiliary term


class BatchContext(NamedTuple):
    """What every block needs to know about the batch."""

    token_ids: Tensor
    attention_mask: Tensor | None
    stats_mask: Tensor | None
    rotation: Rotation | None
    visible: Tensor | None
    cache: KVCache | None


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
            self.attention = Attention(arch, layer)
        self.ffn_norm = build_norm(arch, arch.norm_eps)
        with seeded(seed, "ffn", layer):
            is_moe = layer in arch.moe_layers
            self.ffn = MoELayer(arch, layer) if is_moe else FeedForward(arch, arch.d_ff)

    def forward(
        self, x: Tensor, context: BatchContext, previous: Routing | None = None
    ) -> tuple[Tensor, Routing | None]:
        y = self.attention(self.attention_norm(x), context.rotation, context.visible, context.cache)
        x = self._add_branch(x, y, self.attention_dropout)
        if isinstance(self.ffn, MoELayer):
            y, routing = self.ffn(
                self.ffn_norm(x), context.token_ids, context.attention_mask, context.stats_mask, previous
            )
        else:
            y = self.ffn(self.ffn_norm(x))
            routing = None
        return self._add_branch(x, y, self.ffn_dropout), routing

    def _add_branch(self, x: Tensor, branch: Tensor, dropout: float) -> Tensor:
        if dropout and self.training:
            branch = F.dropout(branch, dropout)
        return x + scaled(branch, self.residual_multiplier)


class Head(nn.Module):
    """The head's own weights. A tied head has no matrix, so no copy or checkpoint can untie it."""

    def __init__(self, arch: Architecture, vocab_size: int) -> None:
        super().__init__()
        self.weight: nn.Parameter | None = None
        self.bias: nn.Parameter | None = None
        if not arch.tie_embeddings:
            self.weight = nn.Parameter(init_matrix(arch, "head", vocab_size, arch.d_model))
        if arch.head_bias:
            self.bias = nn.Parameter(init_bias(arch, vocab_size, fan_in=arch.d_model))

    def forward(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        return F.linear(hidden, embedding if self.weight is None else self.weight, self.bias)


def build_parts(arch: Architecture, seed: int) -> Iterator[tuple[str, nn.Module]]:
    """The model's parts by name, one at a time, each from a random stream of its own.

    So a sharded run starts from the same weights without ever holding them all, and an MoE starts with
    its dense twin's embeddings and attention.
    """
    if arch.vocab_size is None:
        raise UserError("arch.vocab_size is not set. Give it the tokenizer's vocab_size")
    with seeded(seed, "token_embedding"):
        part: nn.Module = embedding(arch, arch.vocab_size)
    yield "token_embedding", part
    if arch.positions == "learned":
        with seeded(seed, "position_embedding"):
            part = embedding(arch, arch.context_length)
        yield "position_embedding", part
    for layer in range(arch.n_layers):
        yield f"blocks.{layer}", Block(arch, layer, seed)
    eps = arch.final_norm_eps or arch.norm_eps
    yield "final_norm", build_norm(arch, eps) if arch.final_norm else nn.Identity()
    with seeded(seed, "head"):
        part = Head(arch, arch.vocab_size)
    yield "head", part


class CausalLM(BackendModule):
    """A decoder-only transformer, dense or MoE as `arch` says.

    `seed` decides the initial weights; by default it is drawn from torch's global generator.
    `backend="reference"` runs the code of this folder as it is written, with no kernel in its place.
    """

    token_embedding: nn.Embedding
    position_embedding: nn.Embedding
    blocks: nn.ModuleList
    final_norm: nn.Module
    head: Head

    def __init__(self, arch: Architecture, backend: str = "auto", seed: int | None = None) -> None:
        super().__init__()
        self.arch = arch
        self.checkpoint_activations = False
        self.training_step = 0
        self.training_dtype: torch.dtype | None = None  # of the products in the latest training forward pass
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        for name, part in build_parts(arch, seed):
            if name == "blocks.0":
                self.blocks = nn.ModuleList()
            if isinstance(part, Block):
                self.blocks.append(part)
            else:
                self.add_module(name, part)
        self.backend = backend

    def moe_layers(self) -> list[MoELayer]:
        return [block.ffn for block in self.blocks if isinstance(block.ffn, MoELayer)]

    def set_training_step(self, step: int) -> None:
        """Tell the routers how many optimiser steps have been taken."""
        self.training_step = step
        for layer in self.moe_layers():
            layer.router.training_step = step

    @property
    def head_weight(self) -> Tensor:
        return self.token_embedding.weight if self.head.weight is None else self.head.weight

    def project(self, hidden: Tensor) -> Tensor:
        """[..., d_model] -> logits [..., vocab]"""
        return self.head(hidden, self.token_embedding.weight)

    @fast_path(fast_cross_entropy, covers=[project, Head.forward])
    def cross_entropy(self, hidden: Tensor, targets: Tensor, reduction: Literal["mean", "none"]) -> Tensor:
        """The loss of the hidden states, in at least float32. Targets of -100 are ignored."""
        logits = self.project(hidden).flatten(0, -2)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        loss = F.cross_entropy(logits, targets.flatten(), reduction=reduction)
        return loss.view_as(targets) if reduction == "none" else loss

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        positions: Tensor | None = None,
        *,
        stats_mask: Tensor | None = None,
        document_ids: Tensor | None = None,
        cache: KVCache | None = None,
        targets: Tensor | None = None,
        reduction: Literal["mean", "none"] = "mean",
        logits: bool = True,
    ) -> ModelOutput:
        """Predict the token that follows each position.

        Args:
            input_ids: [batch, time].
            attention_mask: [batch, cached + time]; true or 1 keeps a token.
            positions: [time] or [batch, time]. By default 0, 1, 2, ... after the cached tokens.
            stats_mask: [batch, time]; the tokens that count in usage statistics and balance losses.
                By default those that `attention_mask` keeps.
            document_ids: [batch, cached + time]. A token sees only the tokens of its own document, and by
                default its position counts from that document's start.
            cache: Holds the earlier tokens, and takes these.
            targets: [batch, time], -100 to ignore. Gives `loss` in place of the logits.
            reduction: The mean over targets, or "none" for a loss of [batch, time].
            logits: False stops at the hidden states.
        """
        arch = self.arch
        time = input_ids.shape[1]
        past = 0 if cache is None else cache.length
        self._check_length(input_ids, document_ids, past + time)
        keep = None if attention_mask is None else attention_mask.bool()
        visible = visibility(keep, document_ids, time, past, input_ids.device)
        if positions is None and document_ids is not None and visible is not None:
            positions = visible[:, 0].sum(-1) - 1
        elif positions is None:
            positions = torch.arange(past, past + time, device=input_ids.device)

        x = scaled(self.token_embedding(input_ids), arch.embedding_multiplier)
        if self.training:
            self.training_dtype = product_dtype(x)
        rotation = None
        if arch.positions == "learned":
            x = x + self.position_embedding(positions)
        else:
            rotation = rotation_at(positions, arch.d_rotary, arch.rope_theta, x.dtype)
        context = BatchContext(
            token_ids=input_ids,
            attention_mask=None if keep is None else keep[:, past:],
            stats_mask=None if stats_mask is None else stats_mask.bool(),
            rotation=rotation,
            visible=visible,
            cache=cache,
        )
        x, routings = self._run_blocks(x, context)
        if cache is not None:
            cache.length += time

        hidden = scaled(self.final_norm(x), 1 / arch.logits_scaling)
        if targets is not None:
            loss = self.cross_entropy(hidden, targets, reduction)
            return ModelOutput(None, routings, hidden, loss)
        return ModelOutput(self.project(hidden) if logits else None, routings, hidden, None)

    def _check_length(self, input_ids: Tensor, document_ids: Tensor | None, length: int) -> None:
        """`length` counts the cached tokens too."""
        limit = self.arch.context_length
        if length > limit:
            raise UserError(f"a sequence of {length} tokens is past the context_length of {limit}")
        if document_ids is not None and document_ids.shape != (len(input_ids), length):
            raise UserError(f"document_ids must be {[len(input_ids), length]}, not {[*document_ids.shape]}")

    def _run_blocks(self, x: Tensor, context: BatchContext) -> tuple[Tensor, list[Routing]]:
        routings: list[Routing] = []
        for block in self.blocks:
            # Only a user's router reads it, and a block with more inputs costs more to compile and to shard.
            previous = routings[-1] if routings and self.arch.has_own_router else None
            if self.checkpoint_activations and torch.is_grad_enabled():
                x, routing = checkpoint(block, x, context, previous, use_reentrant=False)
            else:
                x, routing = block(x, context, previous)
            if routing is not None:
                routings.append(routing)
        return x, routings
