"""Finds where the end-of-text marker parts the documents of a plain text, as it does in TinyStories.

A marker parts documents if it has a line to itself, or ends the line on which a text ends. One that a text
speaks of, between words or in quotes, stays text. Any other is in doubt, and a file that has mostly such
markers is refused.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from moe_lightning.errors import UserError

MARKER = "<|endoftext|>"
ON_ITS_OWN_LINE = f"\n{MARKER}\n"
CONTEXT = 64  # this many characters on either side decide what a marker is
MARKERS_TO_JUDGE_BY = 16  # before the end of a file
REST_OF_LINE = re.compile(r"[ \t]{0,16}(\n|\Z)")
SENTENCE_ENDS = ".!?…。！？"
CLOSING = "\"'”’`)]}"
OPENING = "\"'“‘`([{"


class Markers:
    """The markers of one file."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.parting = 0  # how many have parted documents so far
        self.in_doubt = 0

    def parts_between(self, chunks: Iterable[str]) -> Iterator[tuple[int, str]]:
        """The text between the markers, in parts that each have the number of their document."""
        text = ""
        start = 0  # of the text that has not been given yet
        searched = 0
        for chunk in chain(chunks, [None]):
            is_end = chunk is None
            text = text[start:] + (chunk or "")
            searched -= start
            start = 0
            decided = len(text) if is_end else max(len(text) - CONTEXT, 0)
            may_have_markers = "|" in text  # one character is found many times faster than several
            while may_have_markers and 0 <= (position := text.find(MARKER, searched)) < decided:
                searched = position + len(MARKER)
                boundary = self._boundary(text, start, position)
                if boundary is not None:
                    self.parting += 1
                    yield self.parting - 1, text[start : boundary[0]]
                    start = boundary[1]
            self._refuse_if_in_doubt(enough=2 if is_end else MARKERS_TO_JUDGE_BY)
            searched = max(searched, decided, start)
            certain = len(text) if is_end else max(decided - CONTEXT, start)
            yield self.parting, text[start:certain]
            start = certain

    def _boundary(self, text: str, start: int, position: int) -> tuple[int, int] | None:
        """Where one document ends and the next starts, if the marker at `position` parts them.

        It is dropped with the line break after it, and on a line of its own with the one before it too.
        """
        after = position + len(MARKER)
        if text.startswith(ON_ITS_OWN_LINE, position - 1) and position > start:
            return position - 1, after + 1
        before = text[max(start, position - CONTEXT) : position]
        rest_of_line = REST_OF_LINE.match(text, after)
        if _is_spoken_of(before, "\n" if rest_of_line else text[after]):
            return None
        if rest_of_line is None:
            self.in_doubt += 1
            return None
        dropped = len(before) - len(before.rstrip(" \t").removesuffix("\n"))
        return position - dropped, rest_of_line.end()

    def _refuse_if_in_doubt(self, enough: int) -> None:
        if self.in_doubt >= self.parting and self.in_doubt + self.parting >= enough:
            raise UserError(
                f"{self.name} has {MARKER} within its lines. If each ends a document, set "
                f"--data.split_on '{MARKER}', and if they are part of the text, --data.split_on ''"
            )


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
