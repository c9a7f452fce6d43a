"""Where one source of a mix holds most of another's sample, its store must leave that text out."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from moe_lightning.data.cache import cached, entry_folder
from moe_lightning.data.held_out.excerpts import ValidationText
from moe_lightning.data.held_out.exclusion import EXCLUDED_BYTES, Exclusion, is_crowded_out
from moe_lightning.data.store.index import Selection
from moe_lightning.data.store.sides import Excluded
from moe_lightning.data.store.validation import HeldOut, selection_key


def excluded_from_each(trained: Sequence[Selection], samples: Mapping[int, HeldOut]) -> dict[int, Excluded]:
    """What a source must not train on, by its number. In most mixes there is nothing."""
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
