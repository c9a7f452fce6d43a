"""A published model means here what it means in transformers, and comes back as it came."""

import json
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from moe_lightning import Architecture, CorpusDataModule, LanguageModelModule, UserError, cli, load
from moe_lightning.data.readers.pieces import Piece, Prompted
from moe_lightning.data.tokenize import loading
from moe_lightning.data.tokenize.chat_format import chat_prompt
from moe_lightning.data.tokenize.encoding import Encoder
from moe_lightning.data.tokenize.loading import load_tokenizer
from moe_lightning.data.tokenize.marks import ids_of, is_scored
from moe_lightning.data.tokenize.tokenizers import ByteTokenizer, tokenizer_from_dict
from moe_lightning.pretrained import loader
from moe_lightning.runs import migrate
from tests.chatting import CHATML, chat, save_tokenizer
from tests.readers import summary

START, END, USER = 256, 257, 258
# What release 0.2.0 gave for the sample of version 2.
OLD_PROMPT = [
    290, 277, 276, 270, 199, 34, 69, 221, 66, 82, 73, 69, 70, 14, 291, 199, 290, 282, 199, 263,
    267, 221, 28, 92, 73, 77, 63, 69, 78, 68, 92, 30, 291, 199, 290, 266, 278, 280, 84, 199,
]  # fmt: skip
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def backend_with_start():
    backend = ByteTokenizer(eot=False).to_backend()
    backend.add_special_tokens(["<s>", "</s>", "<|user|>", "<|assistant|>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", START)])
    return backend


@pytest.fixture
def original(theirs):
    """A folder with a start token, two stop tokens, two templates and generation settings."""
    model = theirs("llama", vocab_size=260, bos_token_id=START, eos_token_id=END, num_hidden_layers=1)
    model.generation_config.update(eos_token_id=[END, USER], do_sample=True, temperature=0.6)
    model.save_pretrained("original")
    PreTrainedTokenizerFast(
        tokenizer_object=backend_with_start(),
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=["<|user|>"],
        chat_template={"default": TEMPLATE, "tool_use": TEMPLATE + "!"},
        model_max_length=400,
    ).save_pretrained("original")
    return "original"


def what_transformers_sees(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    return {
        "ids": tokenizer("Far <|user|>").input_ids,
        "special tokens": (tokenizer.special_tokens_map, tokenizer.all_special_ids),
        "templates": tokenizer.chat_template,
        "limits": (tokenizer.model_max_length, model.config.max_position_embeddings),
        "ids in the config": (
            model.config.bos_token_id,
            model.config.eos_token_id,
            model.config.pad_token_id,
        ),
        "generation": model.generation_config.to_diff_dict(),
    }


def tune(source, *flags):
    small = ["--model.arch.context_length=16", "--data.val_tokens=64", "--trainer.max_steps=2"]
    small += ["--monitor.sample_tokens=2", "--monitor.pictures=false", "--trainer.accelerator=cpu"]
    cli.run(
        [
            "fit",
            "--config=run/config.yaml",
            f"--data.source={source}",
            "--run_dir=tuned",
            *small,
            *flags,
        ]
    )


def test_a_tuned_model_is_still_the_model(original, small_corpus):
    cli.run(["import", original, "run", "--context_length=128"])
    tune(small_corpus)
    cli.run(["upcycle", "tuned", "moe"])
    for run in ("run", "tuned", "moe"):
        cli.run(["export", run, f"exported-{run}"])
        assert what_transformers_sees(f"exported-{run}") == what_transformers_sees(original)
    model, _ = load("tuned")
    ids = torch.arange(200)[None]
    expected = AutoModelForCausalLM.from_pretrained("exported-tuned")(ids).logits
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=0)
    config = json.loads(
        Path("exported-tuned/tokenizer_config.json").read_text()
    )  # as transformers 4 reads it
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert config["additional_special_tokens"] == ["<|user|>"]


def test_generation_starts_and_stops_as_in_transformers(original, capsys):
    tokenizer = AutoTokenizer.from_pretrained(original)
    model = AutoModelForCausalLM.from_pretrained(original)
    prompt = tokenizer("Far", return_tensors="pt").input_ids
    written = model.generate(prompt, max_new_tokens=8, do_sample=False)[0].tolist()
    new = written[prompt.shape[1] :]
    stop = next(place for place in range(2, 8) if new[place] not in new[:place])
    model.generation_config.eos_token_id = [END, new[stop]]
    model.save_pretrained(original)

    cli.run(["import", original, "run"])
    assert "the same as transformers gives" in capsys.readouterr().out
    cli.run(["generate", "run", "--prompt=Far", "--temperature=0", "--max_new_tokens=8"])
    assert capsys.readouterr().out == "Far" + tokenizer.decode(new[:stop]) + "\n"
    assert chat_prompt(load("run")[1], "a") == [START, USER, 97, 259]


