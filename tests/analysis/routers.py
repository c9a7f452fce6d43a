"""Routers as a user might write them."""

from moe_lightning.model.routers import Router


class AlwaysTwo(Router):
    def select(self, scores, token_ids):
        return scores.topk(2).indices


class Detached(Router):
    def weigh(self, scores, experts):
        return super().weigh(scores.detach(), experts) + 0 * scores.sum()
