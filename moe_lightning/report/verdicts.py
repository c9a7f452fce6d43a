"""What the interval of a difference in loss says, in the same words for studies and forecasts."""

from collections.abc import Iterable, Sequence
from typing import Literal

from moe_lightning.report.numbers import format_interval
from moe_lightning.report.wording import join_names

Verdict = Literal["wins", "loses", "cannot tell"]


def verdict_of(interval: Sequence[float]) -> Verdict:
    """The interval is of our loss minus theirs, so below zero is better."""
    low, high = interval
    if high < 0:
        return "wins"
    if low > 0:
        return "loses"
    return "cannot tell"


def state_verdict(verdict: str, name: str, other: str) -> str:
    """The first words of the verdict's sentence."""
    if verdict == "wins":
        return f"{name} wins against {other}"
    if verdict == "loses":
        return f"{name} loses to {other}"
    return f"Cannot tell {name} from {other}"


def state_difference(mean: float, interval: Sequence[float], paired: bool = True, unit: str = "") -> str:
    pairing = "" if paired else ", unpaired"
    figure = f"{mean:+.4f} {unit}".rstrip()
    return f"{figure} (95% interval {format_interval(interval, '+.4f')}{pairing})"


def why_no_verdict_on_time(names: Iterable[str], batch_size: int, width: int) -> str:
    """For models whose steps leave the card idle. Either of the two sizes would fill it."""
    return (
        f"The steps of {join_names(names)} are so small that launching kernels sets their time, and the card "
        f"is mostly idle. A batch size of about {batch_size:,} would fill it, or a width of about {width:,}."
    )
