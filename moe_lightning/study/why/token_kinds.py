"""Sorts the tokens that validation scored: frequent or rare, and seen earlier in their window or not."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from moe_lightning.data.datamodule import CorpusDataModule

FREQUENT_SHARE = 0.5  # the frequent tokens are the fewest that make up this much of the training text
MAX_COUNTED_TOKENS = 2**20

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class ScoredTokens:
    """Each array has an entry for each scored token, in the order of validation."""

    ids: np.ndarray
    is_frequent: np.ndarray
    is_seen: np.ndarray
    frequent_ids: int
    frequent_share: float
    counted_tokens: int


def sort_tokens(data: CorpusDataModule, scored_tokens: int, trained_tokens: int) -> ScoredTokens:
    """Frequencies are counted on training batches, so they follow the mix, and only a chat's answers."""
    training = first_batches(data.train_dataloader(), min(trained_tokens, MAX_COUNTED_TOKENS))
    trained_ids = np.concatenate([scored_ids(batch) for batch in training])
    counts = np.bincount(trained_ids)
    frequent = frequent_ids(counts)

    validation = list(first_batches(data.val_dataloader(), scored_tokens))
    ids = np.concatenate([scored_ids(batch) for batch in validation])
    return ScoredTokens(
        ids=ids,
        is_frequent=np.isin(ids, frequent),
        is_seen=np.concatenate([seen_earlier(batch) for batch in validation]),
        frequent_ids=len(frequent),
        frequent_share=float(counts[frequent].sum() / counts.sum()),
        counted_tokens=len(trained_ids),
    )


def first_batches(batches: Iterable[Batch], tokens: int) -> Iterator[Batch]:
    """Until they have that many scored tokens. `trainer.limit_val_batches` may cut validation short."""
    for batch in batches:
        yield batch
        tokens -= len(scored_ids(batch))
        if tokens <= 0:
            return


def scored_ids(batch: Batch) -> np.ndarray:
    targets = batch["targets"]
    return targets[targets >= 0].numpy()


def frequent_ids(counts: np.ndarray) -> np.ndarray:
    commonest_first = np.argsort(-counts, kind="stable")
    covered = counts[commonest_first].cumsum()
    return commonest_first[: np.searchsorted(covered, FREQUENT_SHARE * covered[-1]) + 1]


def seen_earlier(batch: Batch) -> np.ndarray:
    """For each scored token, whether the model could see another like it when it had to predict it.

    Under a document mask, the model sees only the token's own document.
    """
    inputs = batch["input_ids"]
    documents = batch.get("document_ids", inputs.new_zeros(inputs.shape))
    found = []
    for row in zip(inputs.tolist(), batch["targets"].tolist(), documents.tolist(), strict=True):
        visible = set()
        for token, target, document in zip(*row, strict=True):
            visible.add((document, token))
            if target >= 0:
                found.append((document, target) in visible)
    return np.array(found, bool)
