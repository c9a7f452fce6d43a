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
        self._characters = 0
        self._left_out = 0

    @property
    def share_left_out(self) -> float:
        """Of the characters so far, those that the chat template dropped."""
        return self._left_out / max(self._characters, 1)

    def encode(self, batch: list[Piece]) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(self.encoder.tokenizer, SubwordTokenizer):  # the others are quicker than a disk
            return self.encoder.encode(batch)
        text = "\0".join([piece.text for piece in batch])
        text_hash = xxh3_64_intdigest(text.encode())
        self.path.touch()
        with self.path.open("r+b") as file:
            file.seek(self.position)
            entry = _read_entry(file, text_hash)
            if entry is None:
                self.encoder.left_out = 0
                entry = [*self.encoder.encode(batch), np.array(self.encoder.left_out)]
                file.seek(self.position)
                file.truncate()
                for array in (*entry, np.array(_checksum(text_hash, entry), np.uint64)):
                    np.save(file, array)
            self.position = file.tell()
        tokens, lengths, left_out = entry
        self._characters += len(text) - (len(batch) - 1)
        self._left_out += int(left_out)
        return tokens, lengths


def _read_entry(file: IO[bytes], text_hash: int) -> list[np.ndarray] | None:
    """A batch's tokens, their number for each piece, and the number of characters that were left out."""
    try:
        *entry, checksum = [np.load(file) for _ in range(4)]
    except (EOFError, ValueError):  # the journal ends here, perhaps halfway through an entry
        return None
    return entry if checksum.tolist() == _checksum(text_hash, entry) else None


def _checksum(text_hash: int, entry: list[np.ndarray]) -> int:
    return xxh3_64_intdigest(b"".join(array.tobytes() for array in entry), text_hash)
