"""What a step of one config costs beside another's, from timings taken in turns."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from moe_lightning.errors import UserError
from moe_lightning.runs.atomic import write_text

FORMAT_VERSION = 1
CONFIDENCE = 0.95


class Price(NamedTuple):
    seconds: float  # of one step
    ratio: float  # to the reference's step
    interval: tuple[float, float]  # of the ratio
    rounds: int
    machine: dict[str, Any] | None = None


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The order statistics that hold the true median with 95% confidence, whatever the distribution."""
    ordered, count = sorted(values), len(values)
    outside = 0
    while sum(math.comb(count, k) for k in range(outside + 2)) <= (1 - CONFIDENCE) / 2 * 2**count:
        outside += 1
    return ordered[outside], ordered[-1 - outside]


def price(ours: Sequence[float], reference: Sequence[float]) -> Price:
    """From the seconds of a step in each round.

    Other work only ever slows a round, and may slow two models unequally, so the slower half is left out.
    The median ratio of the rest is safe from drift, and from what disturbed a single turn.
    """
    rounds = sorted(zip(ours, reference, strict=True), key=math.prod)
    quiet = rounds[: (len(rounds) + 1) // 2]
    ratios = [mine / theirs for mine, theirs in quiet]
    seconds = median(ratios) * median(theirs for _, theirs in quiet)
    return Price(seconds, median(ratios), median_interval(ratios), len(rounds))


def read_prices(file: Path) -> dict[str, Price]:
    if not file.exists():
        return {}
    try:
        stored = json.loads(file.read_text(encoding="utf-8"))
        version = stored["format_version"]
        prices = (
            {name: Price(**each) for name, each in stored["prices"].items()}
            if version == FORMAT_VERSION
            else {}
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{file} is damaged. Delete it, and the steps are timed again") from None
    if version != FORMAT_VERSION:
        raise UserError(f"{file} has format version {version}. Upgrade moe-lightning")
    return {
        name: each._replace(interval=(each.interval[0], each.interval[1])) for name, each in prices.items()
    }


def store_prices(file: Path, rounds: dict[str, list[float]], machine: dict[str, Any]) -> None:
    """The first of `rounds` is the reference, of which a file has one. A price that is stored stays."""
    stored: dict[str, Any] = {"format_version": FORMAT_VERSION, "prices": {}, "rounds": []}
    if file.exists():
        stored = json.loads(file.read_text(encoding="utf-8"))
    first, reference = next(iter(rounds.items()))
    for name, seconds in rounds.items():
        found = price(seconds, reference)._replace(machine=machine)
        if known := stored["prices"].get(first):  # so that all seconds in the file are of one clock
            found = found._replace(seconds=found.ratio * known["seconds"])
        stored["prices"].setdefault(name, found._asdict())
    stored["rounds"].append(rounds)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, json.dumps(stored, indent=1) + "\n")
