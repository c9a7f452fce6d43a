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

from moe_lightning.launch.launcher import LocalLauncher, price_steps
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.prices import read_prices
from moe_lightning.launch.processes import Slot
from moe_lightning.launch.worker import train
from moe_lightning.runs.folder import RunFolder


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
    return [PlannedRun(arm, RunFolder(folder).read_record().config, folder) for folder in folders]


def compare_with_whole_runs(study: Path) -> None:
    prices = read_prices(study / "clock.json")
    whole = {arm: [run.summary["train_seconds"] for run in runs_of(study, arm)] for arm in prices}
    for arm, price in prices.items():
        ratio = statistics.median(whole[arm]) / statistics.median(whole["dense"])
        seconds = ", ".join(f"{each:.1f}" for each in whole[arm])
        off = price.ratio / ratio - 1
        print(f"{arm}: priced {price.ratio:.3f}, whole runs {ratio:.3f} ({off:+.1%}; {seconds} s)")


def price_while_busy(study: Path, threads: int, seed: int) -> list[dict[str, list[float]]]:
    """Print the prices, and return the seconds of every round."""
    dense = runs_of(study, "dense")[0]
    runs = {"dense": dense, "dense again": dense, "moe": runs_of(study, "moe")[0]}
    # Every core gets a busy process, and all keep in step, or the timed run would just move to a free core.
    busy = [
        multiprocessing.Process(target=come_and_go, args=[seed], daemon=True)
        for _ in range(multiprocessing.cpu_count())
    ]
    for process in busy:
        process.start()
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "clock.json")
        launcher = LocalLauncher(train, [Slot(threads=threads)], Path(scratch), forks=True)
        prices = price_steps(launcher, runs, file)
        rounds = json.loads(file.read_text())["rounds"]
    for process in busy:
        process.kill()
    for name in ("dense again", "moe"):
        price = prices[name]
        low, high = price.interval
        print(
            f"busy, {name}: {price.ratio:.3f} ({low:.3f} to {high:.3f}) in {price.rounds} rounds", flush=True
        )
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--record", type=Path, help="Write the seconds of every round here.")
    flags = parser.parse_args()

    compare_with_whole_runs(flags.study)
    recorded = []
    for repeat in range(flags.repeats):
        recorded += price_while_busy(flags.study, flags.threads, seed=repeat)
    if flags.record:
        flags.record.write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
