"""A run's process: what it is told, and what it must not take over from its caller."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import moe_lightning
from moe_lightning.launch.processes import Slot, make_slots

TRAIN = """
import json, os

GPUS_AT_IMPORT = os.environ.get("CUDA_VISIBLE_DEVICES")

def train(argv, folder):
    (folder / "seen.json").write_text(json.dumps({"gpus": GPUS_AT_IMPORT, "config": open(argv[1]).read()}))
"""

SCRIPT_WITHOUT_A_GUARD = """
import sys, threading
from pathlib import Path
from moe_lightning.launch import processes
from own_train import train

def launch():
    processes.PRELOAD.clear()  # they take seconds to import, and nothing here needs them
    pool = processes.Pool(train, [processes.Slot(gpus="3")], Path.cwd(), forks=sys.argv[1] == "fork")
    pool.start({"steps": 2}, Path("run"))
    print("status", pool.wait_for_one()[1])

print("the script runs")
thread = threading.Thread(target=launch)
thread.start()
thread.join()
"""


def test_gpus_are_shared_out_in_whole_slots():
    assert make_slots(["4", "5", "6", "7", "8"], 2, 1) == [Slot("4,5"), Slot("6,7")]
    assert make_slots([], 1, 2) == [Slot(threads=1), Slot(threads=1)]


@pytest.mark.parametrize("start", ["spawn", "fork"])
def test_a_run_starts_from_a_thread_and_does_not_run_the_callers_script_again(start, tmp_path):
    (tmp_path / "own_train.py").write_text(TRAIN)
    (tmp_path / "script.py").write_text(SCRIPT_WITHOUT_A_GUARD)
    environment = {**os.environ, "PYTHONPATH": str(Path(moe_lightning.__file__).parents[1])}
    command = [sys.executable, "script.py", start]
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ended.stdout == "the script runs\nstatus 0\n", ended.stderr
    seen = json.loads((tmp_path / "run/seen.json").read_text())
    assert seen["config"] == "steps: 2\n"
    if start == "spawn":
        assert seen["gpus"] == "3"
