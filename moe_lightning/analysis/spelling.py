"""Readable labels for tokens, including white space and parts of characters."""

import codecs
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

from tokenizers import Tokenizer as Backend

from moe_lightning.data.tokenize.tokenizers import ByteTokenizer, Tokenizer

WHITESPACE = {" ": "␣", "\n": "↵", "\t": "⇥"}
INVISIBLE = ("Cc", "Cf", "Cs", "Zs", "Zl", "Zp")  # Unicode's controls and separators


def visible(text: str) -> str:
    """`text` with a sign for each kind of white space, and an escape for each character that has no glyph."""
    return "".join(
        WHITESPACE.get(c) or (ascii(c)[1:-1] if unicodedata.category(c) in INVISIBLE else c) for c in text
    )


class Speller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def _vocabularies(self) -> tuple[Backend, dict[str, int]]:
        """The tokenizer's own symbols, and the byte that each letter of a byte-level symbol stands for."""
        return self.tokenizer.to_backend(), ByteTokenizer(eot=False).to_backend().get_vocab()

    def utf8(self, token_id: int) -> bytes:
        """What a token stands for, which may be only a part of a character."""
        alone = self.tokenizer.decode([token_id])
        if "\ufffd" in alone:
            backend, byte_of = self._vocabularies
            symbol = backend.id_to_token(token_id)
            assert symbol is not None  # it was just decoded
            if re.fullmatch("<0x[0-9A-F]{2}>", symbol):
                return bytes.fromhex(symbol[3:5])
            if all(letter in byte_of for letter in symbol):
                return bytes(byte_of[letter] for letter in symbol)
        # A decoder may drop the space before a first token, so look at a second one.
        return (self.tokenizer.decode([token_id] * 2)[len(alone) :] or alone).encode()

    def label(self, token_id: int) -> str:
        return visible(self.utf8(token_id).decode(errors="backslashreplace"))

    def pieces(self, token_ids: Sequence[int]) -> list[tuple[str, int]]:
        """A text cut wherever a token and a character end together: each piece, and its number of tokens."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
        pieces, text, tokens = [], "", 0
        for place, token_id in enumerate(token_ids, start=1):
            text += decoder.decode(self.utf8(token_id), final=place == len(token_ids))
            tokens += 1
            if not decoder.getstate()[0]:
                pieces.append((text, tokens))
                text, tokens = "", 0
        return pieces
