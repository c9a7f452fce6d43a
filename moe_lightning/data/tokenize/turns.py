"""Finds the turns of a chat in the text that its template wrote.

A template is a program, so the chat is rendered a second time with a tag at the end of each message and in
each tool call. A tag that is missing shows what the template lost. The others show where the turns lie.
"""

import re
import secrets
from bisect import bisect
from collections.abc import Callable, Hashable, Iterator
from itertools import accumulate
from typing import NamedTuple, Protocol

from moe_lightning.data.readers.chats import Message, Span
from moe_lightning.errors import UserError

CURE = "Use a tokenizer with another template, or chats that this one can write"
UNFINISHED_WORD = re.compile(r"[^\s>\]:]*\Z")
# A template may cut a message at a tag such as </think>, and JSON rewrites the other characters.
BETWEEN_PASSAGES = re.compile(r'<[^<>]*>|[\n\t"\\]')


def random_digits() -> str:
    """A string that no text holds, and that filters such as `tojson`, `trim` and `upper` leave as it is."""
    return str(10**30 + secrets.randbelow(10**30))


TAG_START = random_digits()
TAG = re.compile(rf"{TAG_START}(\d{{9}})")
ANY_ANSWER = random_digits()


class Render(Protocol):
    def __call__(self, messages: list[Message], add_generation_prompt: bool = False) -> str: ...


class Place(NamedTuple):
    """Where a tag goes."""

    turn: int
    field: str  # content, or the name or the arguments of a call
    call: int = 0


def _places(messages: list[Message]) -> Iterator[Place]:
    for turn, message in enumerate(messages):
        if message["content"].strip():
            yield Place(turn, "content")
        for number, call in enumerate(message.get("tool_calls", [])):
            yield Place(turn, "name", number)
            arguments = call["function"].get("arguments")
            if arguments and isinstance(arguments, dict):
                yield Place(turn, "arguments", number)


def _with_tags(messages: list[Message], tags: dict[Place, str]) -> list[Message]:
    tagged = [dict(message) for message in messages]
    for message in tagged:
        if "tool_calls" in message:
            message["tool_calls"] = [
                {**call, "function": {**call["function"]}} for call in message["tool_calls"]
            ]
    for place, tag in tags.items():
        message = tagged[place.turn]
        if place.field == "content":
            words = message["content"].rstrip()
            message["content"] = words + tag + message["content"][len(words) :]
            continue
        function = message["tool_calls"][place.call]["function"]
        if place.field == "name":
            function["name"] += tag
        else:
            (key, value), *others = function["arguments"].items()
            function["arguments"] = {key + tag: value, **dict(others)}
    return tagged


def _lost(place: Place, messages: list[Message]) -> UserError:
    what = {
        "content": f"the text of turn {place.turn + 1} ({messages[place.turn]['role']})",
        "name": f"the tool calls of turn {place.turn + 1}",
        "arguments": f"the arguments of the tool calls of turn {place.turn + 1}",
    }
    return UserError(f"the tokenizer's chat template does not write {what[place.field]}. {CURE}")


def _common_length(first: str, second: str, start: int = 0) -> int:
    """How many characters of `first` are found in `second` from `start` on."""

    def differs_within(length: int) -> bool:
        return not second.startswith(first[:length], start)

    return bisect(range(1, len(first) + 1), False, key=differs_within)


