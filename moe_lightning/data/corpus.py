"""The interface of a corpus. `store` tokenises it once into the cache, and `stream` while training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from moe_lightning.data.previews import Preview
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.data.windows import Tokens, ValidationWindows
from moe_lightning.errors import UserError

Cursor = TypeVar("Cursor")
Gather = Callable[[Any], list[Any]]  # takes this process's value, and returns those of all processes


@dataclass(frozen=True)
class Layout:
    """How windows are ordered, put into batches, and shared among processes and their loader workers."""

    batch_size: int
    context_length: int
    seed: int
    rank: int
    world_size: int
    num_workers: int
    shuffle_buffer: int | None
    document_end: int | None  # the end-of-text id, if batches have `document_ids`

    @property
    def loaders_per_process(self) -> int:
        return max(self.num_workers, 1)

    def windows_of(self, batch: int) -> range:
        """The numbers of the windows in a batch of this process."""
        first = (batch * self.world_size + self.rank) * self.batch_size
        return range(first, first + self.batch_size)


class CorpusSource(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def share(self) -> float: ...

    @property
    def validation(self) -> Tokens: ...


class Corpus(ABC, Generic[Cursor]):
    """Tokens to train and validate on. A cursor says where a process's next training batch starts.

    Neither a corpus nor a cursor ever changes, so both can be sent to a loader's workers.
    """

    tokenizer: Tokenizer
    sources: Sequence[CorpusSource]
    previews: list[Preview]  # of each source
    leak: str | None  # how validation text gets into training, if it does
    data_sha256: str | None = None  # these two are known only if the whole text has been read
    train_tokens: int | None = None

    def validation_windows(self, context_length: int, limit: int | None) -> ValidationWindows:
        tokens = [source.validation for source in self.sources]
        shares = [source.share for source in self.sources]
        return ValidationWindows(tokens, shares, context_length, limit)

    def check_validation(self, context_length: int, limit: int | None) -> None:
        """Refuses a source that has nothing to score."""
        for source in self.sources:
            if len(source.validation) < 2:
                raise UserError(f"{source.name} has fewer than 2 tokens to validate on. Use more text")
        unscored = self.validation_windows(context_length, limit).source_without_targets()
        if unscored is not None:
            raise UserError(
                f"the validation windows of {self.sources[unscored].name} hold no answer to score. "
                "Raise data.val_tokens or data.val_fraction, or set data.loss_on to all"
            )

    @abstractmethod
    def check_length(self, context_length: int) -> None:
        """Refuses a source whose training part does not fill a window."""

    @abstractmethod
    def check_loaders(self, layout: Layout) -> None:
        """Refuses a source that is too small to give every loader of every process something to read."""

    @abstractmethod
    def first_cursor(self, layout: Layout) -> Cursor:
        """Where a new run starts."""

    @abstractmethod
    def batches(self, cursor: Cursor, layout: Layout, worker: int) -> Iterator[tuple[np.ndarray, str | None]]:
        """One worker's endless batches of [batch_size, context_length + 1] tokens.

        Each comes with the update that `advance` needs to move past it, if it needs one.
        """

    @abstractmethod
    def advance(self, cursor: Cursor, layout: Layout, update: str | None) -> Cursor:
        """The cursor after one more batch."""

    @abstractmethod
    def save_cursor(self, cursor: Cursor, layout: Layout, gather: Gather) -> dict[str, Any]:
        """The cursors of all processes as plain data, for a checkpoint. All processes must call it."""

    @abstractmethod
    def check_saved(self, saved: dict[str, Any], layout: Layout) -> None:
        """Refuses saved cursors that would be wrong for these files and settings."""

    @abstractmethod
    def load_cursor(self, saved: dict[str, Any], layout: Layout) -> Cursor:
        """This process's cursor. It is asked for only once the number of processes is known."""
