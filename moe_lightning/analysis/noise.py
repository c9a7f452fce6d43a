"""How much of a mean change in loss may be chance."""

import torch
from scipy.special import stdtrit
from torch import Tensor

# The losses of neighbouring tokens are correlated, so the standard error is taken over blocks of the text.
BLOCKS = 16


def standard_error(values: Tensor) -> float:
    """The standard error of their mean, from the means of consecutive blocks."""
    if len(values) < 2:
        return torch.nan
    blocks = values.tensor_split(min(BLOCKS, len(values)))
    means = torch.stack([block.mean() for block in blocks])
    return float(means.std() / len(means) ** 0.5)


def interval(values: Tensor) -> tuple[float, float]:
    """Student's 95% interval of their mean. NaN for fewer than two values."""
    degrees_of_freedom = min(BLOCKS, len(values)) - 1
    half_width = float(stdtrit(degrees_of_freedom, 0.975)) * standard_error(values)
    mean = float(values.mean())
    return mean - half_width, mean + half_width
