"""Runs the very examples of the guide's chapter on ideas of one's own, and of the reference for it."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

from moe_lightning import UserError, load
from moe_lightning.cli import run
from tests.readers import curve, summary

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "guide/5-your-own-idea.md").read_text() + (DOCS / "reference/extending.md").read_text()


@pytest.fixture(autouse=True)
def files_of_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, code in re.findall(r"```\w+\n# (\w+\.(?:py|yaml))\n(.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(code)


def commands(word):
    """The page's commands that hold this word, as arguments."""
    lines = re.findall(r"^moe-lightning (.*)", PAGE.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line) for line in lines if word in line]


def test_the_documented_idea_goes_from_an_empty_file_to_a_verdict(small_flags, capsys):
    fit, analyze, compare = commands("margin")
    run([*fit, *small_flags])
    assert 1 < summary(Path("runs/margin"))["experts_per_token"] < 3
    run([*analyze, "--knockout_tokens=0"])
    assert "experts per token; most for" in capsys.readouterr().out
    run([*compare, *small_flags, "--seeds=[0,1]"])
    assert re.search(
        r"margin .*top_2 at equal tokens: .*95% interval", " ".join(capsys.readouterr().out.split())
    )


def test_the_documented_router_and_balancer_train_and_load_only_when_allowed(small_flags, tmp_path, capsys):
    flags = [word for word in commands("CosineRouter")[0] if word.startswith("--model.")]
    run(["fit", *small_flags, *flags, "--run_dir=run"])
    raw, weighted = (
        curve(tmp_path / "run", tag)[0][1] for tag in ("aux/importance", "aux/importance_weighted")
    )
    assert raw > 0 and weighted == pytest.approx(0.05 * raw)

    for module in ("cosine_router", "importance_loss"):
        del sys.modules[module]
    for attempt in (
        lambda: load("run"),
        lambda: load("run", allow=["cosine"]),
        lambda: run(["generate", "run"]),
        lambda: run(["validate", "run"]),
        lambda: run(["fit", "--init_from=run"]),
    ):
        with pytest.raises(UserError, match="--allow"):
            attempt()
        assert "cosine_router" not in sys.modules

    model, tokenizer = load("run", allow=["cosine_router.CosineRouter"])
    router = model.moe_layers()[0].router
    assert type(router).__name__ == "CosineRouter" and router.project.out_features == 8
    assert model(torch.tensor([tokenizer.encode("fox")])).routings[0].logits.abs().max() <= router.sharpness
    capsys.readouterr()
    run(["validate", "run", "--allow", "cosine_router"])
    assert f"{summary(tmp_path / 'run')['val_loss']:.4f}" in capsys.readouterr().out
    assert "importance_loss" not in sys.modules


def test_the_documented_layer_trains_and_is_balanced_in_a_model_of_ones_own():
    torch.manual_seed(0)
    exec(re.search(r"```python\n# classifier.py\n(.*?)```", PAGE, re.DOTALL)[1], names := {})
    routing = names["routing"]
    assert names["loss"] < 0.3 and names["model"].moe.router.selection_bias.any()
    expected = 0.01 * 8 * (routing.shares() * routing.probs.mean(0)).sum()
    torch.testing.assert_close(names["balancing"].loss([routing]), expected)


def test_the_documented_parts_are_the_examples_and_validate_as_they_trained(small_flags, capsys):
    for name in ("soft_cap.py", "bigram_hash.py"):
        assert (DOCS.parent / "examples" / name).read_text().endswith(Path(name).read_text())
    fit, validate = commands("runs/capped")
    run([*fit, *small_flags])
    capsys.readouterr()
    run(validate)
    assert f"{summary(Path('runs/capped'))['val_loss']:.4f}" in capsys.readouterr().out
