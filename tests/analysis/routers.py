"""Routers as a user might write them."""

import torch

from moe_lightning.model.routers import HashRouter, Router


class AlwaysTwo(Router):
    def select(self, scores, token_ids):
        return scores.topk(2).indices


class Detached(Router):
    def weigh(self, scores, experts):
        return super().weigh(scores.detach(), experts) + 0 * scores.sum()


class Zeroing(Router):
    """ReLU routing under a large top_k, with no empty slot. Expert 0 never gets a weight."""

    def scores(self, logits):
        return logits.relu() * (torch.arange(logits.shape[1]) > 0)

    def weigh(self, scores, experts):
        return scores.gather(-1, experts)


class HashOfPrevious(HashRouter):
    def select(self, scores, token_ids):
        return super().select(scores, self.earlier_ids(1) + 1)


class HashButFirst(HashRouter):
    """The first token of a window or a document takes the first experts."""

    def select(self, scores, token_ids):
        is_first = self.earlier_ids(1)[:, None] < 0
        return torch.arange(self.moe.top_k).where(is_first, super().select(scores, token_ids))
