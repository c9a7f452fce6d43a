"""A study is never answered with runs that other code or other files made."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from moe_lightning.errors import UserError
from moe_lightning.launch import provenance
from moe_lightning.launch.launcher import LocalLauncher
from moe_lightning.launch.processes import Slot
from moe_lightning.study.running.folder import StudyFolder
from tests.study.test_definition import resolved

ROUTER = """
from moe_lightning import Router
from . import sizes

class Mine(Router):
    def never_called(self):
        import lately
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("lab").mkdir()
    sources = {
        "lab/__init__": "",
        "lab/router": ROUTER,
        "lab/sizes": "import json\n",
        "lately": "",
        "other": "",
    }
    for name, text in sources.items():
        Path(f"{name}.py").write_text(text)
    yield {"a": {}, "b": {"model.arch.moe.router.class_path": "lab.router.Mine"}}
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]


def begun(path, *argv):
    folder = StudyFolder(path)
    with folder.claimed(resolved(*argv)):
        return folder


def append(file, text="\nSCALE = 2\n"):
    with open(file, "a") as opened:
        opened.write(text)


@pytest.mark.slow
def test_an_edit_to_an_own_class_or_to_what_it_imports_is_refused(own, write_study):
    flags = "--config", write_study(own)
    folder = begun("study", *flags)
    append("other.py")
    folder.check(resolved(*flags))
    for module in ("lab.router", "lab.sizes", "lately"):
        file = Path(module.replace(".", "/") + ".py")
        before = file.read_text()
        append(file)
        with pytest.raises(UserError, match=f"the source of {module} changed after the runs in study began"):
            folder.check(resolved(*flags))
        file.write_text(before)
    folder.check(resolved(*flags))


def test_a_run_does_not_start_after_an_edit_made_while_it_waited(own, write_study, tmp_path):
    run = resolved("--config", write_study(own)).arms[1].run(0, tmp_path / "run")
    append("lab/sizes.py")
    with pytest.raises(UserError, match=r"sizes\.py has changed since the study began"):
        next(LocalLauncher(print, [Slot()], tmp_path, forks=False).train(lambda: [run]))


@pytest.mark.parametrize("large", [False, True])
def test_a_replaced_stream_is_refused_and_a_copy_is_not(large, base_config, tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "HASHED_BYTES", 0 if large else 10**9)
    original = base_config.with_name("text.txt")
    text = tmp_path / "text.txt"
    shutil.copy2(original, text)
    flags = "--config", base_config, f"--data.source={text}", "--data.stream=true", "--data.tokenizer=byte"
    flags += ("--data.holdout=tail",)
    folder = begun(tmp_path / "study", *flags)
    content = original.read_text()
    middle = len(content) // 2  # the validation text, at the start, stays the same
    text.write_text(content[:middle] + content[middle:][::-1])  # of the same size
    if large:
        os.utime(text, (0, 1e9))
    with pytest.raises(UserError, match="the streamed files changed"):
        folder.check(resolved(*flags))
    shutil.copy2(original, text)
    folder.check(resolved(*flags))


@pytest.mark.parametrize(
    ("file", "decides_training"),
    [
        ("seeding.py", True),
        ("shards.py", True),
        ("config/optim.py", True),
        ("runs/folder.py", True),
        ("kernels/native/library.cpp", True),
        ("a_new_package/module.py", True),
        ("study/sections.py", False),
        ("commands/compare.py", False),
    ],
)
def test_our_version_changes_with_all_code_that_decides_training(file, decides_training, tmp_path):
    for name, text in {"before": "", "after": "SCALE = 2\n"}.items():
        path = tmp_path / name / file
        path.parent.mkdir(parents=True)
        path.write_text(text)
    has_changed = provenance.our_code(tmp_path / "before") != provenance.our_code(tmp_path / "after")
    assert has_changed == decides_training


def test_a_class_that_a_runs_process_could_not_import_is_refused():
    with pytest.raises(UserError, match=r"Mine is defined in a notebook.*Move the class into a module"):
        provenance.own_source({"trainer": {"callbacks": [{"class_path": "__main__.Mine"}]}})
