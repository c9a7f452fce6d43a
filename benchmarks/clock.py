"""How well a study's steps are priced: against its whole runs, and while a busy process comes and goes.

python benchmarks/clock.py runs/compare-dense_vs_moe-HASH [--repeats 3] [--threads 1] [--record FILE]

The folder is that of a finished `make compare`, best from an idle machine.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path

import yaml

from moe_lightning.commands.launching import ENTRY
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.prices import read_prices
from moe_lightning.launch.processes import Slot
from moe_lightning.launch.runner import LocalLauncher, price_steps


def come_and_go(seed: int) -> None:
    """Busy and idle by turns, for 1 to 6 seconds each."""
    draw = random.Random(seed)
    while True:
        until = time.monotonic() + draw.uniform(1, 6)
        while time.monotonic() < until:
            pass
        time.sleep(draw.uniform(1, 6))


def runs_of(study: Path, arm: str) -> list[PlannedRun]:
    folders = sorted(study.glob(f"arms/{arm}/seed-*"))
    return [PlannedRun(arm, yaml.safe_load((run / "config.yaml").read_text()), run) for run in folders]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--record", type=Path, help="Write the seconds of every round here.")
    flags = parser.parse_args()

    stored = read_prices(flags.study / "clock.json")
    whole = {arm: [run.summary["train_seconds"] for run in runs_of(flags.study, arm)] for arm in stored}
    for arm, price in stored.items():
        ratio = statistics.median(whole[arm]) / statistics.median(whole["dense"])
        seconds = ", ".join(f"{each:.1f}" for each in whole[arm])
        off = price.ratio / ratio - 1
        print(f"{arm}: priced {price.ratio:.3f}, whole runs {ratio:.3f} ({off:+.1%}; {seconds} s)")

    dense, moe = (runs_of(flags.study, arm)[0] for arm in ("dense", "moe"))
    recorded = []
    for repeat in range(flags.repeats):
        # One for each core, and in step, or the timed run would just move to a free core.
        busy = [
            multiprocessing.Process(target=come_and_go, args=[repeat], daemon=True)
            for _ in range(multiprocessing.cpu_count())
        ]
        for process in busy:
            process.start()
        with tempfile.TemporaryDirectory() as scratch:
            file, launcher = (
                Path(scratch, "clock.json"),
                LocalLauncher(ENTRY, [Slot(threads=flags.threads)], Path(scratch), True),
            )
            prices = price_steps(launcher, {"dense": dense, "dense again": dense, "moe": moe}, file)
            recorded += json.loads(file.read_text())["rounds"]
        for process in busy:
            process.kill()
        for name in ("dense again", "moe"):
            price = prices[name]
            low, high = price.interval
            print(
                f"busy, {name}: {price.ratio:.3f} ({low:.3f} to {high:.3f}) in {price.rounds} rounds",
                flush=True,
            )
    if flags.record:
        flags.record.write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
