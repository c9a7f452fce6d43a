"""`evaluate` against the harness's own way of running a transformers model."""

import json
import math

import pytest
import torch
import yaml
from tokenizers import processors
from transformers import PreTrainedTokenizerFast

from moe_lightning import UserError, cli
from moe_lightning.data.tokenize.tokenizers import ByteTokenizer, CharTokenizer
from moe_lightning.inference.sampling import SamplingSettings, encode_prompts, sample

QUESTIONS = [f"{n} times {n % 7} is" + " and the quick brown fox" * (n % 4) for n in range(12)]
TASKS = {
    "choosing": {
        "output_type": "multiple_choice",
        "doc_to_choice": ["the fox", "12", "knows it."],
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}, {"metric": "brier_score"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n", "fox"], "max_gen_toks": 40, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
    "reading": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "question",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    rows = [
        {"question": text, "label": n % 3, "answer": " the quick brown"} for n, text in enumerate(QUESTIONS)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    tasks = tmp_path / "tasks"
    tasks.mkdir()
    for name, task in TASKS.items():
        source = {
            "dataset_path": "json",
            "dataset_kwargs": files,
            "test_split": "test",
            "doc_to_text": "question",
        }
        (tasks / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **source, **task}))
    return tasks


def harnesss_own(folder, tasks):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    return simple_evaluate("hf", f"pretrained={folder}", list(TASKS), device="cpu", task_manager=manager)


def assert_same_results(ours, theirs):
    for name, task in TASKS.items():
        for key in (f"{each['metric']},none" for each in task["metric_list"]):
            assert ours[name][key] == pytest.approx(theirs[name][key], rel=1e-4)


@pytest.mark.slow
def test_results_equal_the_harnesss_own_on_the_exported_model(fit_small, on_device, tasks, tmp_path, capsys):
    run = fit_small(
        "run",
        "--data.tokenizer=byte",
        "--model.arch.context_length=64",
        "--trainer.max_steps=60",
        "--model.optim.lr=0.02",
    )
    cli.run(["export", str(run), str(tmp_path / "exported")])
    capsys.readouterr()

    command = ["evaluate", str(run), "--tasks", *TASKS, f"--include_path={tasks}", "--json"]
    cli.run(command)
    ours = json.loads(capsys.readouterr().out)["results"]
    there = json.loads(on_device(*command, "--device=pretend").out)["results"]
    assert_same_results(ours, harnesss_own(tmp_path / "exported", tasks)["results"])
    assert_same_results(there, ours)
    assert ours["writing"]["chrf,none"] > 0
    with pytest.raises(UserError, match="no task 'chosing'"):
        cli.run(["evaluate", str(run), "--tasks", "chosing"])


@pytest.mark.slow
@pytest.mark.parametrize("adds_start", [True, False])
def test_results_equal_the_harnesss_own_on_the_original_model(adds_start, theirs, tasks, tmp_path, capsys):
    original = tmp_path / "original"
    model = theirs("llama", vocab_size=258, max_position_embeddings=64, bos_token_id=256)
    model.generation_config.eos_token_id = [257, ord("w")]
    model.lm_head.weight.data[list(b" the quick brown")] *= 4  # so that it writes letters of the answers
    model.save_pretrained(original)
    backend = ByteTokenizer(eot=False).to_backend()
    backend.add_special_tokens(["<s>", "</s>"])
    if adds_start:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 256)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(original)
    cli.run(["import", str(original), str(tmp_path / "run"), "--context_length=16"])
    capsys.readouterr()
    cli.run(["evaluate", str(tmp_path / "run"), "--tasks", *TASKS, f"--include_path={tasks}", "--json"])
    ours = json.loads(capsys.readouterr().out)
    assert_same_results(ours["results"], harnesss_own(original, tasks)["results"])
    assert ours["results"]["writing"]["chrf,none"] > 0
    assert 0 < ours["cut_requests"] < ours["requests"]


def harness_model(*arguments):
    from moe_lightning.inference.harness import HarnessModel

    return HarnessModel(*arguments)


def score(harness, context, continuation):
    request = (None, harness.tok_encode(context), harness.tok_encode(continuation))
    return harness._loglikelihood_tokens([request])[0][0]


def test_requests_beyond_the_context_are_counted(ours):
    harness = harness_model(ours(context_length=8), ByteTokenizer())
    assert score(harness, "abcdefgh", "i") == score(harness, "cut abcdefgh", "i")
    assert (harness.alterations.requests, harness.alterations.cut_requests) == (2, 1)


def test_under_a_document_mask_a_text_does_not_see_the_token_that_it_starts_from(ours):
    model = ours()
    first = model(torch.tensor([[256]])).logits[0, 0].log_softmax(-1)
    second = model(torch.tensor([[97]])).logits[0, 0].log_softmax(-1)
    harness = harness_model(model, ByteTokenizer(), True)
    assert score(harness, "", "ab") == pytest.approx((first[97] + second[98]).item(), abs=1e-5)

    tokenizer = ByteTokenizer()
    written = [int(first.argmax())]
    for _ in range(5):
        written.append(int(model(torch.tensor([written])).logits[0, -1].argmax()))
    settings = SamplingSettings(max_new_tokens=6, temperature=0)
    prompts = encode_prompts(tokenizer, settings)
    assert sample(model, tokenizer, prompts, settings, masks_documents=True) == [tokenizer.decode(written)]


def test_an_unknown_character_is_counted_and_costs_a_blind_guess(ours):
    harness = harness_model(ours(), CharTokenizer("ap "))
    expected = score(harness, "a", "a") - math.log(0x110000) + score(harness, "aap", "a")
    assert score(harness, "a", "aPa") == pytest.approx(expected, abs=1e-4)
    assert harness.alterations.unknown_characters == 1


def test_a_generation_setting_of_the_model_that_we_do_not_compute_is_refused():
    from moe_lightning.inference.harness import Generation

    assert Generation.from_task({"until": []}, {"repetition_penalty": 1.0, "top_k": 20}).top_k == 20
    with pytest.raises(UserError, match="repetition_penalty"):
        Generation.from_task({"until": []}, {"repetition_penalty": 1.1})
