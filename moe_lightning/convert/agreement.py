"""The check that each conversion reports."""

import torch
from torch import nn

from moe_lightning.model.transformer import CausalLM

PROBE_TOKENS = 32


@torch.no_grad()
def logit_difference(model: CausalLM, other: nn.Module) -> float:
    """The largest difference between two models' logits on one sequence of random tokens."""
    shape = (1, min(PROBE_TOKENS, model.arch.context_length))
    ids = torch.randint(len(model.head_weight), shape, generator=torch.Generator().manual_seed(0))
    return float((model(ids).logits - other(ids).logits).abs().max())
