"""Windows as batches of tensors, shared out over processes and workers."""

import json
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from moe_lightning.data.stream.lanes import Lane, lane_batches
from moe_lightning.data.stream.source import StreamedSource
from moe_lightning.data.tokenize.encoding import Encoder
from moe_lightning.data.tokenize.marks import IGNORED_TARGET, inputs_and_targets
from moe_lightning.data.windows import TrainingWindows, ValidationWindows
from moe_lightning.errors import UserError
from moe_lightning.signals import STOP_SIGNALS

TOKENS_AHEAD, BATCHES_AHEAD = 2**17, 32


@dataclass(frozen=True)
class Layout:
    """The form of a batch, and this process's place among the others."""

    batch_size: int
    context_length: int
    rank: int
    world_size: int
    document_end: int | None = None  # the end-of-text token, if batches have `document_ids`

    def windows(self, batch: int) -> range:
        first = (batch * self.world_size + self.rank) * self.batch_size
        return range(first, first + self.batch_size)

    def batch(self, windows: np.ndarray) -> dict[str, Any]:
        return _tensors(inputs_and_targets(windows, self.document_end))


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _worker() -> tuple[int, int]:
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


@dataclass
class StoredBatches(IterableDataset):
    windows: TrainingWindows
    layout: Layout
    start_window: int

    def __iter__(self) -> Iterator[dict[str, Any]]:
        numbers = count(*_worker())  # the loader asks its workers in turn
        # Several at a go: the shuffle takes little longer for a thousand windows than for one.
        ahead = max(
            1, min(TOKENS_AHEAD // (self.layout.batch_size * self.layout.context_length), BATCHES_AHEAD)
        )
        while True:
            wanted = (
                self.start_window + n for each in islice(numbers, ahead) for n in self.layout.windows(each)
            )
            yield from map(self.layout.batch, np.split(self.windows.take(wanted), ahead))


@dataclass
class StreamedBatches(IterableDataset):
    """Each batch carries a `cursor`, since only the training loop knows which batches it has really used."""

    sources: Sequence[StreamedSource]
    encoder: Encoder
    layout: Layout
    seed: int
    shuffle_buffer: int
    next_lane: int
    lane_states: list[dict[str, Any]]

    def __iter__(self) -> Iterator[dict[str, Any] | UserError]:
        worker, workers = _worker()
        own = (worker + self.next_lane) % workers  # the loader starts with worker 0, whichever lane is due
        layout = self.layout
        number, lanes = layout.rank * workers + own, layout.world_size * workers
        lane = Lane(number, lanes, self.encoder, layout.context_length, self.seed, self.shuffle_buffer)
        try:
            for windows, state in lane_batches(self.sources, lane, layout.batch_size, self.lane_states[own]):
                yield {**layout.batch(windows), "cursor": json.dumps([own, state])}
        except UserError as error:
            yield error  # raised in a worker, it would arrive with a traceback in its message


@dataclass
class ValidationBatches:
    """As many batches on every process, because a sharded model's forward pass waits for all of them."""

    windows: ValidationWindows
    layout: Layout
    token_bytes: np.ndarray

    def __len__(self) -> int:
        return -(-len(self.windows) // (self.layout.batch_size * self.layout.world_size))

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        return map(self._batch, range(len(self)))

    def _batch(self, batch: int) -> dict[str, torch.Tensor]:
        rows, length = self.layout.batch_size, self.layout.context_length
        windows, sources = np.zeros((rows, length + 1), np.int64), np.zeros(rows, np.int64)
        real = np.zeros((rows, length), bool)
        for row, n in enumerate(self.layout.windows(batch)):
            if n < len(self.windows):
                sources[row], tokens = self.windows.marked(n)
                windows[row, : len(tokens)], real[row, : len(tokens) - 1] = tokens, True
        arrays = inputs_and_targets(windows, self.layout.document_end)
        targets = arrays["targets"]
        arrays["input_ids"][~real], targets[~real] = 0, IGNORED_TARGET
        scored = targets >= 0
        if (scored != real).any():  # a prompt's tokens are routed too
            arrays["stats_mask"] = real
        sizes = (self.token_bytes[targets * scored] * scored).sum(-1)
        return _tensors({**arrays, "bytes": sizes, "source": sources})


class TrainingLoader:
    """Each iteration takes its batches anew from `batches`, so an epoch starts where the last one ended.

    Like ValidationBatches it is no DataLoader, since Lightning would share that out over the processes again.
    """

    def __init__(self, batches: Callable[[], IterableDataset], num_workers: int, pin_memory: bool) -> None:
        self.batches, self.num_workers, self.pin_memory = batches, num_workers, pin_memory

    def __iter__(self) -> Iterator[dict[str, Any]]:
        loader = DataLoader(
            self.batches(),
            batch_size=None,
            num_workers=self.num_workers,
            pin_memory=self.pin_memory,
            generator=torch.Generator(),  # leaves torch's global random state alone
            worker_init_fn=_start_worker,
        )
        if not (self.num_workers and hasattr(signal, "sigwaitinfo")):
            return map(_raise_error, loader)
        # torch starts threads in a worker before `_start_worker` runs. Only a mask from birth covers them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            return map(_raise_error, loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _raise_error(batch: dict[str, Any] | UserError) -> dict[str, Any]:
    if isinstance(batch, UserError):
        raise batch
    return batch


def _start_worker(_: int) -> None:
    """Ctrl-C and schedulers signal the whole process group. Workers must outlive the last checkpoint."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the parent's thread pool does not survive a fork
    for number in set(STOP_SIGNALS) - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo") and (parent := multiprocessing.parent_process()):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_told, args=[parent], daemon=True).start()


def _exit_when_told(parent: BaseProcess) -> None:
    """torch's own watch misses a parent that was killed while the worker was starting."""
    while parent.is_alive():
        if (told := signal.sigtimedwait([signal.SIGTERM], 1)) and told.si_pid == parent.pid:
            break
    os._exit(0)