class Turns:
    """`marker` matches a special token, and `closer` one that is known to end an answer."""

    def __init__(
        self,
        messages: list[Message],
        render: Render,
        has_generation_prompt: bool,
        marker: re.Pattern[str],
        closer: re.Pattern[str],
    ) -> None:
        self.text = render(messages)
        self._messages = messages
        self._render = render
        self._has_generation_prompt = has_generation_prompt
        self._marker = marker
        self._closer = closer
        self._tags = {place: f"{TAG_START}{number:09d}" for number, place in enumerate(_places(messages))}
        self._positions = self._locate_tags()
        self._tagged = _with_tags(messages, self._tags)
        self._last_place = {
            place.turn: place for place in sorted(self._tags, key=self._positions.__getitem__)
        }
        self._tagged_turns = sorted(self._last_place)
        self._seen: dict[Hashable, tuple[list[str], int]] = {}

    def _locate_tags(self) -> dict[Place, int]:
        """A tag that changes what the template writes is given up. Its neighbours then place its turn."""
        places = list(self._tags)
        while self._tags:
            parts = TAG.split(self._render(_with_tags(self._messages, self._tags)))
            texts = parts[::2]
            positions: dict[Place, int] = {}
            for number, position in zip(parts[1::2], accumulate(map(len, texts)), strict=False):
                positions.setdefault(places[int(number)], position)
            for place in self._tags:
                if place not in positions:
                    raise _lost(place, self._messages)
            untagged = "".join(texts)
            if untagged == self.text:
                return positions
            difference = _common_length(untagged, self.text)
            distances = {place: abs(position - difference) for place, position in positions.items()}
            del self._tags[min(distances, key=distances.__getitem__)]
        return {}

    def _place_before(self, turn: int) -> Place | None:
        index = bisect(self._tagged_turns, turn - 1)
        return self._last_place[self._tagged_turns[index - 1]] if index else None

    def _position(self, place: Place | None) -> int:
        return 0 if place is None else self._positions[place]

    def _next_position(self, turn: int) -> int:
        index = bisect(self._tagged_turns, turn)
        if index == len(self._tagged_turns):
            return len(self.text)
        return self._positions[self._last_place[self._tagged_turns[index]]]

    def answer(self, turn: int) -> Span:
        """All that follows the generation prompt, through the closing marker."""
        before = self._place_before(turn)
        since = 0 if before is None else before.turn
        roles = tuple(message["role"] for message in self._messages[since:turn])
        start = self._skip(before, roles, lambda: self._prompts(turn, before))
        own = self._last_place.get(turn)
        position = start if own is None else self._positions[own]
        if not start <= position <= self._next_position(turn):
            raise UserError(f"the tokenizer's chat template moves turn {turn + 1}. Use another template")
        return start, self._end(turn, position)

    def _prompts(self, turn: int, place: Place | None) -> list[str]:
        """What the template may write between `place` and the answer: the generation prompt, or else, if it
        has none or writes finished turns otherwise, all that comes before a plain answer."""
        earlier = self._tagged[:turn]
        prompts = [self._written_after(place, earlier, add_generation_prompt=True)] if earlier else []
        if (
            prompts
            and self._has_generation_prompt
            and self.text.startswith(prompts[0], self._position(place))
        ):
            return prompts
        written = self._written_after(place, [*earlier, {"role": "assistant", "content": ANY_ANSWER}])
        heading = written.partition(ANY_ANSWER)[0]
        if not self._has_generation_prompt:  # the user's turn is the prompt only if no heading follows it
            prompts = [prompt for prompt in prompts if prompt.rstrip() == heading.rstrip()]
        return [*prompts, heading]

    def _end(self, turn: int, position: int) -> int:
        found = None
        if turn + 1 in self._last_place or turn + 1 == len(self._messages):  # else it may be the next turn's
            found = self._closer.search(self.text, position, self._next_position(turn))
        has_calls = "tool_calls" in self._messages[turn]  # a call may have markers within it
        if found is None and not has_calls:
            found = self._marker.match(self.text, self._after_white_space(position))
        if found is not None:
            return found.end()
        # No marker is known to close it, so see how the template ends a chat that ends with this turn.
        place = self._place_before(turn + 1)
        key = ("end", has_calls, turn in self._last_place)
        end = self._skip(place, key, lambda: [self._written_after(place, self._tagged[: turn + 1])])
        markers = list(self._marker.finditer(self.text, position, end))
        if markers and not self.text[markers[-1].end() : end].strip():
            self._closer = re.compile(f"{self._closer.pattern}|{re.escape(markers[-1][0])}")
            return markers[-1].end()
        return self._after_white_space(max(position, end))

    def _after_white_space(self, position: int) -> int:
        while self.text[position : position + 1].isspace():
            position += 1
        return position

    def _written_after(
        self, place: Place | None, messages: list[Message], add_generation_prompt: bool = False
    ) -> str:
        text = self._render(messages, add_generation_prompt)
        if place is not None:
            _, found, text = text.partition(self._tags[place])
            if not found:
                raise _lost(place, self._messages)
        return TAG.sub("", text)

    def _skip(self, place: Place | None, kind: Hashable, find_options: Callable[[], list[str]]) -> int:
        """The position after the template's own text at `place`. Finding that text renders the chat so far,
        so it is used again for later turns of the same kind while it fits, which keeps the time linear."""
        position = self._position(place)
        if kind in self._seen:
            options, length_then = self._seen[kind]
            length = self._fitting_length(options, position)
            if length >= length_then:
                return position + length
        options = find_options()
        length = self._fitting_length(options, position)
        self._seen[kind] = (options, length)
        return position + length

    def _fitting_length(self, options: list[str], position: int) -> int:
        """That of the first option that stands at `position`, or else of the last one's words that do."""
        for option in options:
            if self.text.startswith(option, position):
                return len(option)
        common = options[-1][: _common_length(options[-1], self.text, position)]
        return len(UNFINISHED_WORD.sub("", common))

    def left_out(self) -> int:
        """The characters that the template dropped from messages that it wrote, such as old reasoning."""
        characters = 0
        for turn, message in enumerate(self._messages):
            own = self._position(self._place_before(turn + 1))
            start = self._position(self._place_before(turn))
            end = self._next_position(turn)
            around = self.text[start:end] if start <= own <= end else self.text
            for said in (message["content"], str(message.get("reasoning_content", ""))):
                if said.strip() not in around:
                    passages = BETWEEN_PASSAGES.split(said)
                    characters += sum(len(each) for each in passages if each.strip() not in around)
        return characters
