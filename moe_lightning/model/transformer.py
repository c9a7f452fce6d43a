"""The causal language model."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_lightning.errors import UserError
from moe_lightning.kernels.documents import Documents
from moe_lightning.kernels.fast_path import BackendModule, fast_path
from moe_lightning.kernels.paths import fast_cross_entropy
from moe_lightning.kernels.precision import product_dtype
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.attention import visibility
from moe_lightning.model.block import Block, scaled
from moe_lightning.model.context import BatchContext, KVCache, TokenHistory
from moe_lightning.model.embedding import Embedding, LookupTable
from moe_lightning.model.head import Head
from moe_lightning.model.initialization import embedding
from moe_lightning.model.moe import MoELayer
from moe_lightning.model.norms import build_norm
from moe_lightning.model.parts import build_part
from moe_lightning.model.rotary import rotation_at
from moe_lightning.model.routers import Router
from moe_lightning.model.routing import Routing
from moe_lightning.seeding import seeded


class ModelOutput(NamedTuple):
    logits: Tensor | None  # [batch, time, vocab]; None with `targets` or `logits=False`
    routings: list[Routing]  # one for each MoE layer
    hidden: Tensor  # [batch, time, d_model], what the head reads
    loss: Tensor | None  # with `targets`: their cross-entropy in nats, with no auxiliary term


def build_parts(arch: Architecture, seed: int) -> Iterator[tuple[str, nn.Module]]:
    """The model's parts by name, one at a time, each from a random stream of its own.

    So a sharded run starts from the same weights without ever holding them all, and an MoE starts with
    its dense twin's embeddings and attention.
    """
    if arch.vocab_size is None:
        raise UserError("arch.vocab_size is not set. Give it the tokenizer's vocab_size")
    with seeded(seed, "token_embedding"):
        part: nn.Module = build_part(arch.parts.embedding, Embedding, arch)
    yield "token_embedding", part
    if arch.positions == "learned":
        with seeded(seed, "position_embedding"):
            part = embedding(arch, arch.context_length)
        yield "position_embedding", part
    if arch.lookup is not None:
        yield "lookup", LookupTable(arch)
    for layer in range(arch.n_layers):
        with seeded(seed, "block", layer):
            part = build_part(arch.parts.block, Block, arch.at_layer(layer), layer, seed)
        yield f"blocks.{layer}", part
    eps = arch.final_norm_eps or arch.norm_eps
    yield "final_norm", build_norm(arch, eps) if arch.final_norm else nn.Identity()
    with seeded(seed, "head"):
        part = build_part(arch.parts.head, Head, arch)
    yield "head", part


class CausalLM(BackendModule):
    """A decoder-only transformer, dense or MoE as `arch` says.

    `seed` decides the initial weights; by default it is drawn from torch's global generator.
    `backend="reference"` runs the code of this folder as it is written, with no kernel in its place.
    """

    token_embedding: nn.Embedding
    position_embedding: nn.Embedding  # with learned positions
    lookup: LookupTable  # with arch.lookup
    blocks: nn.ModuleList
    final_norm: nn.Module
    head: Head

    def __init__(self, arch: Architecture, backend: str = "auto", seed: int | None = None) -> None:
        super().__init__()
        self.arch = arch
        self.checkpoint_activations = False
        self.training_step = 0
        self.training_dtype: torch.dtype | None = None  # of the products in the latest training forward pass
        # Only the user's classes read it, and a block with more inputs costs more to compile and to shard.
        self._passes_previous_routing = bool(arch.own_classes)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        for name, part in build_parts(arch, seed):
            if name == "blocks.0":
                self.blocks = nn.ModuleList()
            if isinstance(part, Block):
                part.tie_weights([block for block in self.blocks if isinstance(block, Block)])
                self.blocks.append(part)
            else:
                self.add_module(name, part)
        if arch.parts.block is not None:
            self._check_blocks(arch.parts.block.class_path)
        self.backend = backend

    def _check_blocks(self, class_path: str) -> None:
        """Balancers, statistics and sharding all find an MoE layer as its block's `ffn`."""
        for layer, block in enumerate(self.blocks):
            found = [module for module in block.modules() if isinstance(module, MoELayer)]
            ffn = getattr(block, "ffn", None)
            if ffn is None or found != ([ffn] if layer in self.arch.moe_layers else []):
                raise UserError(
                    f"{class_path} must keep its feed-forward as self.ffn: an MoELayer in the layers that "
                    f"model.arch.moe names, and nowhere else. Layer {layer} does not"
                )

    def moe_layers(self) -> list[MoELayer]:
        return [block.ffn for block in self.blocks if isinstance(block.ffn, MoELayer)]

    def routers(self) -> list[Router]:
        return [layer.router for layer in self.moe_layers()]

    def set_training_step(self, step: int) -> None:
        """Tell the routers how many optimiser steps have been taken."""
        self.training_step = step
        for router in self.routers():
            router.training_step = step

    @property
    def head_weight(self) -> Tensor:
        weight = getattr(self.head, "weight", None)
        return self.token_embedding.weight if weight is None else weight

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
        documents = None if document_ids is None else Documents(document_ids, keep)
        if positions is None and documents is not None:
            positions = documents.positions[:, past:]
        elif positions is None:
            positions = torch.arange(past, past + time, device=input_ids.device)

        rotation = None
        if arch.positions == "rotary":
            rotation = rotation_at(
                positions, arch.d_rotary, arch.rope_theta, self.token_embedding.weight.dtype
            )
        all_ids = input_ids if cache is None else cache.remember("token_ids", input_ids)
        context = BatchContext(
            token_ids=input_ids,
            attention_mask=None if keep is None else keep[:, past:],
            stats_mask=None if stats_mask is None else stats_mask.bool(),
            rotation=rotation,
            visibility=visibility(keep, documents, time, past, input_ids.device),
            cache=cache,
            history=TokenHistory(all_ids, time, keep, document_ids),
        )

        x = self._embed(context, positions)
        if self.training:
            self.training_dtype = product_dtype(x)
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

    def _embed(self, context: BatchContext, positions: Tensor) -> Tensor:
        table = self.token_embedding
        x = table(context.token_ids, context) if isinstance(table, Embedding) else table(context.token_ids)
        x = scaled(x, self.arch.embedding_multiplier)
        return x + self.position_embedding(positions) if self.arch.positions == "learned" else x

    def _run_blocks(self, x: Tensor, context: BatchContext) -> tuple[Tensor, list[Routing]]:
        looked_up = None
        if self.arch.lookup is not None:
            looked_up = self.lookup(self.lookup.rows_for(context.history)).to(
                x.dtype
            )  # [batch, time, d_model]
        routings: list[Routing] = []
        for block in self.blocks:
            if looked_up is not None:
                x = x + looked_up
            previous = routings[-1] if routings and self._passes_previous_routing else None
            if self.checkpoint_activations and torch.is_grad_enabled():
                x, routing = checkpoint(block, x, context, previous, use_reentrant=False)
            else:
                x, routing = block(x, context, previous)
            if routing is not None:
                routings.append(routing)
        return x, routings
