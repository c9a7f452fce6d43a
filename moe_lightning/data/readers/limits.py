"""How much of a file the readers hold in memory at a time."""

from moe_lightning.errors import UserError

CHUNK_CHARACTERS = 1 << 17
MAX_RECORD_CHARACTERS = 1 << 26


def record_too_long(location: str) -> UserError:
    return UserError(
        f"{location}: a record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Look for an unclosed quote, split the record, or save it as a plain text file, which has no limit"
    )