def test_import_prints_the_commands_for_a_chat_model(original, capsys):
    cli.run(["import", original, "run"])
    out = capsys.readouterr().out
    assert "generate run --chat --prompt" in out
    assert "--data.source chats.jsonl --model.arch.context_length 512" in out


@pytest.mark.parametrize("bare", [False, True])
def test_a_start_token_goes_before_each_document_and_is_not_scored(bare, original):
    backend_with_start().save("bare.json")
    tokenizer = pickle.loads(pickle.dumps(load_tokenizer("bare.json" if bare else original)))
    assert tokenizer.encode("a") == [START, 97]
    pieces = [Piece("a", True, False), Piece("b", False, True), Piece("", True, True), Piece("c", True, True)]
    tokens, lengths = Encoder(tokenizer, None).encode(pieces)
    assert ids_of(tokens).tolist() == [START, 97, 98, END, START, 99, END]
    assert is_scored(tokens).tolist() == [False, True, True, True, False, True, True]
    assert lengths.tolist() == [2, 2, 0, 3]
    tokens, _ = Encoder(tokenizer, None).encode([Piece("ab", True, True, Prompted([(1, 2)]))])
    assert ids_of(tokens).tolist() == [START, 97, 98, END]
    assert is_scored(tokens).tolist() == [False, False, True, True]


def test_a_tokenizer_that_a_run_could_not_hold_is_refused_at_import(original, monkeypatch):
    class Lowering(PreTrainedTokenizerFast):
        def encode(self, text, **options):
            return super().encode(text.lower(), **options)

    monkeypatch.setattr(loading, "auto_tokenizer", Lowering.from_pretrained)
    with pytest.raises(UserError, match="gives other ids"):
        cli.run(["import", original, "run"])


