import pickle

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from moe_lightning.data.settings import DataSettings
from moe_lightning.data.store.corpus import open_corpus
from moe_lightning.data.tokenize.loading import load_tokenizer
from moe_lightning.data.tokenize.tokenizers import (
    ByteTokenizer,
    CharTokenizer,
    tokenizer_from_dict,
    train_bpe,
)
from moe_lightning.errors import SetupWarning, UserError

TEXT = "Zoë's  router\n\n\tsaid <|endoftext|> , 钵 🙂\0\x7f\xad."


@pytest.fixture(params=["char", "char, no end", "byte", "byte, no end", "bpe", "bpe, no end"])
def tokenizer(request):
    eot = "no end" not in request.param
    if request.param.startswith("char"):
        return CharTokenizer("".join(sorted(set(TEXT))), eot)
    return ByteTokenizer(eot) if request.param.startswith("byte") else train_bpe([TEXT] * 3, 280, eot)


@pytest.fixture(scope="module")
def gpt2():
    try:
        return load_tokenizer("openai-community/gpt2")
    except UserError:
        pytest.skip("the Hub cannot be reached")


def test_text_survives_and_never_becomes_a_special_token(tokenizer):
    ids = tokenizer.encode(TEXT)
    assert tokenizer.decode(ids) == TEXT and tokenizer.eot_id not in ids
    assert tokenizer.token_bytes[ids].sum() == len(TEXT.encode())
    assert tokenizer.encode("") == []


def test_the_stored_form_a_pickle_and_the_backend_give_the_same_ids(tokenizer):
    ids, stored = tokenizer.encode(TEXT), tokenizer.to_dict()
    assert all(type(value) in (str, int) for value in stored.values())
    for copy in tokenizer_from_dict(stored), pickle.loads(pickle.dumps(tokenizer)):
        assert (copy.encode(TEXT), copy.eot_id, copy.vocab_size) == (
            ids,
            tokenizer.eot_id,
            tokenizer.vocab_size,
        )
    backend = tokenizer.to_backend()
    assert backend.encode(TEXT).ids == ids and backend.decode(ids) == TEXT
    assert backend.get_vocab_size() == tokenizer.vocab_size
    assert backend.token_to_id("<|endoftext|>") == tokenizer.eot_id


def test_a_tokenizer_of_a_later_version_is_refused():
    with pytest.raises(UserError, match="version 4"):
        tokenizer_from_dict({"version": 4, "kind": "char"})


@pytest.mark.parametrize("character", ["!", "é", "🙂", "\udcff"], ids=ascii)
def test_an_unknown_character_is_named(character):
    ours = CharTokenizer("ab")
    ours.to_backend().save("tokenizer.json")
    for tokenizer in ours, load_tokenizer("."):
        with pytest.raises(UserError, match=rf"U\+{ord(character):04X}"):
            tokenizer.encode(f"a{character}b")


def test_gpt2_by_name_and_a_long_document_in_pieces(gpt2, write, prose):
    assert (gpt2.encode("Hello world"), gpt2.eot_id, gpt2.vocab_size) == ([15496, 995], 50256, 50257)
    text = prose(20_000) + "钵。\n" * 20_000
    corpus = open_corpus(DataSettings(source=write("a.txt", text)), gpt2)
    assert corpus.sources[0].store.tokens[:].tolist() == [*gpt2.to_backend().encode(text).ids, 50256]


def test_the_end_of_text_token_is_the_one_that_the_config_declares(write):
    vocabulary = {"a": 0, "</s>": 1, "<stop>": 2}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.enable_truncation(2)
    backend.save("tokenizer.json")
    assert load_tokenizer("tokenizer.json").eot_id == 1
    write("tokenizer_config.json", '{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<stop>"}')
    assert load_tokenizer(".").eot_id == 2
    assert load_tokenizer(".").encode("aaaa") == [0] * 4


@pytest.mark.parametrize("name", ["missing.json", "broken.json", "."])
def test_a_bad_tokenizer_file_is_refused(name, write):
    write("broken.json", "{}")
    with pytest.raises(UserError, match=r"--data\.tokenizer"):
        load_tokenizer(name)


def test_bytes_of_sentencepiece_tokens():
    vocabulary = {"▁": 0, "é": 1, "▁é": 2, "<0x0A>": 3, "</s>": 4}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "é")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.save("tokenizer.json")
    assert load_tokenizer(".").token_bytes.tolist() == [1, 2, 3, 1, 0]


def test_a_tokenizer_that_loses_text_draws_a_warning(write):
    backend = tokenizers.Tokenizer(models.WordLevel({"a": 0, "[UNK]": 1, "[SEP]": 2}, "[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    backend.add_special_tokens(["[UNK]"])
    backend.save("tokenizer.json")
    with pytest.warns(SetupWarning, match="the tokenizer alters"):
        open_corpus(DataSettings(source=write("a.txt", "A strange word " * 9), tokenizer="tokenizer.json"))
    with pytest.raises(UserError, match="'z'"):
        load_tokenizer(".").encode("a z")


@pytest.mark.parametrize(("max_tokens", "repeats"), [(None, 180), (10_000, 9000)])
def test_bpe_learns_from_the_training_part_alone(max_tokens, repeats, write, prose):
    write("a.txt", prose(2000)[:9000] + " qqqq" * repeats)
    settings = DataSettings(
        source="a.txt", tokenizer="bpe", bpe_vocab_size=280, max_tokens=max_tokens, holdout="tail"
    )
    tokenizer = open_corpus(settings).tokenizer
    assert tokenizer.vocab_size == 280
    assert len(tokenizer.encode(" the")) == 1 and len(tokenizer.encode("qqqq")) == 4
