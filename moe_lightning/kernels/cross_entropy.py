"""The head and the language-model loss as one operation."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, reduction: Literal["mean", "none"]
) -> Tensor:
    """Cross-entropy, in at least float32, of `hidden @ weight.T + bias`. Targets of -100 are ignored."""
    logits = F.linear(hidden, weight, bias).flatten(0, -2)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = F.cross_entropy(logits, targets.flatten(), reduction=reduction)
    return loss.view_as(targets) if reduction == "none" else loss
