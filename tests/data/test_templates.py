"""From a chat to ids and scored flags, against transformers and against what each template writes."""

import json
import random
import shutil
from itertools import islice
from typing import NamedTuple
from unittest.mock import Mock

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from moe_lightning.data.readers.chats import Chat
from moe_lightning.data.tokenize.chat_format import ChatFormat, answer_stop_ids, chat_prompt
from moe_lightning.data.tokenize.loading import load_tokenizer
from moe_lightning.data.tokenize.tokenizers import ByteTokenizer
from moe_lightning.errors import UserError
from tests.chatting import chat, save_tokenizer

MARKERS = ["<|open|>", "<|close|>", "<|call|>", "<|sep|>", "<|user|>", "<|assistant|>", "<s>", "</s>"]
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
TOOLS = "{% if tools %}{{ tools | tojson }}\n{% endif %}"
PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n{% endfor %}" + PROMPT


def calls(message):
    return "".join(json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", []))


class Template(NamedTuple):
    source: str
    answer: object  # gives the scored text of an assistant's message, and is told whether that is the last


def each_message(body):
    return TOOLS + "{% for m in messages %}" + body + "{% endfor %}"


def with_marked_calls(message, is_last):
    text = message["content"]
    for call in message.get("tool_calls", []):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        text += f"{call['function']['name']}<|sep|>{arguments}"
    return text + ("<|call|>" if "tool_calls" in message else "<|close|>")


def with_reasoning(opening):
    def answer(message, is_last):
        reasoning = f"{opening}{message['reasoning_content']}</think>" if is_last else ""
        return reasoning + message["content"] + calls(message) + "<|close|>"

    return answer


HEADER = "<|open|>{{ m.role }}\n"
REASONING = each_message(
    HEADER + "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}" + CALLS + "<|close|>\n"
)
TEMPLATES = {
    "headers": Template(
        each_message(HEADER + "{{ m.content | trim }}" + CALLS + "<|close|>\n") + PROMPT,
        lambda m, _: m["content"].strip() + calls(m) + "<|close|>",
    ),
    "no generation prompt, and a result needs its call": Template(
        each_message(
            "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}"
            "{% endif %}[{{ m.role }}] {{ m.content }}" + CALLS + "</s>"
        ),
        lambda m, _: m["content"] + calls(m) + "</s>",
    ),
    "the question ends the prompt": Template(
        "{{ bos_token }}"
        + each_message(
            "{% if m.role == 'assistant' %} {{ m.content | trim }}" + CALLS + " </s>"
            "{% else %}[IN] {{ m.content }} [/IN]{% endif %}"
        ),
        lambda m, _: " " + m["content"].strip() + calls(m) + " </s>",
    ),
    "reasoning in the last turn alone": Template(REASONING + PROMPT, with_reasoning("<think>")),
    "the prompt opens the reasoning": Template(
        REASONING + PROMPT.replace("\n", "\n<think>"), with_reasoning("")
    ),
    "calls have markers of their own": Template(
        each_message(
            HEADER + "{{ m.content }}{% for c in m.tool_calls or [] %}"
            "{{ c.function.name }}<|sep|>{{ c.function.arguments | tojson }}{% endfor %}"
            "{{ '<|call|>' if m.tool_calls else '<|close|>' }}\n"
        )
        + "{{ '<|open|>assistant\n' if add_generation_prompt else eos_token }}",
        with_marked_calls,
    ),
    "no markers": Template(
        each_message("{{ m.role | upper }}:\n{{ m.content | trim }}" + CALLS + "{{ '\n' }}")
        + "{% if add_generation_prompt %}ASSISTANT:\n{% endif %}",
        lambda m, _: m["content"].strip() + calls(m) + "\n",
    ),
}
WORDS = [
    "the",
    "ferry",
    "assistant",
    "user:",
    "Zoë",
    "日本",
    "42",
    "<b>",
    '"q"',
    "\\",
    "\n",
    "  ",
    "[IN]",
    "{}",
]


def byte_tokenizer(template, **more):
    backend = ByteTokenizer(eot=False).to_backend()
    backend.add_special_tokens(MARKERS)
    theirs = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template, **more
    )
    theirs.save_pretrained("tokenizer")
    return load_tokenizer("tokenizer")


def encoded(tokenizer, messages, tools=None):
    """The ids, the scored text, and the characters that were left out."""
    result = ChatFormat(tokenizer).encode(Chat.of(messages, answers_only=True, tools=tools))
    return result.ids.tolist(), tokenizer.decode(result.ids[result.in_answer]), result.left_out


