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
