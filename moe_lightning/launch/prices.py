"""The price of a step: how long one config's step takes beside a reference's, and the file that keeps it."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from moe_lightning.errors import UserError
from moe_lightning.launch.timer import faster_half, median_interval, median_ratio, ratios_by_round
from moe_lightning.runs.atomic import write_text

FORMAT_VERSION = 1


class Price(NamedTuple):
    seconds: float  # of one step
    ratio: float  # to the reference's step
    interval: tuple[float, float]  # the 95% confidence interval of the ratio
    rounds: int
    machine: dict[str, Any] | None = None


def price(seconds: Sequence[float], reference: Sequence[float]) -> Price:
    """The price of a step, from its seconds and the reference's in each round."""
    rounds = len(seconds)
    seconds, reference = faster_half(seconds, reference)
    ratio = median_ratio(seconds, reference)
    return Price(
        seconds=ratio * median(reference),
        ratio=ratio,
        interval=median_interval(ratios_by_round(seconds, reference)),
        rounds=rounds,
    )


def read_prices(file: Path) -> dict[str, Price]:
    """The prices in `file` by name, or none if there is no such file yet."""
    if not file.exists():
        return {}
    try:
        stored = json.loads(file.read_text(encoding="utf-8"))
        version = stored["format_version"]
        if version == FORMAT_VERSION:
            return {name: _price_from_json(fields) for name, fields in stored["prices"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{file} is damaged. Delete it, and the steps will be timed again") from None
    raise UserError(f"{file} has format version {version}. Upgrade moe-lightning")


def _price_from_json(fields: dict[str, Any]) -> Price:
    low, high = fields["interval"]
    return Price(**fields)._replace(interval=(low, high))


def store_prices(file: Path, rounds: dict[str, list[float]], machine: dict[str, Any]) -> None:
    """Add prices to `file`, from each run's seconds in each round. A price that is already there is kept.

    The first run in `rounds` is the reference, which must be the same for the whole file.
    """
    stored: dict[str, Any] = {"format_version": FORMAT_VERSION, "prices": {}, "rounds": []}
    if file.exists():
        stored = json.loads(file.read_text(encoding="utf-8"))
    prices = stored["prices"]
    reference = next(iter(rounds))
    for name, seconds in rounds.items():
        if name in prices:
            continue
        measured = price(seconds, rounds[reference])._replace(machine=machine)
        if reference in prices:
            # The machine may have been faster or slower when the reference was first timed.
            measured = measured._replace(seconds=measured.ratio * prices[reference]["seconds"])
        prices[name] = measured._asdict()
    stored["rounds"].append(rounds)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, json.dumps(stored, indent=1) + "\n")
