"""The answer to "Is the router just a hash?" in words, for the page and the terminal alike."""

import math
from collections.abc import Iterable

from moe_lightning.analysis.results import Analysis, ByToken, Figure, Increase

NEARLY_ALL = 0.9  # a table that avoids this share of the cost of shuffled routes is nearly the router


def hash_answer(analysis: Analysis) -> list[str]:
    """The verdict, and then what supports and limits it. Empty if no table was tried."""
    found = analysis.by_token
    if found is None:
        return []
    shuffling = _cost_of_shuffling(analysis)
    sentences = [_verdict(found, shuffling)]
    if shuffling is not None:
        sentences.append(f"For scale, routes shuffled among tokens change it by {shuffling:+.4f}.")
    if layers := [layer for layer in found.explained if layer is not None]:
        sentences.append(
            f"The token alone explains {_span(layer.value for layer in layers)} of a layer's choices, "
            f"where chance would explain {_span(layer.chance for layer in layers)}."
        )
    sentences.append(
        "With the first token of each window left to the routers, the change is "
        f"{_with_interval(found.increase_but_first)}."
    )
    if found.unseen_tokens:
        sentences.append(
            f"The table's text lacks {found.unseen_tokens:,} of the {found.routed_tokens:,} tokens that it "
            "routed, so their routes are guesses. With those left to the routers too, the change is "
            f"{_with_interval(found.increase_but_first_and_unseen)}."
        )
    return sentences


def _cost_of_shuffling(analysis: Analysis) -> float | None:
    learned = analysis.interventions["learned"]
    shuffled = analysis.interventions.get("shuffled")
    return None if learned is None or shuffled is None else shuffled - learned


def _verdict(found: ByToken, shuffling: float | None) -> str:
    low, high = found.increase.interval
    if found.increase.mean is None:
        return "Cannot tell: a loss is not finite."
    if found.increase.mean == 0 and all(layer is not None and layer.value == 1 for layer in found.explained):
        return "Yes: a fixed table on the token makes every choice that the routers make, at the same loss."
    change = f"a fixed table on the token changes the loss by {_with_interval(found.increase)}"
    if low is None or high is None:
        return f"Cannot tell from one window: {change}."
    small = -math.inf if shuffling is None else (1 - NEARLY_ALL) * shuffling
    if high < 0:
        return f"The routers do worse: {change}."
    if high <= small:
        return f"Nearly: {change}."
    if low <= 0:
        return f"Cannot tell from this text: {change}."
    word = "Not quite" if found.increase.mean <= small else "No"
    if (found.increase_but_first_and_unseen.interval[0] or 0) <= 0:
        unseen = ", and to tokens that the table has not seen" if found.unseen_tokens else ""
        return f"{word}: {change}. But that may all be due to the first token of each window{unseen}."
    return f"{word}: {change}."


def _with_interval(increase: Increase) -> str:
    low, high = increase.interval
    if increase.mean is None:
        return "not finite"
    if low is None or high is None:
        return f"{increase.mean:+.4f} nats"
    return f"{increase.mean:+.4f} nats (95% interval {low:+.4f} to {high:+.4f})"


def _span(shares: Iterable[Figure]) -> str:
    """As in "62% to 91%". Only a share of 1 is written as 100%."""
    percentages = [
        100 if share == 1 else min(99, round(100 * share)) for share in shares if share is not None
    ]
    low = min(percentages, default=0)
    high = max(percentages, default=0)
    return f"{low}%" if low == high else f"{low}% to {high}%"
