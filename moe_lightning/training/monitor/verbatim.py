"""Keeps text from being read as Markdown, in TensorBoard and in reports."""

import re


def verbatim(text: str) -> str:
    """Markdown that shows `text` as it is: a fenced block whose fence is longer than any inside it."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}\n{text}\n{fence}"
