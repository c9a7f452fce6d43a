"""The hash of the validation text: the same for all tokenizers, and there only if all is scored."""

import random

import pytest

from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.training.run_state import scoring_of

WORDS = ["один", "два", "три", "四五", "six", "seven\n", "eight"]


def scoring(source, tokenizer, **settings):
    data = CorpusDataModule(str(source), tokenizer=tokenizer, bpe_vocab_size=270, **settings)
    data.bind(context_length=8 * len(tokenizer), seed=0)
    return scoring_of(data)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text(" ".join(random.Random(0).choices(WORDS, k=3000)), encoding="utf-8")
    return file


def test_a_tail_is_one_text_wherever_in_a_token_or_a_character_its_cut_falls(text):
    hashes = []
    for step in range(8):
        settings = {"holdout": "tail", "val_fraction": 0.1 + step / 20_000, "val_tokens": None}
        (own,) = {scoring(text, name, **settings).text_sha256 for name in ("char", "byte", "bpe")}
        hashes.append(own)
    assert None not in hashes and len(set(hashes)) > 4


def test_a_sample_has_a_hash_only_if_val_tokens_leaves_all_of_it(text):
    whole = scoring(text, "char")
    assert (
        whole.text_sha256 == scoring(text, "bpe").text_sha256 != scoring(text, "bpe", val_seed=1).text_sha256
    )
    assert scoring(text, "char", val_tokens=whole.text_tokens - 1).text_sha256 is None
