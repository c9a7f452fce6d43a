import io
import json
import random
import re
import subprocess
import sys
from contextlib import redirect_stdout

import pytest
import torch

from moe_lightning import UserError, load
from moe_lightning.cli import main, run
from moe_lightning.commands.output import escape_unprintable
from tests.readers import contents, summary, weights


@pytest.fixture(scope="module")
def trained(small_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("verbs") / "run"
    run(["fit", *small_flags, f"--run_dir={folder}"])
    return folder


def as_json(capsys, *argv):
    capsys.readouterr()
    run([*map(str, argv), "--json"])
    return json.loads(capsys.readouterr().out)


def test_fit_says_its_plan_and_results_and_no_library_says_anything(small_flags, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "moe_lightning", "fit", *small_flags],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    order = [
        "active",
        "passes",
        "back end",
        "runs/defaults-0",
        "tokens/s",
        "validation loss",
        "layer 1",
        "\nsample\n",
        "tensorboard",
        "generate",
    ]
    places = [done.stdout.index(word) for word in order]
    assert places == sorted(places)
    assert "overfits" not in done.stdout


def test_the_report_prints_in_a_code_page_of_windows(small_flags, tmp_path):
    (source := tmp_path / "text.txt").write_text("专家混合模型\n" * 200, "utf-8")
    flags = [
        *small_flags,
        f"--data.source={source}",
        "--data.holdout=tail",
        "--model.arch.moe.num_experts=32",
    ]
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)) as output:
        escape_unprintable()
        run(["fit", *flags, f"--run_dir={tmp_path / 'run'}"])
    report = output.buffer.getvalue().decode("cp1252")
    assert re.search(r"layer 1 +[.1-8]{32} ", report) and r"\u4e13" in report and "analyze" in report


def test_a_run_that_overfits_points_to_its_best_checkpoint(fit_small, tmp_path, capsys):
    (tmp_path / "noise.txt").write_text("".join(random.Random(0).choices("abcdefgh", k=600)))
    flags = ["--trainer.max_steps=100", "--trainer.val_check_interval=20", "--model.optim.lr=0.02"]
    folder = fit_small("run", f"--data.source={tmp_path / 'noise.txt'}", "--data.batch_size=16", *flags)
    said = re.search(r"It was (\S+) at step .* overfits.*\n.* are in (\S+),", capsys.readouterr().out)
    assert said[2] == str(folder / "checkpoints" / "best.ckpt")
    assert as_json(capsys, "validate", said[2])["val_loss"] == pytest.approx(float(said[1]), abs=1e-4)


@pytest.mark.parametrize(
    "argv", [["trian"], ["generate", "nowhere"], ["validate"], ["fit", "--model.arch.n_heads=3"]]
)
def test_a_mistake_ends_in_one_line_and_a_failure_status(argv, capsys, monkeypatch):
    monkeypatch.setattr("moe_lightning.cli.hush_libraries", lambda: None)
    with pytest.raises(SystemExit) as stop:
        main(argv)
    printed = capsys.readouterr()
    assert (stop.value.code, printed.out) == (1, "")
    assert printed.err.splitlines()[-1].startswith("error: ")


def test_validate_and_describe_agree_with_the_summary_at_any_batch_size(trained, capsys):
    expected = summary(trained)
    validated = as_json(capsys, "validate", trained, "--data.batch_size=7")
    for name in ("val_loss", "val_bits_per_byte", "val_tokens", "max_violation", "dead_experts", "steps"):
        assert validated[name] == pytest.approx(expected[name], rel=1e-6)
    described = as_json(capsys, "describe", "--config", trained / "config.yaml")
    for name in ("total_parameters", "active_parameters", "flops_per_token", "vocab_size", "tokens"):
        assert described[name] == expected[name]


def test_validate_scores_all_of_other_data(trained, tmp_path, capsys):
    (tmp_path / "other.txt").write_text("the brown fox")
    model, tokenizer = load(trained / "checkpoints/last.ckpt")
    ids = torch.tensor([[*tokenizer.encode("the brown fox"), tokenizer.eot_id]])
    expected = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits[0], ids[0, 1:]).item()
    result = as_json(capsys, "validate", trained, "--data.source", tmp_path / "other.txt")
    assert (result["val_loss"], result["val_tokens"]) == (pytest.approx(expected, rel=1e-5), 13)


def test_a_runs_config_trains_the_same_weights_again(trained, tmp_path):
    run(["fit", "--config", str(trained / "config.yaml"), f"--run_dir={tmp_path}"])
    torch.testing.assert_close(weights(tmp_path), weights(trained), rtol=0, atol=0)


def test_init_from_starts_a_new_run_at_those_weights(trained, small_corpus, tmp_path):
    flags = [
        f"--data.source={small_corpus}",
        "--trainer.max_steps=1",
        "--model.optim.lr=1e-9",
        "--data.val_tokens=50",
    ]
    run(
        [
            "fit",
            "--config=characters",
            "--model.optim.name=adamw",
            "--model.balancers=null",
            f"--init_from={trained}",
            *flags,
            f"--run_dir={tmp_path}",
        ]
    )
    torch.testing.assert_close(weights(tmp_path), weights(trained), rtol=0, atol=1e-7)


def test_a_folder_with_someone_elses_config_is_not_overwritten(fit_small, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yaml").write_text("precious: true")
    with pytest.raises(UserError, match="not a run"):
        fit_small("mine")
    assert list(contents(tmp_path / "mine").values()) == [b"precious: true"]


def test_a_prompt_is_text_even_where_it_looks_like_yaml(trained, capsys):
    run(["generate", str(trained), "--prompt", "007", "--prompt", "no", "--max_new_tokens=0"])
    assert capsys.readouterr().out == "007\n\nno\n"


def test_a_character_that_training_never_saw_is_named(trained):
    with pytest.raises(UserError, match="é"):
        run(["generate", str(trained), "--prompt=the é"])


def test_validate_scores_the_unseen_part_of_a_folder_and_says_which(fit_small, tmp_path, capsys):
    trained, parts = fit_small("run", "--data.tokenizer=byte"), tmp_path / "parts"
    parts.mkdir()

    def loss(source):
        capsys.readouterr()
        run(["validate", str(trained), f"--data.source={source}", "--json"])
        figures = json.loads(capsys.readouterr().out)
        return figures["val_loss"], figures["validated_on"]

    (parts / "train.txt").write_text("what it has seen " * 20)
    for part in ("test", "validation"):
        (parts / f"{part}.txt").write_text(f"the {part} text " * 20)
        alone, _ = loss(parts / f"{part}.txt")
        for source in (parts, parts / "*.txt"):
            assert loss(source) == (alone, f"the {part} part of {source}")
