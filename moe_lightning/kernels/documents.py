"""Attention that stays within each document of a row, in memory that is linear in the row's length."""

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

PADDING_ID = torch.iinfo(torch.int64).min
MAX_BATCH = 2**16 - 1  # CUDA's attention kernels take no more sequences in one call
# cuDNN builds a plan for each shape that it meets, and the buckets' shapes change with every batch.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Buckets(NamedTuple):
    """The documents as batches of sequences. In a bucket, the longest is less than twice the shortest.

    A shorter document is filled up with copies of its last token, which causal attention hides from it.
    """

    shapes: list[tuple[int, int]]  # each bucket's number of documents, and its length
    tokens: Tensor  # [slots], the token in each slot, bucket after bucket
    slots: Tensor  # [batch * time], each token's slot


class Documents:
    """The tokens of a row that have equal `ids`, which are [batch, time], are one document.

    A row's padding, where `real` is false, is one more.
    All layers share this object, so what the kernels derive from it is worked out once for a batch.
    """

    def __init__(self, ids: Tensor, real: Tensor | None = None) -> None:
        if real is not None:
            ids = torch.where(real, ids.long(), PADDING_ID)
        self.ids = ids
        order, is_first = group_by_document(ids)
        index = torch.arange(ids.shape[1], device=ids.device)
        ranks = index - (index * is_first).cummax(1).values
        self.positions = ranks.scatter(1, order, ranks)  # [batch, time], counted from each document's start

    def visible(self, past: int = 0) -> Tensor:
        """The mask that they stand for, [batch, 1, time - past, time], without the first `past` queries."""
        keys = torch.arange(self.ids.shape[1], device=self.ids.device)
        is_same_document = self.ids[:, None, past:, None] == self.ids[:, None, None, :]
        return is_same_document & (keys <= keys[past:, None])

    @cached_property
    def starts(self) -> Tensor | None:
        """[batch, time]: where each token's document starts. None if a document interrupts another."""
        begins_run = self.ids[:, 1:] != self.ids[:, :-1]
        if (begins_run & (self.positions[:, 1:] > 0)).any():
            return None
        return torch.arange(self.ids.shape[1], device=self.ids.device) - self.positions

    @cached_property
    def buckets(self) -> Buckets:
        """On a GPU this waits for the device, because the shapes depend on the ids."""
        shapes, tokens, slots = sort_into_buckets(self.ids.cpu())
        return Buckets(shapes, tokens.to(self.ids.device), slots.to(self.ids.device))


def group_by_document(ids: Tensor) -> tuple[Tensor, Tensor]:
    """The order that brings each document's tokens together, and in that order, which ones begin one."""
    sorted_ids, order = ids.sort(dim=1, stable=True)
    first_column = torch.ones_like(ids[:, :1], dtype=torch.bool)
    return order, torch.cat([first_column, sorted_ids[:, 1:] != sorted_ids[:, :-1]], dim=1)


def sort_into_buckets(ids: Tensor) -> Buckets:
    batch, time = ids.shape
    order, is_first = group_by_document(ids)
    order = (order + time * torch.arange(batch, device=ids.device)[:, None]).flatten()
    firsts = is_first.flatten().nonzero()[:, 0]  # [documents], as indices into `order`
    lengths = firsts.diff(append=firsts.new_tensor([len(order)]))
    levels = lengths.double().log2().ceil()
    shapes = []
    bucket_tokens = []
    bucket_is_real = []
    for level in levels.unique():
        for members in (levels == level).nonzero().split(MAX_BATCH):  # [documents, 1]
            offsets = torch.arange(int(lengths[members].max()), device=ids.device)
            shapes.append((len(members), len(offsets)))
            bucket_tokens.append(order[firsts[members] + offsets.minimum(lengths[members] - 1)].flatten())
            bucket_is_real.append((offsets < lengths[members]).flatten())
    tokens = torch.cat(bucket_tokens)
    real_slots = torch.cat(bucket_is_real).nonzero()[:, 0]
    slots = torch.empty_like(order).scatter_(0, tokens[real_slots], real_slots)
    return Buckets(shapes, tokens, slots)


@torch.compiler.disable  # the buckets' shapes change with every batch
def attend_by_document(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, attend: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """[batch, heads, time, d_head] -> [batch, time, heads * d_head], by causal `attend` on each bucket."""
    buckets = documents.buckets
    sizes = [count * length for count, length in buckets.shapes]

    def by_bucket(x: Tensor) -> list[Tensor]:
        slots = x.transpose(1, 2).flatten(0, 1).index_select(0, buckets.tokens)  # [slots, heads, d_head]
        parts = zip(slots.split(sizes), buckets.shapes, strict=True)
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in parts]

    inputs = zip(by_bucket(q), by_bucket(k), by_bucket(v), strict=True)
    with sdpa_kernel(WITHOUT_CUDNN) if q.is_cuda else contextlib.nullcontext():
        attended = [attend(*bucket).flatten(0, 1) for bucket in inputs]
    return torch.cat(attended).index_select(0, buckets.slots).unflatten(0, (q.shape[0], q.shape[2]))
