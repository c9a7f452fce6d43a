"""Reads numbers as people and spreadsheets write them."""

import math
import re

SMALLEST_COUNT = 1000
LARGEST_COUNT = 1e18
SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
GROUP_SEPARATOR = re.compile(r"(?<=\d)[\s_'’](?=\d{3}(?!\d))")
GROUPED_BY_COMMAS = re.compile(r"[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?")


def parse_number(text: str, decimal_comma: bool = False) -> float:
    """As in 1234567, 1,234,567, 1.2e6 or 1.2M. Anything else gives NaN."""
    text = GROUP_SEPARATOR.sub("", text.removeprefix("'").removeprefix("+"))
    if decimal_comma:
        text = text.translate(str.maketrans(",.", ".,"))
    if GROUPED_BY_COMMAS.fullmatch(text):
        text = text.replace(",", "")
    found = re.fullmatch(rf"({NUMBER})\s*([kmbgt]?)", text.lower())
    return float(found[1]) * SUFFIXES[found[2]] if found else math.nan


def parse_count(text: str, smallest: int = SMALLEST_COUNT) -> float:
    """With a decimal point if that gives a count in range, or else with a decimal comma, or else NaN."""
    for decimal_comma in (False, True):
        count = parse_number(text, decimal_comma)
        if smallest <= count <= LARGEST_COUNT:
            return count
    return math.nan
