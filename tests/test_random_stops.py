"""100 signals and kills at seeded moments. `make test-stops` runs this, and prints each one.

The seed fixes a moment as a share of the start-up, or as a step and a share of the next. What a process is
doing just then also depends on the machine's load.
"""

import os
import random
import re
import signal
import time
from contextlib import suppress
from multiprocessing import connection
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.callbacks import use
from tests.processes import PATIENCE, Job
from tests.readers import curve, summary, weights

pytestmark = pytest.mark.stops
SEED = int(os.environ.get("SEED", 0))
STEPS = 24
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL, signal.SIGKILL]
STATEFUL = [
    f"--trainer.max_steps={STEPS}",
    "--trainer.accumulate_grad_batches=2",
    "--trainer.val_check_interval=3",
    "--trainer.log_every_n_steps=1",
    "--checkpoint.every_n_train_steps=2",
    "--model.arch.dropout=0.1",
    "--model.arch.moe.router.noise=0.1",
    "--model.balancers.bias=SignBias",
    "--model.optim.name=muon",
    "--data.val_tokens=64",
    use("Heartbeat"),
]
STORED = ["--data.tokenizer=bpe", "--data.bpe_vocab_size=260"]
STREAMED = ["--data.stream=true", "--data.tokenizer=byte", "--data.shuffle_buffer=2000"]


class Setup(NamedTuple):
    flags: list[str]
    processes: int = 1
    by_lightning: bool = False  # whether Lightning starts the second process
    stops: int = 22


class Stop(NamedTuple):
    number: signal.Signals
    target: str  # "all", "first" or "last" of the processes
    step: int | None  # None during the start-up


SETUPS = {
    "one process, stored": Setup(STORED),
    "one process, streamed": Setup([*STREAMED, "--data.num_workers=2"]),
    "two processes, stored": Setup([*STORED, "--trainer.strategy=fsdp2"], processes=2),
    "two processes, streamed": Setup([*STREAMED, "--trainer.strategy=expert_parallel"], processes=2),
    "two processes by Lightning, stored": Setup(
        [*STORED, "--trainer.strategy=ddp"], processes=2, by_lightning=True, stops=12
    ),
}


def steps_begun(job):
    return [int(step) for step in re.findall(r"heartbeat (\d+)\n", job.output)]


def is_alive(job):
    return any(process.is_alive() for process in job.processes)


def has_begun_main(pid):
    """Whether the process has a handler for SIGUSR1. Until it has, Python's own handlers apply."""
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    bit = 1 << (signal.SIGUSR1 - 1)
    return int(caught, 16) & bit != 0


def live_processes(job):
    """The job's processes and their descendants. Each process that the job started leads a session."""
    sessions = {process.pid for process in job.processes}
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, session = path.read_text().rpartition(")")[2].split()[:4]
            if int(session) in sessions and state != "Z":
                found.append(int(path.parent.name))
    return found


def stop_at_random(job, draw, start_ups, step_seconds):
    """Send a random signal at a random moment. Return the `Stop`, or None if the run had ended by then."""
    began = time.monotonic()
    number = draw.choice(SIGNALS)
    target = draw.choice(["all", "first", "last"])
    steps = draw.choice([0, 0, 0, *range(1, 8)])
    share = draw.random()
    job.wait_until(lambda: all(has_begun_main(process.pid) for process in job.processes))
    for count in range(1, steps + 1):
        while is_alive(job) and len(steps_begun(job)) < count and STEPS not in steps_begun(job):
            time.sleep(0.002)
        if count == 1:
            start_ups.append(time.monotonic() - began)
    window = 2 * step_seconds if steps else min(start_ups[-3:])
    time.sleep(share * window)
    begun = steps_begun(job)
    if not all(process.is_alive() for process in job.processes):
        return None
    pids = [process.pid for process in job.processes]
    pids += map(int, re.findall(r"process (\d+) is here", job.output))  # those that Lightning started too
    with suppress(ProcessLookupError):
        if target == "all":
            for process in job.processes:
                os.killpg(process.pid, number)
        else:
            os.kill(pids[0] if target == "first" else max(pids), number)
    return Stop(number, target, begun[-1] if begun else None)


def wait_for_the_end(job, have_met):
    # A process cannot know that another will never come, so torchrun and srun end it.
    if not have_met and len(job.processes) > 1:
        connection.wait([process.sentinel for process in job.processes], PATIENCE)
        time.sleep(1)
        for process in job.processes:
            process.terminate()
    statuses = job.wait()
    deadline = time.monotonic() + 30
    while live_processes(job):
        assert time.monotonic() < deadline, f"{live_processes(job)} outlived the job:\n{job.output}"
        time.sleep(0.1)
    return statuses


@pytest.mark.parametrize("name", SETUPS)
def test_random_stops_change_nothing(name, small_flags, tmp_path):
    setup = SETUPS[name]
    draw = random.Random(f"{SEED} {name}")
    source = tmp_path / "documents.jsonl"
    source.write_text("".join(f'{{"text": "document {n} holds {n * n}"}}\n' for n in range(2000)))
    flags = [*small_flags, *STATEFUL, *setup.flags, f"--data.source={source}"]

    def start(folder):
        cache = {"MOE_LIGHTNING_CACHE": str(tmp_path / f"{folder}.cache")}
        return Job(tmp_path / folder, flags, setup.processes, cache, setup.by_lightning)

    whole = start("whole")
    began = time.monotonic()
    whole.wait_until(lambda: steps_begun(whole))
    start_ups = [time.monotonic() - began]  # only the latest are used, since the machine's load changes
    whole.wait_until(lambda: STEPS in steps_begun(whole))
    step_seconds = (time.monotonic() - began - start_ups[0]) / STEPS
    whole.finish()

    stops = 0
    runs = 0
    while stops < setup.stops or (tmp_path / f"run-{runs}").exists():
        job = start(f"run-{runs}")
        stop = stop_at_random(job, draw, start_ups, step_seconds) if stops < setup.stops else None
        sent = time.monotonic()
        statuses = wait_for_the_end(job, have_met=stop is None or stop.step is not None)
        has_finished = (job.folder / "summary.json").exists()
        assert has_finished or 0 not in statuses, f"a false success, {statuses}:\n{job.output}"
        if stop is None:
            assert not any(statuses), job.output
        elif not any(statuses):  # the signal came too late to count, or else it was lost
            assert stop.step == STEPS or "has finished" in job.output, job.output
        else:
            stops += 1
            number, target, step = stop
            when = f"step {step}" if step else "start-up"
            seconds = time.monotonic() - sent
            print(f"\n{number.name} to {target} in {when}: {statuses}, {seconds:.1f} s", end="")
            assert "Traceback" not in job.output, job.output
            if number != signal.SIGKILL and not has_finished:
                assert 128 + number in statuses, job.output
                assert f"by {number.name}" in job.output, job.output
                assert step is None or set(statuses) == {128 + number}, job.output
        if has_finished:
            torch.testing.assert_close(weights(job.folder), weights(whole.folder), rtol=0, atol=0)
            for tag in ("train/loss", "val/loss"):
                assert curve(job.folder, tag) == curve(whole.folder, tag)
            assert summary(job.folder)["tokens"] == summary(whole.folder)["tokens"]
            runs += 1
    print(f"\n{name}: {stops} stops in {runs} runs")
