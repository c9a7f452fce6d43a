"""Measures how fast a device multiplies matrices, and how long it takes to launch one kernel on it.

Neither draws a random number, so neither changes a run.
"""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_MATRIX_SIZE = 64
MAX_MATRIX_SIZE = 4096
CARD_PRODUCTS = 8  # queued together, so that waiting for the card is a small part of their time
CHAINED_OPERATORS = 32


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 0.02, repeats: int = 10) -> float:
    """The best FLOP/s of square matrix products, whose size doubles until a timing takes `seconds`."""
    products = 1 if device.type == "cpu" else CARD_PRODUCTS
    rate = 0.0
    size = MIN_MATRIX_SIZE
    while size <= MAX_MATRIX_SIZE:
        # A card multiplies zeros faster than real values, since they draw less power.
        values = torch.arange(size * size, dtype=torch.float32, device=device).sin_()
        matrix = values.view(size, size).to(dtype)
        fastest = min(
            _fewest_seconds(partial(_square, operand, products), device, repeats)
            for operand in _layouts(matrix)
        )
        rate = max(rate, 2 * size**3 * products / fastest)
        if fastest > seconds:
            break
        size *= 2
    return rate


def _layouts(matrix: Tensor) -> list[Tensor]:
    if matrix.is_cpu and matrix.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return [matrix, matrix.to_mkldnn()]  # on some AMD cores, oneDNN is twice as fast as torch's default
    return [matrix]


def _square(matrix: Tensor, times: int) -> None:
    for _ in range(times):
        F.linear(matrix, matrix)


def launch_seconds(device: torch.device) -> float:
    """The time of one operator with next to no arithmetic, as the mean of a forward and a backward pass."""

    def chain() -> None:
        x = torch.ones(8, dtype=torch.float32, device=device, requires_grad=True)
        y = x
        for _ in range(CHAINED_OPERATORS):
            y = y.neg()
        y.sum().backward()

    with torch.enable_grad():
        return _fewest_seconds(chain, device, repeats=3) / (2 * CHAINED_OPERATORS)


def _fewest_seconds(run: Callable[[], object], device: torch.device, repeats: int) -> float:
    timings = []
    for _ in range(repeats):
        wait_for(device)
        start = time.perf_counter()
        run()
        wait_for(device)
        timings.append(time.perf_counter() - start)
    return min(timings)


def wait_for(device: torch.device) -> None:
    """Wait until the device has done the work that is queued on it. No other device is touched."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
