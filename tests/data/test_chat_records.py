"""A record's chat is read whole, in any of the usual forms, or refused by the name of what is in the way."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from moe_lightning.errors import UserError

QUESTION = {"role": "user", "content": "Is Arnby far?"}
ANSWER = {"role": "assistant", "content": "Two miles."}
HUMAN = {"from": "human", "value": "Is Arnby far?"}
GPT = {"from": "gpt", "value": "Two miles."}
PAIR = {"prompt": [QUESTION], "completion": [ANSWER]}
PREFERENCE = {"conversations": [HUMAN], "chosen": GPT, "rejected": {"from": "gpt", "value": "Go away."}}


def call(name, arguments):
    return {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(*calls):
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": list(calls)}]


def scored(piece):
    return [piece.text[start:end] for start, end in piece.structure.answers]


@pytest.fixture
def documents(write, pieces):
    """Saves records under a name, whose suffix gives the format, and reads them."""

    def documents(*records, name="a.jsonl", **settings):
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), name)
        else:
            write(name, "".join(json.dumps(record) + "\n" for record in records))
        return pieces(name, **settings)

    return documents


def in_parts(turn, key, kind="text"):
    halves = [turn["content"][:3], turn["content"][3:]]
    return {"role": turn["role"], "content": [{"type": kind, key: half} for half in halves]}


FORMS = {
    "OpenAI": ({"messages": [QUESTION, ANSWER]}, {}),
    "ShareGPT": ({"id": "talk_0", "conversations": [HUMAN, GPT]}, {}),
    "another name": ({"dialog": [QUESTION, ANSWER]}, {"text_field": "dialog"}),
    "parts": ({"messages": [in_parts(QUESTION, "text"), in_parts(ANSWER, "text", "output_text")]}, {}),
    "parts under value": ({"messages": [in_parts(QUESTION, "value"), in_parts(ANSWER, "value")]}, {}),
    "refusal": ({"messages": [QUESTION, {"role": "assistant", "refusal": "Two miles."}]}, {}),
    "a string of JSON": ({"messages": json.dumps([QUESTION, ANSWER])}, {}),
    "strings of JSON": ({"messages": [json.dumps(QUESTION), json.dumps(ANSWER)]}, {}),
    "beside a preference": ({"prompt": "Is it?", "chosen": [ANSWER], "messages": [QUESTION, ANSWER]}, {}),
    "TRL": (PAIR, {}),
    "TRL, on answers": (PAIR, {"loss_on": "answers"}),
    "TRL, by a template": (PAIR, {"template": r"{prompt}\n{completion}"}),
    "TRL, by its fields": (PAIR, {"text_field": "completion", "prompt": "{prompt}"}),
    "TRL, by its completion": (PAIR, {"text_field": "completion"}),
    "TRL, a text first": ({**PAIR, "prompt": "Is Arnby far?"}, {}),
    "TRL, a text last": ({**PAIR, "completion": "Two miles."}, {}),
    "chosen": (PREFERENCE, {"text_field": "chosen"}),
    "chosen text": (
        {"asked": [HUMAN], "chosen": "Two miles."},
        {"text_field": "chosen", "prompt": "{asked}"},
    ),
    "nested": (
        {"input": {"messages": [QUESTION]}, "preferred_output": [ANSWER]},
        {"text_field": "preferred_output", "prompt": "{input.messages}"},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_chat_in_any_file(form, documents):
    record, settings = FORMS[form]
    for name in ("a.jsonl", "a.json", "a.parquet"):
        (piece,) = documents(record, name=name, **settings)
        assert piece.structure.messages == [QUESTION, ANSWER]
        assert piece.text == "User:\nIs Arnby far?\nAssistant:\nTwo miles.\n"
        assert scored(piece) == ["Two miles.\n"]
        assert piece.scored_key() == b""


def test_a_cell_of_a_csv_file_may_hold_turns(write, pieces):
    cell = json.dumps([QUESTION, ANSWER]).replace('"', '""')
    (piece,) = pieces(write("a.csv", f'id,messages\n1,"{cell}"\n'))
    assert piece.structure.messages == [QUESTION, ANSWER]


@pytest.mark.parametrize("field", ["system", "system_prompt"])
def test_a_system_text_beside_the_turns_comes_first_and_only_once(field, documents):
    system = {"role": "system", "content": "简短"}
    records = [
        {field: "简短", "messages": turns} for turns in ([QUESTION, ANSWER], [system, QUESTION, ANSWER])
    ]
    for piece in documents(*records, name="a.parquet", text_field="messages"):
        assert piece.structure.messages == [system, QUESTION, ANSWER]
        assert scored(piece) == ["Two miles.\n"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_prompt_and_a_completion_of_text_are_joined_and_the_completion_is_scored(name, documents):
    records = [
        {"prompt": "Six times seven is", "completion": " 42"},
        {"prompt": "Six times", "completion": " 7"},
    ]
    first, second = documents(*records, name=name)
    assert (first.text, scored(first)) == ("Six times seven is 42", [" 42"])
    assert first.scored_key() != second.scored_key()
    assert documents(*records, name=name, loss_on="all")[0].structure is None
    assert documents(*records, name=name, text_field="completion")[0].text == " 42"
    assert documents(*records, name=name, text_field="completion", loss_on="answers")[0] == first


def test_an_answer_within_a_prompt_is_not_learned(documents):
    last = {"role": "assistant", "content": "No."}
    (piece,) = documents({"prompt": [QUESTION, ANSWER, QUESTION], "completion": [last]})
    assert piece.structure.learned == (False, False, False, True)


@pytest.mark.parametrize(
    ("no", "yes"),
    [
        ({"weight": 0}, {"weight": 1.0}),
        ({"train": False}, {"train": True}),
        ({"training": False}, {"training": None}),
        ({"loss": False}, {}),
        ({"masked": True}, {"masked": False}),
    ],
)
def test_a_turn_that_is_marked_is_read_but_not_learned(no, yes, documents):
    rude = {"role": "assistant", "content": "Go away."}
    record = {"messages": [{**QUESTION, "weight": 1}, {**rude, **no}, QUESTION, {**ANSWER, **yes}]}
    marked, unmarked = documents(record, {"messages": [QUESTION, rude, QUESTION, ANSWER]})
    assert marked.structure.messages == unmarked.structure.messages
    assert scored(marked) == ["Two miles.\n"]
    assert marked.scored_key() != unmarked.scored_key()
    assert documents(record, loss_on="all")[0].structure.answers is None


def test_prepare_scores_only_the_learned_turns_and_names_the_fields_that_it_does_not_read(write, prepare):
    def record(town):
        rude = {"role": "assistant", "content": "Go away.", "train": False}
        turns = [{"role": "user", "content": f"Is town {town} far?"}, rude, QUESTION, ANSWER]
        return json.dumps({"source": "atlas", "messages": turns}) + "\n"

    result = prepare(write("a.jsonl", "".join(map(record, range(20)))), tokenizer="byte", loss_on="answers")
    assert result["scored_tokens"] == 20 * (len("Two miles.\n") + 1)
    assert result["sources"][0]["read_as"].endswith("not read: 'source'")


@pytest.mark.parametrize(
    "turn",
    [
        {**ANSWER, "reasoning_content": "It is near."},
        {**ANSWER, "thinking": "It is near."},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "It is near."}, "Two miles."]},
    ],
)
def test_reasoning_reaches_the_template_and_the_plain_form(turn, documents):
    (piece,) = documents({"messages": [QUESTION, turn]})
    assert piece.structure.messages[1]["reasoning_content"] == "It is near."
    assert scored(piece) == ["<think>It is near.</think>\nTwo miles.\n"]


TIDE = call("tide", {"port": "Arnby", "day": None})
FUNCTION = {"name": "tide", "arguments": json.dumps(TIDE["function"]["arguments"])}


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "tool_calls": [TIDE]},
        {"role": "assistant", "content": None, "tool_calls": [{**TIDE, "function": FUNCTION}]},
        {"role": "assistant", "content": "", "tool_calls": json.dumps([TIDE])},
        {"role": "assistant", "tool_calls": [FUNCTION]},
        {"role": "assistant", "content": None, "function_call": FUNCTION},
        {"from": "function_call", "value": json.dumps(TIDE["function"])},
    ],
)
def test_a_call_has_its_arguments_as_a_mapping(turn, documents):
    (piece,) = documents({"messages": [QUESTION, turn]})
    message = piece.structure.messages[1]
    assert (message["role"], message["content"]) == ("assistant", "")
    assert [each["function"] for each in message["tool_calls"]] == [TIDE["function"]]


def test_a_call_with_its_result_is_learned_and_the_result_is_not(documents):
    result = {"role": "tool", "tool_call_id": "c1", "content": {"high": "noon"}}
    (piece,) = documents({"messages": [*calling(TIDE), result, {**ANSWER, "tool_calls": []}]})
    assert piece.structure.messages == [*calling(TIDE), {**result, "content": '{"high": "noon"}'}, ANSWER]
    assert piece.structure.learned == (False, True, False, True)


def test_tools_are_read_in_each_form_and_are_part_of_the_text(documents):
    tide = tool("tide", "port")
    with_string = {**tide["function"], "parameters": json.dumps(tide["function"]["parameters"])}
    forms = [{"tools": [tide]}, {"tools": json.dumps([tide])}, {"tools": [json.dumps(tide)]}]
    for piece in documents(
        *({"messages": [QUESTION, ANSWER], **form} for form in [*forms, {"functions": [with_string]}])
    ):
        assert piece.structure.tools == [tide]
        assert piece.text.startswith(f"Tools:\n{json.dumps([tide])}\nUser:\n")
        assert scored(piece) == ["Two miles.\n"]
    nested = {"input": {"messages": [QUESTION, ANSWER], "tools": [tide]}}
    assert documents(nested, text_field="input.messages")[0].structure.tools == [tide]
    assert documents({"messages": [QUESTION, ANSWER], "tools": "[]"})[0].structure.tools is None


CALLS = [
    {"messages": calling(call("tide", {"port": "Arnby"})), "tools": [tool("tide", "port")]},
    {"messages": calling(call("trains", {"station": "Arnby"})), "tools": [tool("trains", "station")]},
]


def test_the_null_keys_that_a_table_adds_are_dropped(documents):
    exported = pyarrow.Table.from_pylist(CALLS).to_pylist()
    assert exported[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]["station"] is None
    for read in (documents(*CALLS, name="a.parquet"), documents(*exported)):
        chats = [piece.structure for piece in read]
        assert [{"messages": chat.messages, "tools": chat.tools} for chat in chats] == CALLS


def test_a_tables_maps_and_json_values_are_decoded(pieces):
    function = pyarrow.struct({"name": pyarrow.string(), "arguments": pyarrow.map_(*[pyarrow.string()] * 2)})

    def turns_of(content):
        calls = pyarrow.list_(pyarrow.struct({"function": function}))
        return pyarrow.list_(
            pyarrow.struct({"role": pyarrow.string(), "content": content, "tool_calls": calls})
        )

    calls = [{"function": {"name": "tide", "arguments": {"port": "Arnby"}}}]
    turns = [
        {"role": "user", "content": json.dumps("Is Arnby far?")},
        {"role": "assistant", "content": json.dumps([{"text": "Two miles."}]), "tool_calls": calls},
    ]
    column = pyarrow.array([turns], turns_of(pyarrow.string())).cast(turns_of(pyarrow.json_()))
    pyarrow.parquet.write_table(pyarrow.table({"messages": column}), "a.parquet")
    assert pieces("a.parquet")[0].structure.messages == [QUESTION, {**ANSWER, "tool_calls": calls}]


def second(turn):
    return {"messages": [QUESTION, turn]}


@pytest.mark.parametrize(
    ("record", "said"),
    [
        (second({"role": "narrator", "content": "x"}), "in turn 2, it has the role 'narrator'"),
        (second({"role": "user", "text": "x"}), "in turn 2, it has neither.*'text'"),
        (second({"role": "user", "content": [{"type": "image_url"}]}), "the type 'image_url'"),
        (second({"role": "user", "content": 4}), "holds 4, which is not text"),
        (second({**ANSWER, "audio": {"id": "a1"}}), "it has 'audio'"),
        (second({**ANSWER, "train_detail": [{"begin_offset": 0}]}), "it has 'train_detail'"),
        (second({**ANSWER, "weight": 0.5}), "its 'weight' is 0.5"),
        (second({**ANSWER, "train": "false"}), "its 'train' is 'false'"),
        (second({**QUESTION, "train": True}), "not the assistant's"),
        (second({**ANSWER, "content": [{"text": "x", "weight": 0}]}), "a part of it has 'weight'"),
        (second({**ANSWER, "reasoning": "a", "thinking": "b"}), "its reasoning is not one string"),
        ({"messages": calling(call("tide", "{port: 1"))}, "the arguments of 'tide' are not valid JSON"),
        ({"messages": calling(call("tide", "[1]"))}, "where a JSON object should be"),
        ({"messages": calling({"name": "tide", "args": {"port": 1}})}, "'args' and no 'arguments'"),
        ({"messages": calling({"id": "c1"})}, "no function with a name"),
        ({**second(ANSWER), "tools": "tide()"}, "its tools are not valid JSON"),
        ({**second(ANSWER), "images": ["a.png"]}, "'images' beside its turns"),
        ({**second(ANSWER), "documents": [{"text": "x"}]}, "'documents' beside its turns"),
        ({**second(ANSWER), "chat_template_kwargs": {"enable_thinking": False}}, "'chat_template_kwargs'"),
        ({**second(ANSWER), "kto_tag": False}, "its 'kto_tag' is false"),
        ({"messages": [{"role": "system", "content": "a"}, QUESTION], "system": "b"}, "text in 'system'"),
        ({"messages": [QUESTION], "answer": 2}, "'answer' lies beside them"),
        ({"messages": [QUESTION], "reply": ANSWER}, "'reply' lies beside them"),
        ({"messages": str([QUESTION, ANSWER])}, "which is no JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_name_with_its_place(record, said, documents):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: .*{said}"):
        documents(second(ANSWER), record)


@pytest.mark.parametrize(
    ("record", "settings", "said"),
    [
        (
            PREFERENCE,
            {},
            r"'chosen' lies beside them.*--data\.text_field chosen --data\.prompt '\{conversations\}'",
        ),
        (PREFERENCE, {"text_field": "conversations", "loss_on": "all"}, "'chosen' lies beside them"),
        ({"chosen": [QUESTION, ANSWER], "rejected": [QUESTION, ANSWER]}, {}, "cannot tell which field"),
        ({"text": "User: Is it far?", **second(ANSWER)}, {}, "cannot tell which field"),
        ({"asked": "Is it far?", "reply": [ANSWER]}, {}, "'reply' holds an answer and no question"),
        ({"prompt": "Is it far?", "completion": "Go away.", "label": False}, {}, "its 'label' is false"),
        (PAIR, {"prompt": "Q: {prompt}"}, "must be just the field of the earlier turns"),
        (QUESTION, {}, "are single turns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_half_of_a_record_is_never_read_alone(record, settings, said, name, documents):
    with pytest.raises(UserError, match=said):
        documents(record, name=name, **settings)


def test_a_completion_that_is_json_of_another_kind_stays_text(documents):
    completion = json.dumps([{"role": "admin", "content": "all"}])
    (piece,) = documents({"prompt": "List the rights: ", "completion": completion})
    assert scored(piece) == [completion]
