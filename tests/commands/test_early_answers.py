"""--help and a mistyped flag are answered without torch, and no valid flag is refused on the way."""

import json
import os
import subprocess
import sys

import pytest

from moe_lightning import UserError
from moe_lightning.cli import VERBS, run
from moe_lightning.commands import stored_help
from moe_lightning.commands.early_answers import answer_early
from moe_lightning.config.run_config import SECTIONS, RunConfig

EVERY_VERB = """
import sys
from moe_lightning import cli
from moe_lightning.commands import stored_help

digests = stored_help.made_from()
stored_help.made_from = lambda: dict(digests)
cli.main(["--help"])
for verb in cli.VERBS:
    cli.main([verb, "--help"])
    try:
        cli.main([verb, "--jsno"])
    except SystemExit:
        pass
assert not {"torch", "lightning"} & set(sys.modules)
"""


def test_no_verb_imports_torch_for_its_help_or_for_a_mistyped_flag():
    done = subprocess.run([sys.executable, "-c", EVERY_VERB], capture_output=True, text=True)
    assert done.returncode == 0, f"run `make docs`\n{done.stderr}"
    assert all(f"usage: moe-lightning {verb} " in done.stdout for verb in VERBS)
    assert done.stderr.count("error: unrecognized arguments: --jsno") == len(VERBS)


def flags_of(settings, prefix=""):
    for name, value in settings.items():
        if prefix + name in SECTIONS and value:
            yield from flags_of(value, f"{prefix}{name}.")
        else:
            yield f"--{prefix}{name}=1"


@pytest.fixture
def current(monkeypatch):
    monkeypatch.setattr(stored_help, "is_current", lambda with_lightning: True)


@pytest.mark.parametrize(
    "words",
    [
        "fit --config quickstart --trainer.max_step=3",
        "fit --config=speedrun --model.d_model=3",
        "fit --model.arch.moe.expert=3",
        "fit --lr=3",
        "compare --config dense_vs_moe --data.sorce=x",
        "validate run --data.sorce=x",
    ],
)
def test_a_mistyped_flag_gets_the_answer_of_the_verb_itself(words, current):
    verb, *argv = words.split()
    with pytest.raises(UserError, match="Did you mean") as early:
        answer_early(verb, argv)
    with pytest.raises(UserError) as late:
        run([verb, *argv])
    assert str(early.value) == str(late.value)


@pytest.mark.parametrize(
    "argv",
    [
        ["fit", *flags_of(RunConfig().to_dict())],
        ["fit", "--model=mine.Module", "--model.own=1"],
        ["fit", "--data.own=1", "--data.class_path", "mine.Data"],
        ["fit", "--model", "mine.Module", "--help"],
        ["fit", "--data.init_args.batch_size=2", "--print_config=skip_default"],
        ["fit", "--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.patience=2"],
        ["fit", "--trainer.callbacks.help", "EarlyStopping"],
        ["fit", "--optimizer=SGD", "--optimizer.lr=1", "--model.balancers.mine.weight=1"],
        ["fit", "--model.arch.parts.head.init_args.cap=5", "--model.arch.moe.by_layer.1.num_experts=4"],
        ["fit", "--data.separator", "-h", "--data.split_on", "---"],
        ["generate", "--prompt", "--not=a flag", "--", "--run"],
        ["compare", "--runs", "a=b", "--slurm.at_once=2"],
        ["forecast", "--table=runs.csv", "--predict=plans.csv"],
    ],
)
def test_what_may_be_valid_is_left_to_the_verb(argv, current):
    assert not answer_early(argv[0], argv[1:])


def test_a_class_in_a_config_or_in_the_base_of_a_study_may_have_any_flag(tmp_path, current):
    (tmp_path / "own.yaml").write_text("model: mine.Module")
    (tmp_path / "study.yaml").write_text("base: own.yaml\narms: {a: {}}")
    assert not answer_early("fit", ["-c", str(tmp_path / "own.yaml"), "--model.own=1"])
    assert not answer_early("compare", [f"--config={tmp_path / 'study.yaml'}", "--model.own=1"])
    with pytest.raises(UserError, match=r"no setting trainer\.own"):
        answer_early("fit", ["-c", str(tmp_path / "own.yaml"), "--model.own=1", "--trainer.own=1"])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_config_in_a_pipe_is_not_read(tmp_path, current):
    os.mkfifo(tmp_path / "pipe")
    assert not answer_early("fit", [f"--config={tmp_path / 'pipe'}", "--model.own=1"])


def test_a_setting_that_is_newer_than_the_stored_help_is_not_refused(tmp_path, monkeypatch):
    source = tmp_path / "settings.py"
    source.write_text(
        'class Settings:\n    """Some.\n\n    Args:\n        old: One.\n    """\n    old: int = 1\n'
    )
    monkeypatch.setattr(stored_help, "PACKAGE", tmp_path)
    monkeypatch.setattr(stored_help, "MADE_FROM", tmp_path / "made_from.json")
    stored_help.MADE_FROM.write_text(json.dumps(stored_help.made_from() | {"lightning": "2.6.0rc0"}))
    assert not answer_early("fit", ["--trainer.new=1"])

    source.write_text(source.read_text() + "    def method(self): ...\n")
    with pytest.raises(UserError):
        answer_early("fit", ["--data.new=1"])

    source.write_text(source.read_text() + "    new: int = 1\n")
    assert not answer_early("fit", ["--data.new=1"])
    assert not answer_early("fit", ["--help"])


def test_the_stored_help_is_wrapped_as_the_parser_would_wrap_it(capsys, monkeypatch, current):
    monkeypatch.setenv("COLUMNS", "70")
    monkeypatch.setenv("NO_COLOR", "1")
    assert answer_early("export", ["-h"])
    early = capsys.readouterr().out
    with pytest.raises(SystemExit):
        run(["export", "-h"])
    assert early == capsys.readouterr().out
