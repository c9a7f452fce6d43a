"""What a router decided for one batch in one layer, as a value."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """Tokens are the batch flattened row by row. Floating-point fields are at least float32."""

    logits: Tensor  # [tokens, experts], after temperature and noise
    scores: Tensor  # [tokens, experts], such as the softmax of the logits
    probs: Tensor  # [tokens, experts], the scores normalised over experts
    experts: Tensor  # [tokens, top_k], int64. An empty slot holds some expert that the token did not choose
    weights: Tensor  # [tokens, top_k], zero where dropped or empty
    mask: Tensor  # [tokens], true for tokens that count in losses and statistics
    dropped: Tensor  # [tokens, top_k], true for assignments past their expert's capacity
    shape: tuple[int, int]  # batch, time
    empty: Tensor | None = None  # [tokens, top_k], true for slots without an expert. A router always sets it
    passthrough: Tensor | None = None  # [tokens], the summed weight of the zero-computation experts

    @property
    def num_experts(self) -> int:
        return self.logits.shape[-1]

    @property
    def top_k(self) -> int:
        return self.experts.shape[-1]

    def assigned(self) -> Tensor:
        """[tokens, top_k]: true for the filled slots of the tokens that count."""
        counted = self.mask[:, None].expand_as(self.experts)
        return counted if self.empty is None else counted & ~self.empty

    def without_zero_weights(self) -> "Routing":
        """For statistics, count a slot as empty if the router gave it a weight of 0."""
        zeroed = (self.weights == 0) & ~self.dropped
        return self._replace(empty=zeroed if self.empty is None else zeroed | self.empty)

    def counts(self) -> Tensor:
        """[experts]: the assignments of the tokens that count, before any were dropped."""
        counted = self.assigned().flatten().long()
        # On a GPU, bincount would wait for the device to learn the largest index.
        return counted.new_zeros(self.num_experts).scatter_add_(0, self.experts.flatten(), counted)

    def shares(self) -> Tensor:
        """[experts]: each expert's share of those assignments."""
        counts = self.counts().to(self.probs.dtype)
        return counts / counts.sum().clamp(min=1)

    def token_mean(self, values: Tensor) -> Tensor:
        """The mean of `values`, [tokens] or [tokens, n], over the tokens that count."""
        mask = self.mask.to(values.dtype)
        masked = values * (mask if values.ndim == 1 else mask[:, None])
        return masked.sum(0) / mask.sum().clamp(min=1)

    def entropy(self) -> Tensor:
        """The mean entropy of the router's probabilities, in nats."""
        log_probs = self.probs.clamp(min=torch.finfo(self.probs.dtype).tiny).log()
        return self.token_mean(-(self.probs * log_probs).sum(-1))


def max_violation(counts: Tensor) -> Tensor:
    """How far the busiest expert is above the mean load (Wang et al. 2024), over the last dimension."""
    counts = counts.float()
    mean = counts.mean(-1)
    return torch.where(mean > 0, counts.amax(-1) / mean - 1, 0.0)
