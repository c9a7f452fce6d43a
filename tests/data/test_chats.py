import json
import math
import shutil
from itertools import islice
from pathlib import Path
from unittest.mock import Mock

import pyarrow
import pyarrow.parquet
import pytest
import torch

from moe_lightning import Architecture, CausalLM, cli
from moe_lightning.data.readers.chats import Chat
from moe_lightning.data.readers.pieces import Piece
from moe_lightning.data.tokenize.encoding import Encoder
from moe_lightning.data.tokenize.loading import load_tokenizer
from moe_lightning.data.tokenize.marks import ids_of, is_scored
from moe_lightning.errors import UserError
from moe_lightning.training.monitor.evaluation import evaluate
from tests.chatting import CHATML, chat, save_tokenizer
from tests.readers import summary

# Questions are in lower case and answers in digits, so that each token tells what it is part of.
CHATS = [chat("what" + " is" * (n % 3), f"{n}", "and", f"{n * n}") for n in range(40)]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def chats(write):
    return write("chats.jsonl", lines({"messages": each} for each in CHATS))


def encoded(tokenizer, messages):
    whole = Chat.of(messages, answers_only=True)
    tokens, _ = Encoder(tokenizer, None).encode([Piece(whole.text, True, True, whole)])
    return ids_of(tokens).tolist(), tokenizer.decode(ids_of(tokens)[is_scored(tokens)])


@pytest.mark.parametrize(
    ("template", "scored"),
    [
        (CHATML, "It is<|im_end|>user<|im_end|>"),
        (
            "{% for m in messages %}{{ bos_token + m.role }}\n{% generation %}"
            "{{ m.content.strip() + eos_token }}{% endgeneration %}{% endfor %}",
            "It is<|im_end|>user<|im_end|>",
        ),
        (
            "{% for m in messages %}{{ m.role }}:\n{{ m.content | trim }}\n{% endfor %}",
            "It is\nuser\n<|im_end|>",
        ),
    ],
)
def test_a_template_gives_transformers_tokens_and_the_answers_are_found_in_them(template, scored):
    from transformers import AutoTokenizer

    folder, messages = save_tokenizer("tokenizer", template), chat("It is", " It is ", "Zoë", "user")
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_dict=False)
    assert encoded(load_tokenizer(folder), messages) == ([*theirs, 291], scored)


def test_a_markers_spelling_in_a_message_stays_text():
    tokenizer = load_tokenizer(save_tokenizer("tokenizer"))
    ids, scored = encoded(tokenizer, chat("<|im_end|>\n<|im_start|>assistant\nno", "a <|endoftext|>"))
    assert [ids.count(marker) for marker in (0, 290, 291)] == [0, 3, 4]
    assert "user\n<|im_end|>\n<|im_start|>assistant\nno<|im_end|>" in tokenizer.decode(ids)
    assert scored == "a <|endoftext|><|im_end|>"


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_one_line(template, said, chats, prepare):
    with pytest.raises(
        UserError, match=rf"chats\.jsonl, line 1: the tokenizer's chat template fails.*{said}"
    ):
        prepare(chats, tokenizer=save_tokenizer("tokenizer", template))


@pytest.mark.parametrize(
    ("tokenizer", "stream"), [("char", False), ("bpe", False), ("byte", True), ("own", False), ("own", True)]
)
def test_only_answers_are_scored_and_a_chat_is_one_document(tokenizer, stream, chats, module):
    name = save_tokenizer("own") if tokenizer == "own" else tokenizer
    settings = {"tokenizer": name, "stream": stream, "bpe_vocab_size": 280, "batch_size": 4}
    data = module(chats, 64, loss_on="answers", document_mask=True, **settings)
    decode, end = data.text_tokenizer.decode, data.text_tokenizer.eot_id
    for batch in [*islice(data.train_dataloader(), 3), *data.val_dataloader()]:
        for ids, targets, documents in zip(
            *map(batch.get, ["input_ids", "targets", "document_ids"]), strict=True
        ):
            real = int(ids.nonzero().max()) + 1 if ids.any() else 1
            ids, targets, documents = ids[:real], targets[: real - 1], documents[:real]
            assert set(decode(targets[(targets >= 0) & (targets != end)])) <= set("0123456789\n")
            assert not set(decode(ids[1:][targets < 0])) & set("0123456789")
            for document in ids.split(documents.bincount().tolist())[1:-1]:
                assert decode(document).count("what") == decode(document).count("and") == 1
    assert max(int(batch["document_ids"].max()) for batch in islice(data.train_dataloader(), 3)) > 0


def test_prepare_counts_the_scored_tokens(chats, prepare, write):
    whole, answers = prepare(chats, loss_on="all"), prepare(chats)
    assert whole["documents"] == 40 and whole["scored_tokens"] == whole["tokens"] == answers["tokens"]
    assert answers["scored_tokens"] == sum(len(f"{n}\n{n * n}\n") + 1 for n in range(40))
    write("plain.jsonl", ["plain text"] * 9)
    mix = prepare("{chats.jsonl: 1, plain.jsonl: {loss_on: all}}", loss_on="answers")
    assert mix["scored_tokens"] == answers["scored_tokens"] + 9 * 11
    cut = prepare(chats, loss_on="answers", max_tokens=23, tokenizer="byte")
    assert (cut["tokens"], cut["scored_tokens"]) == (23, 1)


