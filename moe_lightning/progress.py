"""How long work lets its caller show a progress bar."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Progress(Protocol):
    def __call__(self, items: Iterable[T], description: str) -> Iterable[T]:
        """Iterate over `items`, and perhaps show how far that has come."""


def no_progress(items: Iterable[T], description: str) -> Iterable[T]:
    return items
