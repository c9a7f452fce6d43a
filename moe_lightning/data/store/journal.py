"""What an interrupted build of a store keeps: the tokens that it has made, and the bytes that it fetched.

The next build reads the text from its start again, since a half-made SHA-256 cannot be saved. It takes each
batch's tokens from the journal, so everything that is counted on the way comes out the same.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from xxhash import xxh3_64_intdigest

from moe_lightning.data.readers.pieces import Piece
from moe_lightning.data.sources.remote import Unreachable
from moe_lightning.data.tokenize.encoding import Encoder
from moe_lightning.data.tokenize.tokenizers import SubwordTokenizer
from moe_lightning.errors import UserError


@contextmanager
def kept_until_done(folder: Path) -> Iterator[Path]:
    """A folder that is removed when the block ends, unless it ends in a failure that a retry may mend."""
    folder.mkdir(exist_ok=True)
    try:
        yield folder
    except BaseException as error:
        if _is_fault_of_the_text(error) or not any(folder.iterdir()):
            shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)


def _is_fault_of_the_text(error: BaseException) -> bool:
    """Mending such a fault changes the file, and so the next build cannot use what this one kept."""
    if isinstance(error, Unreachable) or isinstance(error.__cause__, OSError):
        return False
    return isinstance(error, UserError)


class Journal:
    """An encoder that writes each batch's tokens down, with a checksum that covers its text too."""

    def __init__(self, encoder: Encoder, folder: Path) -> None:
        self.encoder = encoder
        self.path = folder / "journal.npy"
        self.position = 0

    def encode(self, batch: list[Piece]) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(self.encoder.tokenizer, SubwordTokenizer):  # the others are quicker than a disk
            return self.encoder.encode(batch)
        text_hash = xxh3_64_intdigest("\0".join([piece.text for piece in batch]).encode())
        self.path.touch()
        with self.path.open("r+b") as file:
            file.seek(self.position)
            encoded = _read_entry(file, text_hash)
            if encoded is None:
                encoded = self.encoder.encode(batch)
                file.seek(self.position)
                file.truncate()
                _write_entry(file, text_hash, *encoded)
            self.position = file.tell()
        return encoded


def _write_entry(file: IO[bytes], text_hash: int, tokens: np.ndarray, lengths: np.ndarray) -> None:
    np.save(file, tokens)
    np.save(file, lengths)
    np.save(file, np.array(_checksum(text_hash, tokens, lengths), np.uint64))


def _read_entry(file: IO[bytes], text_hash: int) -> tuple[np.ndarray, np.ndarray] | None:
    try:
        tokens = np.load(file)
        lengths = np.load(file)
        checksum = int(np.load(file))
    except (EOFError, ValueError):  # the journal ends here, perhaps halfway through an entry
        return None
    if checksum != _checksum(text_hash, tokens, lengths):
        return None
    return tokens, lengths


def _checksum(text_hash: int, tokens: np.ndarray, lengths: np.ndarray) -> int:
    return xxh3_64_intdigest(tokens.tobytes() + lengths.tobytes(), text_hash)
