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


def interval(values: Tensor, windows: Tensor) -> tuple[float, float]:
    """Student's 95% interval of their mean. `windows` numbers each value's window. NaN if there is only one.

    Its blocks are whole windows, since one wrong route can spoil all of its window.
    """
    distinct, places = windows.unique(return_inverse=True)
    count = min(BLOCKS, len(distinct))
    if count < 2:
        return torch.nan, torch.nan
    mean = float(values.mean())
    deviations = (places * count // len(distinct)).bincount(values - mean)  # each block's sum
    error = float(deviations.square().sum() * count / (count - 1)) ** 0.5 / len(values)
    half_width = float(stdtrit(count - 1, 0.975)) * error
    return mean - half_width, mean + half_width
