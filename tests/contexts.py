"""A batch's context, for tests that call attention on its own."""

import torch

from moe_lightning.model.context import BatchContext, TokenHistory


def context_for(x, rotation=None, cache=None):
    ids = torch.zeros(x.shape[:2], dtype=torch.long)
    return BatchContext(ids, None, None, rotation, None, cache, TokenHistory(ids, ids.shape[1]))
