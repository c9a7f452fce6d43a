"""Encoding word by word gives the ids that the library gives, or is not used."""

import random
from pathlib import Path

import numpy as np
import pytest
from tokenizers import normalizers, pre_tokenizers

from moe_lightning.data.tokenize import words
from moe_lightning.data.tokenize.tokenizers import train_bpe

PARTS = [*map(chr, range(128)), *["'s", "'re", "'ll", "'S", "'", " ", "  ", "\n", "\n\n", "ab", "12"] * 12]


@pytest.fixture(scope="module")
def texts():
    rng = random.Random(0)
    drawn = ["".join(rng.choices(PARTS, k=rng.randrange(30))) for _ in range(2000)]
    return [*drawn, "é it's\u00a0 ", "", "a<|endoftext|>b", Path(random.__file__).read_text(encoding="utf-8")]


@pytest.fixture(scope="module")
def tokenizer(texts):
    return train_bpe(texts, 1500)


def test_the_words_and_the_ids_are_the_librarys(texts, tokenizer, monkeypatch):
    monkeypatch.setattr(words, "MOST_WORDS_KEPT", 3000)
    backend = tokenizer.to_backend()
    for text in filter(str.isascii, texts):
        spans = [span for _, span in backend.pre_tokenizer.pre_tokenize_str(text)]
        assert [match.span() for match in words.WORD.finditer(text)] == spans

    assert words.can_encode_by_words(backend)
    encoder = words.WordEncoder(backend, tokenizer.dtype)
    for start in range(0, len(texts), 300):
        batch = texts[start : start + 300]
        ids, lengths = encoder.encode_batch(batch)
        ours = [each.tolist() for each in np.split(ids, lengths.cumsum()[:-1])]
        assert ours == [backend.encode(text).ids for text in batch]


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: setattr(backend, "normalizer", normalizers.Strip()),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        lambda backend: setattr(backend.pre_tokenizer, "use_regex", False),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.Whitespace()),
        lambda backend: setattr(backend, "encode_special_tokens", False),
        lambda backend: setattr(backend.model, "dropout", 0.1),
        lambda backend: backend.add_tokens(["two words"]),
    ],
)
def test_a_tokenizer_that_cuts_text_otherwise_is_left_to_the_library(tokenizer, change):
    backend = tokenizer.to_backend()
    change(backend)
    assert not words.can_encode_by_words(backend)
