"""Lists and plurals in a report's sentences."""

from collections.abc import Iterable


def join_names(names: Iterable[str]) -> str:
    """As in "a, b and c"."""
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last


def counted(count: int, noun: str) -> str:
    """As in "1 seed" and "3 seeds"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
