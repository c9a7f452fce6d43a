"""How reports write numbers."""

import json
from collections.abc import Sequence
from typing import Any

SUFFIXES = {"G": 1e9, "M": 1e6, "k": 1e3}


def format_optional(value: float | None, pattern: str) -> str | None:
    """A table's cell for a figure that may not exist."""
    return None if value is None else pattern.format(value)


def format_count(count: float) -> str:
    """Four digits and a suffix, as in 2.048M."""
    for suffix, unit in SUFFIXES.items():
        if count >= unit:
            return f"{count / unit:.4g}{suffix}"
    return f"{count:.4g}"


def format_ratio(ratio: float) -> str:
    """About three digits, and never an exponent for a large ratio."""
    return f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}"


def format_interval(interval: Sequence[float], pattern: str = ".4f") -> str:
    low, high = interval
    return f"{low:{pattern}} to {high:{pattern}}"


def format_setting(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds:.1g} s"
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"
