"""Where a store's training text holds most of a sample, its own or another's, it must leave that text out."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from moe_lightning.data.cache import cached, entry_folder
from moe_lightning.data.held_out.excerpts import ValidationText, bytes_to_compare
from moe_lightning.data.held_out.exclusion import EXCLUDED_BYTES, MOST_LOST, Exclusion, is_crowded_out
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.store.index import Selection
from moe_lightning.data.store.sides import Excluded
from moe_lightning.data.store.validation import HeldOut, selection_key


def own_sample_if_crowded_out(trained: Selection, sample: HeldOut) -> Excluded | None:
    """A source's sample, if its own training text has most of that too."""
    # What is trained on must not depend on `val_tokens`. With its default, the cache saves a second search.
    if sample.scored([trained], bytes_to_compare(DataSettings.val_tokens, 1.0)).left_out <= MOST_LOST:
        return None
    return Excluded(selection_key(trained), lambda: Exclusion(list(sample.texts(EXCLUDED_BYTES)), {}))


def excluded_from_each(
    trained: Sequence[Selection], samples: Mapping[int, HeldOut], without_own: Collection[int]
) -> dict[int, Excluded]:
    """What a source must not train on, by its number. In most mixes there is nothing.

    The sources in `without_own` have given up the copies of their own samples, and must go on doing so.
    """
    if len(trained) == 1 or not samples:
        return {}

    def scored_alone(number: int) -> list[ValidationText]:
        return [text.without_shared([trained[number]]) for text in samples[number].texts(EXCLUDED_BYTES)]

    def find_copies(_: Path) -> dict[str, Any]:
        owners: list[list[int]] = [[] for _ in trained]  # whose samples each source holds
        for number in samples:
            texts = scored_alone(number)
            if not is_crowded_out(texts, [text.without_shared(trained) for text in texts]):
                continue
            for other, own in enumerate(trained):
                if any(text.without_shared([own]).scored_bytes < text.scored_bytes for text in texts):
                    owners[other].append(number)
        for number in without_own:
            if owners[number] and number not in owners[number]:
                owners[number].append(number)
        return {"owners": owners}

    def read(numbers: list[int]) -> Exclusion:
        return Exclusion([text for number in numbers for text in scored_alone(number)], {})

    key = [[selection_key(each) for each in trained], list(samples)]
    owners = cached(entry_folder("mix", key), find_copies)["owners"]
    return {
        other: Excluded([selection_key(trained[number]) for number in numbers], partial(read, numbers))
        for other, numbers in enumerate(owners)
        if numbers
    }
