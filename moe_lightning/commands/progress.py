"""A progress bar on standard error, if that is a terminal."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


def with_progress(items: Iterable[T], description: str) -> Iterable[T]:
    console = Console(stderr=True)
    return track(items, description, console=console, transient=True, disable=not console.is_terminal)