def test_code_that_comes_with_a_tokenizer_is_not_run():
    folder = Path(save_tokenizer("tokenizer"))
    (folder / "own.py").write_text("open('ran', 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="custom code"):
        load_tokenizer(folder)
    assert not Path("ran").exists()


def test_a_stored_tokenizer_cannot_make_transformers_open_a_file(original):
    stored = load_tokenizer(original).to_dict()
    stored["options"]["auto_map"] = stored["special_tokens"]["vocab_file"] = "elsewhere"
    assert "elsewhere" not in tokenizer_from_dict(stored).in_transformers.init_kwargs.values()


def test_a_bare_tokenizer_and_a_stored_one_need_no_transformers(original, monkeypatch):
    stored = load_tokenizer(original).to_dict()
    backend_with_start().save("tokenizer.json")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert load_tokenizer(".").encode("a") == tokenizer_from_dict(stored).encode("a") == [START, 97]
    with pytest.raises(UserError, match=r"moe-lightning\[transformers\]"):
        load_tokenizer(original)


def test_stored_tokenizers_of_versions_2_and_3_keep_their_ids():
    samples = Path(__file__).parents[1] / "data"
    old = json.loads((samples / "tokenizer_v2.json").read_bytes())
    new = json.loads((samples / "tokenizer_v3.json").read_bytes())
    assert chat_prompt(tokenizer_from_dict(migrate.tokenizer(old)), "What <|im_end|>") == OLD_PROMPT
    tokenizer = tokenizer_from_dict(new)
    assert tokenizer.to_dict() == new
    assert (tokenizer.encode("ab"), tokenizer.stop_ids) == ([2, 0, 1], [4, 3])
    assert chat_prompt(tokenizer, "a") == [2, 0, 4]


def test_a_run_of_an_earlier_release_continues_without_the_start_token(original, fit_small):
    flags = ["--data.tokenizer=tokenizer.json", "--trainer.max_steps=2"]
    without_start = backend_with_start()
    without_start.post_processor = None
    without_start.save("tokenizer.json")
    fit_small("run", *flags)
    backend_with_start().save("tokenizer.json")  # what an earlier release read as the above
    run = fit_small("run", *flags, "--trainer.max_steps=3")
    assert summary(run)["steps"] == 3
    assert load(run)[1].encode("a") == [97]


def test_a_users_own_trainer_continues_without_the_start_token_too(small_corpus):
    def train(steps, ckpt_path=None):
        arch = Architecture(d_model=8, n_layers=1, n_heads=1, context_length=16, d_ff=8)
        module = LanguageModelModule(arch, seed=0)
        data = CorpusDataModule(source=str(small_corpus), tokenizer="tokenizer.json", val_tokens=32)
        trainer = Trainer(max_steps=steps, accelerator="cpu", logger=False, enable_checkpointing=False)
        trainer.fit(module, data, ckpt_path=ckpt_path)
        trainer.save_checkpoint(f"{steps}.ckpt")
        return module, data

    without_start = backend_with_start()
    without_start.post_processor = None
    without_start.save("tokenizer.json")
    train(1)
    backend_with_start().save("tokenizer.json")  # what an earlier release read as the above
    module, data = train(2, "1.ckpt")
    assert module.tokenizer.encode("a") == data.text_tokenizer.encode("a") == [97]
    other = backend_with_start()
    other.model = ByteTokenizer().to_backend().model
    other.save("tokenizer.json")
    with pytest.raises(UserError, match="which a continued run cannot follow"):
        train(3, "2.ckpt")


def test_a_new_model_with_a_separator_never_gets_a_start_token(original, fit_small):
    fit_small("run", f"--data.tokenizer={original}", r"--data.separator=\n", "--trainer.max_steps=1")
    assert load("run")[1].encode("a") == [97]
    cli.run(["export", "run", "exported"])
    assert AutoTokenizer.from_pretrained("exported").encode("a") == [97]


def test_a_model_that_has_a_start_token_refuses_a_separator(original, small_corpus):
    cli.run(["import", original, "run"])
    with pytest.raises(UserError, match="trained with <s> before each document"):
        cli.run(["validate", "run", f"--data.source={small_corpus}", r"--data.separator=\n"])


def write_chats():
    with open("chats.jsonl", "w") as file:
        for number in range(20):
            question = {"role": "user", "content": f"Is stop {number} far away?"}
            answer = {"role": "assistant", "content": f"{number * 7} miles."}
            print(json.dumps({"messages": [question, answer]}), file=file)
    return "chats.jsonl"


def test_nothing_may_stand_before_a_chat_that_a_template_writes(original):
    data = CorpusDataModule(source=write_chats(), tokenizer=original, separator="\n")
    data.bind(context_length=64, seed=0)
    with pytest.raises(UserError, match="separator would stand before each chat"):
        data.setup("fit")


def test_the_sample_of_a_chat_model_answers_a_whole_question(original):
    cli.run(["import", original, "run"])
    tune(write_chats(), "--model.arch.context_length=64", "--trainer.max_steps=1")
    assert re.match(r"<s><\|user\|>Is stop \d+ far away\?<\|assistant\|>", summary(Path("tuned"))["sample"])


def test_a_continued_run_may_not_change_its_template(fit_small):
    folder = save_tokenizer("tokenizer")
    fit_small("run", f"--data.tokenizer={folder}", "--trainer.max_steps=2")
    save_tokenizer("tokenizer", CHATML + "!")
    with pytest.raises(UserError, match=r"what data\.tokenizer gives"):
        fit_small("run", f"--data.tokenizer={folder}", "--trainer.max_steps=3")


def test_fp8_without_accelerate_is_refused_before_any_weight_is_looked_for(theirs, monkeypatch):
    theirs("mixtral", quantization_config={"quant_method": "fp8"}).config.save_pretrained("model")
    monkeypatch.setattr(loader, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install accelerate"):
        loader.ModelLoader("model")


@pytest.mark.parametrize("stream", [False, True])
def test_documents_are_validated_as_transformers_scores_each_alone(stream, original, capsys):
    texts = [f"Stop {n} is {n * n} miles off." for n in range(6)]
    Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer = AutoTokenizer.from_pretrained(original)
    model = AutoModelForCausalLM.from_pretrained(original)
    rows = [torch.tensor([[*tokenizer.encode(text), END]]) for text in texts]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    count = sum(row.numel() - 1 for row in rows)

    cli.run(["import", original, "run"])
    capsys.readouterr()
    flags = ["--data.source=texts.jsonl", "--data.document_mask=true", f"--data.stream={stream}"]
    cli.run(["validate", "run", *flags, "--json"])
    figures = json.loads(capsys.readouterr().out)
    assert (figures["val_tokens"], figures["val_loss"]) == (count, pytest.approx(total / count, abs=1e-4))


def test_fit_shows_the_loss_before_tuning_and_how_to_chat(original, capsys):
    chats = [{"messages": chat(f"{n} + {n}?", str(2 * n))} for n in range(40)]
    Path("chats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in chats[:32]))
    Path("held_out.jsonl").write_text("".join(json.dumps(each) + "\n" for each in chats[32:]))
    cli.run(["import", original, "run"])
    capsys.readouterr()
    cli.run(["validate", "run", "--data.source=held_out.jsonl", "--json"])
    before = json.loads(capsys.readouterr().out)["val_loss"]

    flags = ["--data.val_source=held_out.jsonl", "--data.val_tokens=null", "--model.optim.lr=0.01"]
    tune("chats.jsonl", *flags)
    out = capsys.readouterr().out
    assert f"{before:.4f} before tuning" in out
    assert "generate tuned --chat --prompt" in out
    tune("chats.jsonl", *flags, "--trainer.max_steps=3")
    figures = summary(Path("tuned"))
    assert figures["val_loss_before"] == pytest.approx(before, abs=1e-5)
    assert figures["val_loss"] < before - 0.01
