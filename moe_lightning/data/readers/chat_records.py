"""Reads a record's chat, with what the record holds beside the turns. What cannot be read is refused."""

from collections.abc import Sequence
from typing import Any

from moe_lightning.data.readers.chats import Chat, Message
from moe_lightning.data.readers.tool_calls import Tool, read_tools
from moe_lightning.data.readers.turns import MEDIA_KEYS, read_turn, role_of, turns_in
from moe_lightning.errors import UserError

USUAL_CHAT_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELD = "prompt"  # these two names are TRL's
COMPLETION_FIELD = "completion"
ANSWER_FIELDS = (COMPLETION_FIELD, "chosen", "answer", "response", "output", "solution", "target", "rejected")
SYSTEM_FIELDS = ("system", "system_prompt")
READ_FIELDS = (*SYSTEM_FIELDS, "tools", "functions")
UNREAD_FIELDS = (*MEDIA_KEYS, "documents", "chat_template_kwargs")
VERDICT_FIELDS = ("label", "kto_tag")  # false marks an example of what not to answer

Record = dict[str, Any]


def chat_fields(sample: Sequence[Record]) -> list[str]:
    """The fields that hold turns. Those with a usual name are preferred."""
    names = (name for record in sample for name, value in record.items() if turns_in(value))
    found = list(dict.fromkeys(names))
    usual = [name for name in found if is_usual_chat_field(name)]
    return usual or found


def is_usual_chat_field(name: str) -> bool:
    return name.strip().casefold() in USUAL_CHAT_FIELDS


def as_turns(value: Any, role: str) -> list[Any]:
    """The turns of a prompt or an answer. A text is one turn of this role."""
    if not value:
        return []
    return turns_in(value) or [{"role": role, "content": value}]


def question_beside(turns: list[Any], field: str, record: Record) -> str | None:
    """The field whose turns go before these, if these are an answer."""
    if is_usual_chat_field(field.rpartition(".")[2]):
        return None
    if field != COMPLETION_FIELD and role_of(turns[0]) not in ("assistant", "tool"):
        return None
    for name in (PROMPT_FIELD, *USUAL_CHAT_FIELDS):
        if name != field and record.get(name):
            return name
    others = [name for name in record if name != field]
    if others and all(role_of(turn) != "user" for turn in turns):
        raise UserError(
            f"{field!r} holds an answer and no question. Name the question's field, as in "
            f"--data.prompt '{{{others[0]}}}'"
        )
    return None


def refuse_bad_example(record: Record, field: str) -> None:
    for name in VERDICT_FIELDS:
        is_about_answer = name != "label" or field == COMPLETION_FIELD
        if is_about_answer and record.get(name) is False:
            raise UserError(
                f"its {name!r} is false, which marks an answer that is not to be learned. Remove such records"
            )


def read_chat(
    prompt: list[Any],
    turns: list[Any],
    field: str,
    beside: Record,
    answers_only: bool,
    is_from_table: bool,
    location: str,
) -> Chat:
    """The chat of the turns of `prompt`, of which none is learned, and then `turns`.

    `turns` come from `field`, and `beside` has the record's other fields.
    """
    everything = prompt + turns
    is_from_table = is_from_table or any(map(_has_a_tables_nulls, everything))
    messages = []
    learned = []
    try:
        for number, turn in enumerate(everything, 1):
            try:
                message, is_learned = read_turn(turn, answers_only, is_from_table)
            except UserError as error:
                raise UserError(f"in turn {number}, {error}") from None
            messages.append(message)
            learned.append(is_learned and number > len(prompt))
        if not beside:
            return Chat.of(messages, answers_only, None, location, learned)
        _refuse_unread_fields(beside)
        if messages[-1]["role"] != "assistant":
            _refuse_answer_beside(field, beside)
        system = _system_turn(beside, messages[0])
        if system is not None:
            messages.insert(0, system)
            learned.insert(0, False)
        return Chat.of(messages, answers_only, _tools(beside, is_from_table), location, learned)
    except RecursionError:
        raise UserError("its tools or their calls are nested too deeply. Fix the record") from None


def _has_a_tables_nulls(turn: object) -> bool:
    """Only in JSON that was exported from a table does a user's turn have a key for tool calls."""
    return isinstance(turn, dict) and turn.get("tool_calls", "") is None and role_of(turn) == "user"


def _refuse_unread_fields(beside: Record) -> None:
    for name, value in beside.items():
        if name not in UNREAD_FIELDS:
            continue
        if isinstance(value, dict):  # a table gives it keys even where it is empty
            value = [each for each in value.values() if each is not None]
        if value:
            raise UserError(f"{name!r} beside its turns cannot be trained on. Remove that field")


def _refuse_answer_beside(field: str, beside: Record) -> None:
    answers = [name for name in ANSWER_FIELDS if beside.get(name) not in (None, "", [])]
    answers += [name for name, value in beside.items() if _is_an_answer(value)]
    if answers:
        raise UserError(
            f"its turns end without an answer, and {answers[0]!r} lies beside them. To train on that, set "
            f"--data.text_field {answers[0]} --data.prompt '{{{field}}}'"
        )


def _is_an_answer(value: Any) -> bool:
    turns = turns_in(value)
    return turns is not None and role_of(turns[-1]) == "assistant"


def _system_turn(beside: Record, first: Message) -> Message | None:
    """The turn that a field gives, unless the chat begins with it already."""
    system = None
    for name in SYSTEM_FIELDS:
        if not beside.get(name):
            continue
        turn, _ = read_turn({"role": "system", "content": beside[name]}, False, False)
        if first["role"] != "system":
            system = turn
            first = turn
        elif turn["content"].strip() not in first["content"]:
            raise UserError(f"it has a system turn, and another text in {name!r}. Remove one of them")
    return system


def _tools(beside: Record, is_from_table: bool) -> list[Tool] | None:
    tools = read_tools(beside.get("tools"), is_from_table)
    for function in read_tools(beside.get("functions"), is_from_table):  # OpenAI's earlier form
        tools.append({"type": "function", "function": function})
    return tools or None