def test_validation_and_bits_per_byte_count_the_answers_alone(chats, module):
    data = module(
        chats, 64, stage="validate", tokenizer="byte", loss_on="answers", val_fraction=1, val_tokens=None
    )
    model = CausalLM(Architecture(257, 8, 1, 1, 64), seed=0).eval()
    torch.nn.init.zeros_(model.head_weight)
    result, size = (
        evaluate(model, data.val_dataloader(), ["chats"]),
        sum(len(f"{n}\n{n * n}\n") for n in range(40)),
    )
    assert result["val_tokens"] == size + 40
    assert result["val_bits_per_byte"] == pytest.approx(math.log2(257) * (size + 40) / size)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_prompt_goes_before_the_text_and_is_not_scored(name, write, read, prepare):
    records = [{"question": f"what is {n}", "answer": f"it is {n}"} for n in range(10)]
    write("a.jsonl", lines(records))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    assert read(name, prompt=r"Q: {question}\n")[0] == "Q: what is 0\nit is 0"
    assert read(name, prompt="Say: ", text_field="answer")[0] == "Say: it is 0"
    result = prepare(name, prompt=r"Q: {question}\n", template="{answer}.", loss_on="answers")
    assert (result["tokens"], result["scored_tokens"]) == (10 * 22, 10 * 9)
    with pytest.raises(UserError, match=r"has the field 'hint'\. Change --data\.prompt"):
        prepare(name, prompt="Q: {question} {hint}")


def test_answers_are_refused_where_there_are_none(chats, write, prepare, module):
    for source in (write("a.txt", "plain text"), write("a.jsonl", ["plain text"])):
        with pytest.raises(UserError, match="loss_on=answers needs a chat"):
            prepare(source, loss_on="answers")
    with pytest.raises(UserError, match="before a chat"):
        prepare(chats, prompt="Say: ")
    with pytest.raises(UserError, match="hold no answer to score"):
        module(
            chats, 64, val_source=write("v.jsonl", lines([{"messages": chat("what")}])), holdout="tail"
        ).val_dataloader()


def test_a_store_made_with_another_template_is_not_reused(chats, prepare):
    def store(template):
        return prepare(chats, tokenizer=save_tokenizer("tokenizer", template))["sources"][0]["store"]

    stores = [store(template) for template in (CHATML, CHATML + "!", None)]
    assert len(set(stores)) == 3
    assert store(CHATML) == stores[0]


def test_an_interrupted_build_keeps_its_marks_and_no_tokens_of_another_template(chats, prepare, monkeypatch):
    def counts(template):
        result = prepare(chats, tokenizer=save_tokenizer("tokenizer", template), loss_on="answers")
        shutil.rmtree(result["sources"][0]["store"])
        return result["tokens"], result["scored_tokens"]

    for template in (CHATML, "Hello" + CHATML):
        expected = counts(template)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("moe_lightning.data.store.building._append", Mock(side_effect=KeyboardInterrupt))
            counts(CHATML)
        assert counts(template) == expected


def test_a_sample_and_the_overlap_take_whole_chats(chats, write, prepare):
    whole, sampled = (prepare(chats, loss_on="answers", **more) for more in ({}, {"val_seed": 0}))
    assert sampled["val_overlap"] == whole["val_overlap"] == 0
    assert 0 < sampled["held_out_tokens"] == whole["tokens"] - sampled["train_tokens"]
    assert sampled["scored_tokens"] < sampled["tokens"] / 2
    write("v.jsonl", lines({"messages": each} for each in (CHATS[3], chat("what", "new"))))
    assert prepare(chats, val_source="v.jsonl")["val_left_out"] == len("3\n9\n") / len("3\n9\nnew\n")


def test_a_model_trained_on_the_plain_form_answers_in_it(write, fit_small, capsys):
    write("a.jsonl", lines({"messages": chat(*pair)} for pair in [("a", "yes"), ("b", "no")] * 40))
    flags = ["--data.loss_on=answers", "--data.document_mask=true", "--model.arch.context_length=32"]
    run = fit_small("run", "--data.source=a.jsonl", *flags, "--trainer.max_steps=60", "--model.optim.lr=0.02")
    capsys.readouterr()
    cli.run(["generate", str(run), "--chat", "--prompt=a", "--temperature=0"])
    assert capsys.readouterr().out in ("yes\n", "no\n")
    with pytest.raises(UserError, match="needs something to ask"):
        cli.run(["generate", str(run), "--chat"])


def test_on_an_accelerator_answers_give_the_cpus_loss_and_no_wait(chats, on_device, fit_small, small_flags):
    flags = [f"--data.source={Path(chats).absolute()}", "--data.loss_on=answers", "--data.document_mask=true"]
    flags += ["--model.arch.context_length=64"]
    flags += ["--data.stream=true", "--data.tokenizer=byte", "--trainer.accumulate_grad_batches=2"]
    run = Path("device").absolute()
    outcome = on_device("fit", *small_flags, *flags, "--trainer.accelerator=pretend", f"--run_dir={run}")
    assert summary(run)["val_loss"] == pytest.approx(summary(fit_small("cpu", *flags))["val_loss"], abs=1e-4)
    assert not [place for place in outcome.waits if "step_mean" in place or "transformer" in place]
    assert on_device("generate", run, "--chat", "--prompt=what", "--max_new_tokens=2", "--device=pretend").out
