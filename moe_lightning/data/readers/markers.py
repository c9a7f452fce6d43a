"""Finds where the end-of-text marker parts the documents of a plain text, as it does in TinyStories.

A marker parts documents if it has a line to itself, or ends the line on which a text ends. One that a text
speaks of, between words or in quotes, stays text. Any other is in doubt, and a file that has mostly such
markers is refused.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from moe_lightning.data.readers.pieces import Findings
from moe_lightning.errors import UserError

MARKER = "<|endoftext|>"
CONTEXT = 64  # this many characters on either side decide what a marker is
MARKERS_TO_JUDGE_BY = 16  # before the end of a file
REST_OF_LINE = re.compile(r"[ \t]{0,16}(\n|\Z)")
SENTENCE_ENDS = ".!?…。！？"
CLOSING = "\"'”’`)]}"
OPENING = "\"'“‘`([{"


def parts_between_markers(chunks: Iterable[str], name: str, findings: Findings) -> Iterator[tuple[int, str]]:
    """The text between the markers, in parts that each have the number of their document.

    A marker is dropped with the line break after it, and on a line of its own with the one before it too.
    """
    document = 0
    in_doubt = 0
    text = ""
    start = 0  # of the text that has not been given yet
    searched = 0
    for chunk in chain(chunks, [None]):
        text = text[start:] + (chunk or "")
        searched -= start
        start = 0
        decided = len(text) if chunk is None else max(len(text) - CONTEXT, 0)
        while 0 <= (position := text.find(MARKER, searched)) < decided:
            searched = position + len(MARKER)
            before = text[max(start, position - CONTEXT) : position]
            rest_of_line = REST_OF_LINE.match(text, searched)
            if _is_spoken_of(before, "\n" if rest_of_line else text[searched]):
                continue
            if rest_of_line is None:
                in_doubt += 1
                continue
            findings.features.add(f"documents parted by {MARKER}")
            dropped = len(before) - len(before.rstrip(" \t").removesuffix("\n"))
            yield document, text[start : position - dropped]
            document += 1
            start = rest_of_line.end()
        enough = 2 if chunk is None else MARKERS_TO_JUDGE_BY
        if in_doubt >= document and in_doubt + document >= enough:
            raise UserError(
                f"{name} has {MARKER} within its lines. If each ends a document, set "
                f"--data.split_on '{MARKER}', and if they are part of the text, --data.split_on ''"
            )
        searched = max(searched, decided, start)
        certain = len(text) if chunk is None else max(decided - CONTEXT, start)
        yield document, text[start:certain]
        start = certain


def _is_spoken_of(before: str, next_character: str) -> bool:
    """Whether a marker stands in quotes or brackets, or after a word of a sentence that goes on."""
    line = before.rpartition("\n")[2]
    words = line.rstrip(" \t")
    if not words:
        return False
    if next_character in CLOSING:
        return True
    if words == line:
        return line[-1] in OPENING and line[-2:-1] in " \t=([{"
    return not words.rstrip(CLOSING).endswith(tuple(SENTENCE_ENDS))