def random_chat(rng, words):
    def text():
        return " ".join(rng.choices(words, k=rng.choice([0, 1, 1, 3, 9])))

    def answer(**more):
        return {"role": "assistant", "content": text(), "reasoning_content": text(), **more}

    messages = [{"role": "system", "content": text()}] * rng.randrange(2)
    for _ in range(rng.randint(1, 4)):
        messages.append({"role": "user", "content": text()})
        if rng.random() < 0.3:
            functions = [{"name": "tide", "arguments": {"port": text()}} for _ in range(rng.randint(1, 2))]
            messages.append(answer(tool_calls=[{"type": "function", "function": each} for each in functions]))
            messages.append({"role": "tool", "content": text()})
        messages.append(answer())
    return messages, rng.choice([None, [{"name": "tide", "description": text()}]])


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_chats_have_transformers_tokens_and_just_their_answers_are_scored(name):
    template = TEMPLATES[name]
    tokenizer = byte_tokenizer(template.source)
    theirs = AutoTokenizer.from_pretrained("tokenizer")
    rng = random.Random(name)
    for number in range(60):
        spells_markers = number % 3 == 0
        messages, tools = random_chat(rng, WORDS + MARKERS * spells_markers)
        ids, scored, _ = encoded(tokenizer, messages, tools)
        assert ids == theirs.apply_chat_template(
            messages, tools=tools, return_dict=False, sanitize_control_tokens=spells_markers
        )
        answers = [each for each in messages if each["role"] == "assistant"]
        assert scored == "".join(template.answer(each, each is messages[-1]) for each in answers)


def test_subwords_and_the_prompt_are_those_of_transformers():
    folder = save_tokenizer("tokenizer")
    tokenizer = load_tokenizer(folder)
    theirs = AutoTokenizer.from_pretrained(folder)
    rng = random.Random(0)
    for _ in range(30):
        messages, _ = random_chat(rng, [*WORDS, "What is", "Paris."])
        messages = [{"role": each["role"], "content": each["content"]} for each in messages]
        assert encoded(tokenizer, messages)[0] == theirs.apply_chat_template(messages, return_dict=False)
    prompt = theirs.apply_chat_template(chat("What is"), add_generation_prompt=True, return_dict=False)
    assert chat_prompt(tokenizer, "What is") == prompt


def test_a_sentencepiece_tokenizer_gets_no_space_after_a_marker_if_its_config_says_so(write):
    symbols = ["<unk>", "<s>", "</s>", "▁", *"[]abeinrstu"]
    backend = Backend(models.BPE({each: i for i, each in enumerate(symbols)}, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always")
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(symbols[:3])
    write("tokenizer/tokenizer.json", backend.to_str())
    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": template}
    write("tokenizer/tokenizer_config.json", json.dumps(config))
    ids, _, _ = encoded(load_tokenizer("tokenizer"), chat("a", "b"))
    assert "".join(symbols[i] for i in ids) == "<s>[user]a</s>[assistant]b</s>"


def test_markers_that_only_a_side_file_names_are_tokens(write):
    write("tokenizer/tokenizer.json", ByteTokenizer().to_backend().to_str())
    added = {257: {"content": "<|open|>", "special": True}, 258: {"content": "<|close|>", "special": True}}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added}
    write("tokenizer/tokenizer_config.json", json.dumps(config))
    write("tokenizer/chat_template.jinja", PLAIN)
    tokenizer = load_tokenizer("tokenizer")
    ids, scored, _ = encoded(tokenizer, chat("a", "b"))
    assert (tokenizer.vocab_size, ids.count(257), scored) == (259, 2, "b<|close|>")
    assert answer_stop_ids(tokenizer) == [258, 256]


def test_a_chat_with_tools_takes_the_template_of_that_name():
    tokenizer = byte_tokenizer({"default": PLAIN, "tool_use": TOOLS + PLAIN})
    tools = [{"name": "cat", "description": "Prints <|sep|>"}]
    plain = tokenizer.decode(encoded(tokenizer, chat("a", "b"))[0])
    ids, _, _ = encoded(tokenizer, chat("a", "b"), tools)
    assert tokenizer.decode(ids) == f"{json.dumps(tools)}\n{plain}"
    assert tokenizer.vocabulary["<|sep|>"] not in ids


def test_the_next_turns_marker_closes_an_answer_that_has_none_of_its_own():
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    tokenizer = byte_tokenizer(template + "{% if add_generation_prompt %}<|assistant|>{% endif %}")
    result = ChatFormat(tokenizer).encode(Chat.of(chat("a", "b", "c", "d"), answers_only=True))
    assert tokenizer.decode(result.ids[result.in_answer]) == "b<|user|>d"
    assert result.ends_in_open_answer


def test_a_template_that_looks_at_the_end_of_a_message_is_followed():
    tokenizer = byte_tokenizer(PLAIN.replace("m.content", "m.content.replace('/quiet', '').rstrip()"))
    ids, scored, _ = encoded(tokenizer, chat("a /quiet", "b /quiet", "c", "d"))
    assert tokenizer.decode(ids).startswith("<|open|>user\na<|close|>\n")
    assert scored == "b<|close|>d<|close|>"


def test_reasoning_that_a_template_drops_is_counted():
    tokenizer = byte_tokenizer(PLAIN.replace("m.content", "m.content.split('</think>')[-1]"))
    assert encoded(tokenizer, chat("Far?", "<think>Two miles.</think>No."))[1:] == ("No.<|close|>", 10)
    messages = chat("Far?", "No.")
    assert encoded(tokenizer, messages)[2] == 0
    messages[1]["reasoning_content"] = "Near."
    assert encoded(tokenizer, messages)[2] == 5


def test_the_date_is_fixed():
    tokenizer = byte_tokenizer(
        "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + PLAIN
    )
    assert tokenizer.decode(encoded(tokenizer, chat("a", "b"))[0]).startswith("01 Jan 2025<|open|>")


CALLING = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Tide?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "tide", "arguments": {"a": 1}}}],
    },
    {"role": "tool", "content": "noon"},
    {"role": "assistant", "content": "At noon."},
]
WITH_CALLS = PLAIN.replace("<|close|>", CALLS + "<|close|>")


