"""The one rule for which validation losses compare, and the unit in which they do.

Two runs compare if they scored the very same tokens, or all of the same held-out text. Studies, ladders,
`compare --runs` and `runs` all ask here. Only records are read, so this needs no torch.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, Literal

from moe_lightning.runs.record import Identity, RunRecord, differences

Unit = Literal["nats per token", "bits per byte"]
NATS_PER_TOKEN: Final = "nats per token"
BITS_PER_BYTE: Final = "bits per byte"
SUMMARY_KEYS = {NATS_PER_TOKEN: "val_loss", BITS_PER_BYTE: "val_bits_per_byte"}

UNKNOWN_TEXT = "nothing shows which text one of them is scored on"
OTHER_TEXT = "they are scored on other held-out text"
PART_OF_THE_TEXT = "they are scored on other validation tokens, and not on all of one held-out text"


def why_not_comparable(first: RunRecord, second: RunRecord) -> str | None:
    """Why the validation losses of the two do not compare, or None if they do."""
    for record in (first, second):
        if record.scoring.val_sha256 is None and record.training.data_sha256 is None:
            return UNKNOWN_TEXT
    if unit_of([first, second]) == NATS_PER_TOKEN and not differences(first, second, Identity.SCORING):
        return None
    texts = {first.scoring.whole_text, second.scoring.whole_text}
    if None in texts:
        return PART_OF_THE_TEXT
    return OTHER_TEXT if len(texts) > 1 else None


def unit_of(records: Iterable[RunRecord]) -> Unit:
    """A loss for each token means nothing between tokenizers."""
    tokenizers = {record.model.tokenizer_sha256 for record in records} - {None}
    return BITS_PER_BYTE if len(tokenizers) > 1 else NATS_PER_TOKEN


def loss_in(unit: Unit, summary: Mapping[str, Any] | None) -> float | None:
    """A run's last validation loss, or None if it has none."""
    return None if summary is None else summary.get(SUMMARY_KEYS[unit])


def comparable_groups(records: Sequence[RunRecord]) -> list[list[int]]:
    """The records' positions, in groups whose losses all compare with each other."""

    def compares(group: list[RunRecord], record: RunRecord) -> bool:
        return not any(why_not_comparable(member, record) for member in group)

    return _grouped(records, compares)


def seed_groups(records: Sequence[RunRecord]) -> list[list[int]]:
    """The records' positions, in groups that differ in nothing but their seeds."""

    def is_same_recipe(group: list[RunRecord], record: RunRecord) -> bool:
        first = group[0]
        is_alike = (first.config.arch, first.config.model.optim) == (
            record.config.arch,
            record.config.model.optim,
        )
        return is_alike and not first.recipe_differences(record)  # the first test only saves time

    return _grouped(records, is_same_recipe)


def _grouped(
    records: Sequence[RunRecord], belongs: Callable[[list[RunRecord], RunRecord], bool]
) -> list[list[int]]:
    groups: list[list[int]] = []
    for position, record in enumerate(records):
        own = next((group for group in groups if belongs([records[each] for each in group], record)), None)
        if own is None:
            groups.append([position])
        else:
            own.append(position)
    return groups
