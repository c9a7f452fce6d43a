import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moe_lightning.analysis.spelling import Speller, visible
from moe_lightning.data.tokenize.tokenizers import ByteTokenizer, CharTokenizer, SubwordTokenizer, train_bpe

TEXT = "да, 日本 <b>$x$ да\n🙂\ufffd"


def with_byte_fallback():
    symbols = ["▁", "д", "а", "▁д", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, [("▁", "д")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return SubwordTokenizer(backend.to_str(), None)


TOKENIZERS = {
    "char": lambda: CharTokenizer("".join(sorted(set(TEXT)))),
    "byte": ByteTokenizer,
    "bpe": lambda: train_bpe([TEXT] * 3, 263),
    "byte fallback": with_byte_fallback,
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_pieces_are_whole_characters_that_add_up_to_the_text(kind):
    tokenizer = TOKENIZERS[kind]()
    token_ids = tokenizer.encode(TEXT)
    texts, sizes = zip(*Speller(tokenizer).pieces(token_ids), strict=True)
    assert "".join(texts) == TEXT and sum(sizes) == len(token_ids)
    assert "🙂" in texts


def test_a_part_of_a_character_shows_its_bytes():
    speller = Speller(ByteTokenizer())
    assert [speller.label(i) for i in (0xD0, 32, 256)] == ["\\xd0", "␣", "<|endoftext|>"]
    assert speller.pieces([0xB4, 0xD0, 0xB4, 0xD0]) == [("\\xb4", 1), ("д", 2), ("\\xd0", 1)]


def test_what_has_no_glyph_gets_one():
    assert visible("a \t\n\r\0\xa0\u202e\u3000я") == "a␣⇥↵\\r\\x00\\xa0\\u202e\\u3000я"
