"""Reads a length of time, such as 90s, 10min or 2 hours."""

import re

SECONDS_IN = {
    "s": 1,
    "sec": 1,
    "second": 1,
    "min": 60,
    "minute": 60,
    "h": 3600,
    "hour": 3600,
    "d": 86400,
    "day": 86400,
}
LONGEST = 1e30


def parse_seconds(text: str) -> float | None:
    """None if the text is no length of time."""
    found = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?) *([a-z]+)", text.strip().lower())
    if found is None:
        return None
    unit = found[2]
    if len(unit) > 2:  # a plural, which "ms" is not
        unit = unit.removesuffix("s")
    seconds = float(found[1]) * SECONDS_IN.get(unit, 0)
    return seconds if 0 < seconds < LONGEST else None
