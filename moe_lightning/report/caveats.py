"""What a caveat is, and those that studies and forecasts both give.

The others are in `study/caveats.py` and `forecast/caveats.py`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from moe_lightning.analysis.health import UNCHECKED
from moe_lightning.report.sections import Section
from moe_lightning.report.wording import join_names

Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Caveat:
    """A reason to trust a verdict less."""

    text: str
    decisive: bool = False  # it can undo a verdict, so a study repeats it next to the verdict


class CaveatChecks(Generic[Subject]):
    """A decorator that collects functions, each of which yields a caveat where it applies to a subject."""

    def __init__(self) -> None:
        self._checks: list[Callable[[Subject], Iterator[Caveat]]] = []

    def __call__(self, check: Callable[[Subject], Iterator[Caveat]]) -> Callable[[Subject], Iterator[Caveat]]:
        self._checks.append(check)
        return check

    def caveats_of(self, subject: Subject) -> list[Caveat]:
        return [caveat for check in self._checks for caveat in check(subject)]


def data_leaks(how: str) -> Caveat:
    return Caveat(f"The data leaks: {how}. That favours the model that memorises more.", decisive=True)


def causality_unchecked(name: str) -> Caveat:
    return Caveat(f"In {name}, {UNCHECKED}.", decisive=True)


def fast_paths_bypassed(name: str, reasons: Mapping[str, str]) -> Caveat:
    """`reasons` are by method, as in a run's summary."""
    methods = join_names(f"{method} ({reason})" for method, reason in reasons.items())
    return Caveat(
        f"{name} ran without the fast path of {methods}. That may have slowed its steps, "
        "which counts against it on time.",
        decisive=True,
    )


def caveat_sections(texts: Sequence[str], highlighted: bool = False) -> list[Section]:
    """One section, or none if there are no caveats."""
    return [Section("Caveats", points=list(texts), highlighted=highlighted)] if texts else []
