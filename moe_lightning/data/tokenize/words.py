"""Encodes ASCII text for a byte-level BPE word by word, so that a word that recurs is encoded only once.

The ids are the library's own. It spends most of its time on tracking offsets, for every word anew.
"""

import json
import os
import re
from collections.abc import Sequence
from itertools import chain

import numpy as np
from tokenizers import Tokenizer as Backend
from tokenizers import models

# GPT-2's pattern, by which ByteLevel cuts a text into words, for ASCII alone. No token spans two words.
WORD = re.compile(r"'(?:s|t|re|ve|m|ll|d)| ?[A-Za-z]+| ?[0-9]+| ?[^\sA-Za-z0-9]+|\s+(?!\S)|\s+", re.ASCII)
MOST_WORDS_KEPT = 200_000
MOST_CORES = 4  # this runs on one core, and on more than this many the library is faster


def can_encode_by_words(backend: Backend) -> bool:
    """Whether the ids of a text are those of its words, one after another."""
    if backend.normalizer is not None or backend.pre_tokenizer is None:
        return False
    cutting = json.loads(backend.pre_tokenizer.__getstate__())
    added = backend.get_added_tokens_decoder().values()
    return (
        cutting["type"] == "ByteLevel"
        and cutting["use_regex"]
        and not cutting["add_prefix_space"]
        and isinstance(backend.model, models.BPE)
        and not backend.model.dropout
        and backend.model.unk_token is None
        and backend.encode_special_tokens
        and all(token.special for token in added)
    )


def has_few_cores() -> bool:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cores <= MOST_CORES


class WordEncoder:
    def __init__(self, backend: Backend, dtype: np.dtype) -> None:
        self.backend = backend
        self.dtype = np.dtype(dtype)
        self._ids_of: dict[str, bytes] = {}  # as bytes, which are the fastest to join

    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts, and how many belong to each."""
        if len(self._ids_of) > MOST_WORDS_KEPT:
            self._ids_of = {}
        ids_of = self._ids_of
        words = [WORD.findall(text) if text.isascii() else [] for text in texts]
        new = list(set(chain.from_iterable(words)).difference(ids_of))
        ids_of.update(zip(new, self._encode_whole(new), strict=True))
        others = iter(self._encode_whole([text for text in texts if not text.isascii()]))
        encoded = [
            b"".join(map(ids_of.__getitem__, own)) if text.isascii() else next(others)
            for text, own in zip(texts, words, strict=True)
        ]
        lengths = np.fromiter(map(len, encoded), np.int64) // self.dtype.itemsize
        return np.frombuffer(bytearray().join(encoded), self.dtype), lengths

    def _encode_whole(self, texts: list[str]) -> list[bytes]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, self.dtype).tobytes() for each in encodings]
