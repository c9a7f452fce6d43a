"""Tokenises by characters before the alphabet is known, so that finding it needs no extra pass."""

import sys
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from moe_lightning.data.tokenize.tokenizers import code_points

LONG_TEXT = 512  # characters


class GrowingAlphabet:
    """Numbers the characters from 1, as they first appear."""

    eot_id = 0

    def __init__(self) -> None:
        self.characters = ""
        self._ids = np.zeros(sys.maxunicode + 1, np.uint8)  # of each code point, and 0 for a new one

    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.fromiter(map(len, texts), np.int64)
        if lengths.sum() < LONG_TEXT * len(texts):
            return self._encode("".join(texts)), lengths
        # ASCII is several times as fast, so one other character must not slow all of the texts.
        ids = [self._encode("".join(group)) for _, group in groupby(texts, str.isascii)]
        return np.concatenate([np.empty(0, np.uint8), *ids]), lengths

    def _encode(self, text: str) -> np.ndarray:
        codes = code_points(text)
        ids = self._look_up(codes)
        if not ids.all():
            self._add(list(dict.fromkeys(codes[ids == 0].tolist())))
            ids = self._look_up(codes)
        return ids

    def _look_up(self, codes: np.ndarray) -> np.ndarray:
        if codes.itemsize == 1 and self._ids.itemsize == 1:  # this is twice as fast as `take`
            table = self._ids[:256].tobytes()
            return np.frombuffer(bytearray(codes.data).translate(table), np.uint8)
        return self._ids.take(codes)

    def _add(self, codes: list[int]) -> None:
        first_id = len(self.characters) + 1
        self.characters += "".join(map(chr, codes))
        dtype = np.min_scalar_type(len(self.characters)).newbyteorder("<")
        self._ids = self._ids.astype(dtype, copy=False)
        self._ids[codes] = np.arange(first_id, first_id + len(codes))

    @property
    def token_bytes(self) -> np.ndarray:
        sizes = [len(character.encode()) for character in self.characters]
        return np.array([0, *sizes])
