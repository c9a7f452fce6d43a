"""Turns a full or busy device into a UserError. It imports no torch, so that the command starts at once."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from moe_lightning.errors import UserError

# Only CUDA's allocator raises a class of its own. The CPU's, cuBLAS and MPS raise plain RuntimeErrors.
MESSAGES = re.compile(
    r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|ALLOC_FAILED", re.IGNORECASE
)
BUSY_CARD = (
    "the GPU is busy: it is in exclusive mode, and another process has it. "
    "Run one process on each card, or choose a free one with CUDA_VISIBLE_DEVICES. nvidia-smi lists them"
)
SMALLER_STEP = (
    "Lower --data.batch_size and raise --trainer.accumulate_grad_batches, "
    "set --model.activation_checkpointing=true, or train a smaller model"
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, RuntimeError) and MESSAGES.search(str(error)) is not None


def is_busy(error: BaseException) -> bool:
    return "busy or unavailable" in str(error)  # CUDA's words for cudaErrorDevicesUnavailable


@contextmanager
def explained_out_of_memory(cure: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_busy(error):
            raise UserError(BUSY_CARD) from error
        if not is_out_of_memory(error):
            raise
        amount = requested_amount(str(error))
        if amount is None:
            raise UserError(f"out of memory. {cure}") from error
        raise UserError(f"out of memory when asking for {amount} more. {cure}") from error


def requested_amount(message: str) -> str | None:
    """The size of the allocation that failed, with its unit, if torch's message gives it."""
    with_unit = re.search(r"to allocate ([\d.]+ [KMG]i?B)", message)
    if with_unit:
        return with_unit[1]
    in_bytes = re.search(r"to allocate (\d+) bytes", message)
    if in_bytes:
        return f"{int(in_bytes[1]) / 2**20:,.0f} MiB"
    return None
