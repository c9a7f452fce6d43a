"""Turns windows into batches of tensors, and runs the loader's workers."""

import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from moe_lightning.data.corpus import Corpus, Layout
from moe_lightning.data.tokenize.marks import IGNORED_TARGET, PADDING, inputs_and_targets
from moe_lightning.data.windows import ValidationWindows
from moe_lightning.errors import UserError
from moe_lightning.signals import STOP_SIGNALS, exit_with_parent

KNOWS_SIGNAL_SENDER = hasattr(signal, "sigwaitinfo")  # macOS and Windows do not


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


@dataclass
class TrainingBatches(IterableDataset):
    """Endless batches, from `cursor` on.

    Workers read ahead, and only the training loop knows which batches it has used. So a batch carries the
    update of the cursor with it, under "cursor", if its corpus needs one.
    """

    corpus: Corpus[Any]
    cursor: Any
    layout: Layout

    def __iter__(self) -> Iterator[dict[str, Any] | UserError]:
        worker = get_worker_info()
        worker_id = 0 if worker is None else worker.id
        try:
            for windows, update in self.corpus.batches(self.cursor, self.layout, worker_id):
                arrays = inputs_and_targets(windows, self.layout.document_end)
                if self.layout.is_padded:
                    arrays["stats_mask"] = windows[:, :-1] & PADDING == 0
                batch: dict[str, Any] = _tensors(arrays)
                if update is not None:
                    batch["cursor"] = update
                yield batch
        except UserError as error:
            yield error  # if a worker raised it, it would arrive with a traceback in its message


@dataclass
class ValidationBatches:
    """Every process gets as many batches, because a forward pass under FSDP waits for all processes."""

    windows: ValidationWindows
    layout: Layout
    token_bytes: np.ndarray

    def __len__(self) -> int:
        return math.ceil(len(self.windows) / (self.layout.batch_size * self.layout.world_size))

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        return map(self._batch, range(len(self)))

    def _batch(self, number: int) -> dict[str, torch.Tensor]:
        own = [
            self.windows.marked(each) for each in self.layout.windows_of(number) if each < len(self.windows)
        ]
        rows = self.layout.batch_size
        length = self.layout.context_length
        if self.layout.is_padded:  # a few short records must not cost a whole batch of a long context
            rows = max(len(own), 1)
            length = max((len(tokens) - 1 for _, tokens in own), default=1)
        windows = np.zeros((rows, length + 1), np.int64)
        sources = np.zeros(rows, np.int64)
        is_real = np.zeros((rows, length), bool)  # the rest is padding
        for row, (source, tokens) in enumerate(own):
            sources[row] = source
            windows[row, : len(tokens)] = tokens
            is_real[row, : len(tokens) - 1] = True

        batch = inputs_and_targets(windows, self.layout.document_end)
        batch["input_ids"][~is_real] = 0
        batch["targets"][~is_real] = IGNORED_TARGET
        is_scored = batch["targets"] != IGNORED_TARGET
        if (is_scored != is_real).any():  # a prompt's tokens are not scored, but they are routed
            batch["stats_mask"] = is_real
        target_bytes = np.zeros((rows, length), np.int64)
        target_bytes[is_scored] = self.token_bytes[batch["targets"][is_scored]]
        return _tensors({**batch, "bytes": target_bytes.sum(-1), "source": sources})


@dataclass(eq=False)
class TrainingLoader:
    """Each iteration asks `batches` anew, so that an epoch starts where the last one ended.

    Like ValidationBatches it is no DataLoader, since Lightning would share that out over the processes again.
    """

    batches: Callable[[], IterableDataset]
    num_workers: int
    pin_memory: bool

    def __iter__(self) -> Iterator[dict[str, Any]]:
        loader = DataLoader(
            self.batches(),
            batch_size=None,
            num_workers=self.num_workers,
            pin_memory=self.pin_memory,
            generator=torch.Generator(),  # this leaves torch's global random state alone
            worker_init_fn=_start_worker,
        )
        if self.num_workers == 0 or not KNOWS_SIGNAL_SENDER:
            return map(_raise_if_error, loader)
        # torch starts threads in a worker before `_start_worker` runs, and they must not take SIGTERM. So it
        # is blocked here while the workers start, and they inherit that.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            return map(_raise_if_error, loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _raise_if_error(batch: dict[str, Any] | UserError) -> dict[str, Any]:
    if isinstance(batch, UserError):
        raise batch
    return batch


def _start_worker(_: int) -> None:
    """Ctrl-C and schedulers signal the whole process group, but workers must outlive the last checkpoint."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the parent's thread pool does not survive a fork
    for number in set(STOP_SIGNALS) - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    if parent is None or parent.pid is None:
        return
    if KNOWS_SIGNAL_SENDER:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_sigterm_from, args=[parent.pid], daemon=True).start()
    exit_with_parent(parent.pid)  # torch's own watch misses a parent that died while the worker was starting


def _exit_on_sigterm_from(pid: int) -> None:
    while True:
        if signal.sigwaitinfo([signal.SIGTERM]).si_pid == pid:
            os._exit(0)