@pytest.mark.parametrize("answers_only", [True, False])
@pytest.mark.parametrize(
    ("template", "lost"),
    [
        ("chatml", r"the text of turn 1 \(system\)"),
        ("{% for m in messages %}{{ m['from'] }}: {{ m['value'] }}\n{% endfor %}", "the text of turn 1"),
        (
            WITH_CALLS.replace("in messages", "in messages if m.role != 'tool'"),
            r"the text of turn 4 \(tool\)",
        ),
        (WITH_CALLS.replace("in messages", "in messages[:-1]"), r"the text of turn 5 \(assistant\)"),
        (PLAIN, "the tool calls of turn 3"),
        (WITH_CALLS.replace("c.function", "c.function.name"), "the arguments of the tool calls of turn 3"),
        (WITH_CALLS, "the tools"),
    ],
)
def test_a_template_that_loses_a_part_of_a_chat_is_refused(template, lost, answers_only):
    with pytest.raises(UserError, match=f"does not write {lost}"):
        ChatFormat(byte_tokenizer(template)).encode(Chat.of(CALLING, answers_only, tools=[{"name": "tide"}]))


def test_a_question_is_not_asked_through_a_template_that_loses_it():
    with pytest.raises(UserError, match="does not write the text of turn 1"):
        chat_prompt(byte_tokenizer("chatml"), "Far?")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_chat_is_rendered_no_more_often_than_a_short_one(name, monkeypatch):
    tokenizer = byte_tokenizer(TEMPLATES[name].source)
    render = tokenizer.in_transformers.apply_chat_template
    lengths = []

    def counted(messages, **options):
        lengths.append(len(messages))
        return render(messages, **options)

    monkeypatch.setattr(tokenizer.in_transformers, "apply_chat_template", counted)
    encoded(tokenizer, chat(*(f"turn {n}" for n in range(2000))))
    assert sum(lengths) < 3 * 2000


def test_prepare_gives_the_share_that_a_template_drops_also_after_an_interruption(
    write, prepare, monkeypatch
):
    byte_tokenizer(PLAIN.replace("m.content", "m.content.split('</think>')[-1]"))
    chats = [{"messages": chat(f"Is {n} far?", "<think>Two miles.</think>No.")} for n in range(20)]
    write("chats.jsonl", "".join(json.dumps(each) + "\n" for each in chats))
    result = prepare("chats.jsonl", tokenizer="tokenizer")
    assert result["dropped_by_template"] == pytest.approx(20 * len("Two miles.") / result["characters"])
    shutil.rmtree(result["sources"][0]["store"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("moe_lightning.data.store.building._append", Mock(side_effect=KeyboardInterrupt))
        prepare("chats.jsonl", tokenizer="tokenizer")
    assert prepare("chats.jsonl", tokenizer="tokenizer") == result


@pytest.mark.filterwarnings("error::moe_lightning.errors.SetupWarning")
@pytest.mark.parametrize("stream", [False, True])
def test_chats_that_are_already_written_out_need_a_setting(stream, write, module, prose):
    tokenizer = byte_tokenizer(PLAIN)
    texts = [f"<|open|>user\n{prose(4, n)}</s>\n<|open|>assistant\nNo.</s>\n" for n in range(60)]
    write("rendered.jsonl", texts)
    settings = {"tokenizer": "tokenizer", "stream": stream, "batch_size": 2, "document_mask": True}
    with pytest.raises(UserError, match=r"already written out\. Set --data\.markers=tokens"):
        module("rendered.jsonl", 200, **settings)
    for markers in ("tokens", "text"):
        data = module("rendered.jsonl", 200, markers=markers, **settings)
        (batch,) = islice(data.train_dataloader(), 1)
        second = batch["input_ids"][0][batch["document_ids"][0] == 1]
        assert tokenizer.decode(second[:-1]) in texts
        assert second.tolist().count(tokenizer.vocabulary["<|open|>"]) == (2 if markers == "tokens" else 0)
    with pytest.raises(UserError, match="char and byte"):
        module("rendered.jsonl", tokenizer="byte", markers="tokens", stream=stream)
