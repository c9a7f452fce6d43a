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
    return "".join(_visible_character(character) for character in text)


def _visible_character(character: str) -> str:
    if character in WHITESPACE:
        return WHITESPACE[character]
    if unicodedata.category(character) in INVISIBLE:
        return character.encode("unicode_escape").decode()
    return character


class Speller:
    """Spells out the tokens of one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def _backend(self) -> Backend:
        return self.tokenizer.to_backend()

    @cached_property
    def _byte_of_letter(self) -> dict[str, int]:
        """A byte-level vocabulary writes each byte as a letter."""
        return ByteTokenizer(eot=False).to_backend().get_vocab()

    def utf8(self, token_id: int) -> bytes:
        """What a token stands for, which may be only a part of a character."""
        alone = self.tokenizer.decode([token_id])
        if "\ufffd" in alone:
            symbol = self._backend.id_to_token(token_id)
            assert symbol is not None  # it was just decoded
            if re.fullmatch("<0x[0-9A-F]{2}>", symbol):
                return bytes.fromhex(symbol[3:5])
            if all(letter in self._byte_of_letter for letter in symbol):
                return bytes(self._byte_of_letter[letter] for letter in symbol)
        # A decoder may drop the space before a first token, so look at a second one.
        second = self.tokenizer.decode([token_id, token_id])[len(alone) :]
        return (second or alone).encode()

    def label(self, token_id: int) -> str:
        return visible(self.utf8(token_id).decode(errors="backslashreplace"))

    def pieces(self, token_ids: Sequence[int]) -> list[tuple[str, int]]:
        """A text cut wherever a token and a character end together: each piece, and its number of tokens."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
        pieces = []
        text = ""
        tokens = 0
        for place, token_id in enumerate(token_ids, start=1):
            text += decoder.decode(self.utf8(token_id), final=place == len(token_ids))
            tokens += 1
            pending_bytes, _ = decoder.getstate()
            if not pending_bytes:
                pieces.append((text, tokens))
                text = ""
                tokens = 0
        return pieces
