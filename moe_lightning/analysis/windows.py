"""The fixed windows of text on which a model is analysed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from moe_lightning.data.tokenize.marks import IGNORED_TARGET, inputs_and_targets
from moe_lightning.data.windows import ValidationWindows

PADDING = IGNORED_TARGET
TOKENS_PER_BATCH = 2048  # fixed, so that no result depends on the run's batch size


def evenly(count: int, wanted: int) -> Tensor:
    """At most `wanted` indices, spread over range(count)."""
    wanted = min(count, wanted)
    return torch.arange(wanted) * count // wanted


def padded(rows: Sequence[Sequence[int] | np.ndarray]) -> Tensor:
    tensors = [torch.from_numpy(np.array(row, np.int64)) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=PADDING)


def longest_window(validation: ValidationWindows) -> int:
    return int(validation.spans[:, 2].max())


class Windows(NamedTuple):
    """Rows of tokens, padded at the right, where causality hides the padding."""

    input_ids: Tensor  # [windows, time], negative where padded
    targets: Tensor | None = None  # [windows, time], negative where not scored
    sources: Tensor | None = None  # [windows]
    document_ids: Tensor | None = None  # [windows, time]
    numbers: Tensor | None = None  # [windows]: the place of each among all validation windows

    @classmethod
    def spread_over(
        cls, validation: ValidationWindows, tokens: int | None = None, document_end: int | None = None
    ) -> "Windows":
        """All of a validation set, or whole windows from all over it that come to about `tokens`."""
        count = len(validation)
        wanted = count if tokens is None else math.ceil(tokens / longest_window(validation))
        numbers = evenly(count, wanted)
        sources = []
        rows = []
        for index in numbers.tolist():
            source, marked = validation.marked(index)
            sources.append(source)
            rows.append(inputs_and_targets(marked, document_end))
        fields = {name: padded([row[name] for row in rows]) for name in rows[0]}
        return cls(**fields, sources=torch.tensor(sources), numbers=numbers)

    @property
    def mask(self) -> Tensor:
        return self.input_ids >= 0

    @property
    def token_ids(self) -> Tensor:
        """[tokens], in the order of a Recording."""
        return self.input_ids[self.mask]

    @property
    def tokens(self) -> int:
        """How many the model reads and routes."""
        return int(self.mask.sum())

    @property
    def scored_tokens(self) -> int:
        """How many a loss is the mean of. A chat's questions, for one, are read but not scored."""
        return 0 if self.targets is None else int((self.targets >= 0).sum())

    @property
    def is_first(self) -> Tensor:
        """[tokens]: whether a token sees none before it, since it begins a window or a masked document."""
        is_first = torch.zeros_like(self.mask)
        is_first[:, 0] = True
        if self.document_ids is not None:
            is_first[:, 1:] = self.document_ids.diff() != 0
        return is_first[self.mask]

    def for_each_token(self, values: Tensor) -> Tensor:
        """[windows] -> [tokens]"""
        return values[:, None].expand_as(self.input_ids)[self.mask]

    def batches(self) -> list["Windows"]:
        rows = max(1, TOKENS_PER_BATCH // self.input_ids.shape[1])
        return [
            Windows._make(None if field is None else field[start : start + rows] for field in self)
            for start in range(0, len(self.input_ids), rows)
        ]

    def to(self, device: torch.device) -> "Windows":
        return Windows._make(None if field is None else field.to(device) for field in self)
