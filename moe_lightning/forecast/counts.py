"""Reads numbers as people and spreadsheets write them, and writes counts as people say them."""

import math
import re

SMALLEST_COUNT = 1000
LARGEST_COUNT = 1e18
SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
GROUP_SEPARATOR = re.compile(r"(?<=\d)[\s_'’](?=\d{3}(?!\d))")
GROUPED_BY_COMMAS = re.compile(r"[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?")
AMBIGUOUS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}\s*[kmbgt]", re.IGNORECASE)  # 1,400B is 1.4T or 1.4B


def parse_number(text: str, decimal_comma: bool = False) -> float:
    """As in 1234567, 1,234,567, 1.2e6 or 1.2M. Anything else gives NaN."""
    text = GROUP_SEPARATOR.sub("", text.removeprefix("'").removeprefix("+"))
    if decimal_comma:
        text = text.translate(str.maketrans(",.", ".,"))
    text = text.lower()
    suffix = text[-1:] if text[-1:] in SUFFIXES else ""
    digits = text.removesuffix(suffix).rstrip()
    if GROUPED_BY_COMMAS.fullmatch(digits):
        digits = digits.replace(",", "")
    return float(digits) * SUFFIXES[suffix] if re.fullmatch(NUMBER, digits) else math.nan


def parse_count(text: str, smallest: int = SMALLEST_COUNT) -> float:
    """With a decimal point if that gives a count in range, or else with a decimal comma, or else NaN."""
    if AMBIGUOUS_COMMA.fullmatch(text.lstrip("'+")):
        return math.nan
    for decimal_comma in (False, True):
        count = parse_number(text, decimal_comma)
        if smallest <= count <= LARGEST_COUNT:
            return count
    return math.nan


def format_about(count: float, digits: int = 2) -> str:
    """As in 5.6B or 30B, since a forecast knows no more digits."""
    count = float(f"{count:.{digits}g}")
    for suffix in "TBMk":
        if count >= (unit := SUFFIXES[suffix.lower()]):
            return f"{count / unit:g}{suffix}"
    return f"{count:g}"
