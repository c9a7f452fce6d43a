"""Runs the very examples of docs/reference/lightning.md."""

import re
import shlex
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moe_lightning.cli import run
from moe_lightning.runs.checkpoint import Checkpoint
from tests.conftest import TEXT
from tests.readers import summary

PAGE = (Path(__file__).parents[2] / "docs/reference/lightning.md").read_text()
*SCRIPTS, OWN_FILE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_the_examples_with_a_trainer_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.txt").write_text(TEXT)
    exec("\n".join(SCRIPTS), {})
    assert EventAccumulator("lightning_logs/version_0").Reload().Histograms("expert_usage/layer_1")
    assert Checkpoint(next(Path("lightning_logs/version_1/checkpoints").iterdir())).step == 30
    assert (Checkpoint("runs/mine").step, Checkpoint("runs/own").step) == (0, 20)


def test_the_examples_with_classes_of_ones_own(small_corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(OWN_FILE)
    short = {"data": {"source": str(small_corpus), "batch_size": 2, "val_tokens": 64}, "trainer.max_steps": 2}
    Path("short.yaml").write_text(str(short | {"monitor": {"sample_tokens": 1, "probe_tokens": 0}}))
    for number, line in enumerate(
        re.findall(r"^moe-lightning (fit --config quickstart) (.*)", PAGE, re.MULTILINE)
    ):
        run([*line[0].split(), "--config=short.yaml", *shlex.split(line[1])])
        assert summary(Path(f"runs/quickstart-{number}"))["steps"] == 2
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("mine.Regularised", "Counting", "torch.optim.SGD"))
