"""What an interrupted build of a store keeps: the tokens that it has made, and the bytes that it fetched.

The next build reads the text from its start again, since a half-made SHA-256 cannot be saved. It takes each
batch's tokens from the journal, so everything that is counted on the way comes out the same.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
from xxhash import xxh3_64_intdigest

from moe_lightning.data.readers.documents import Piece
from moe_lightning.data.sources.remote import Unreachable
from moe_lightning.data.tokenize.encoding import Encoder, is_plain
from moe_lightning.data.tokenize.tokenizers import SubwordTokenizer
from moe_lightning.errors import UserError


@contextmanager
def kept_until_done(folder: Path) -> Iterator[Path]:
    """A folder that outlasts any failure but a fault in the text, which must change to be mended."""
    folder.mkdir(exist_ok=True)
    try:
        yield folder
    except BaseException as error:
        is_in_text = isinstance(error, UserError) and not isinstance(error.__cause__, OSError)
        if (is_in_text and not isinstance(error, Unreachable)) or not any(folder.iterdir()):
            shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)


class Journal:
    """An encoder that writes each batch's tokens down, with a checksum that covers its text too."""

    def __init__(self, encoder: Encoder, folder: Path) -> None:
        self.encoder, self.path, self.position = encoder, folder / "journal.npy", 0

    def encode(self, batch: list[Piece]) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(self.encoder.tokenizer, SubwordTokenizer):  # the others are quicker than a disk
            return self.encoder.encode(batch)
        template = [] if is_plain(batch) else [self.encoder.chat_key]  # which the folder's name leaves out
        text = xxh3_64_intdigest("\0".join([piece[0] for piece in batch] + template).encode())
        self.path.touch()
        with self.path.open("r+b") as file:
            file.seek(self.position)
            if (encoded := _read_entry(file, text)) is None:
                encoded = self.encoder.encode(batch)
                file.seek(self.position)
                file.truncate()
                for array in (*encoded, np.array(_checksum(text, *encoded), np.uint64)):
                    np.save(file, array)
            self.position = file.tell()
        return encoded


def _read_entry(file: IO[bytes], text: int) -> tuple[np.ndarray, np.ndarray] | None:
    with suppress(EOFError, ValueError):  # the journal ends here, perhaps halfway through an entry
        ids, lengths, checksum = (np.load(file) for _ in range(3))
        if int(checksum) == _checksum(text, ids, lengths):
            return ids, lengths
    return None


def _checksum(text: int, ids: np.ndarray, lengths: np.ndarray) -> int:
    return xxh3_64_intdigest(ids.tobytes() + lengths.tobytes(), text)
