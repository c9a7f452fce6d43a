"""What `fit` costs beyond a bare training loop, and how soon it takes its first step.

    python benchmarks/fit.py [fit's flags]

The bare loop is a callback of the same run, on a copy of the model. It takes a step after each of fit's,
so that a machine whose speed drifts slows both alike. The first step is left out on both sides: whichever
goes first pays for loading torch's operators, and for the pages of memory that both then use.
"""

import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from moe_lightning import LanguageModelModule
from moe_lightning.balancers.ensemble import Balancing
from moe_lightning.training.optim.building import build_optimizer

FIT = [sys.executable, "-m", "moe_lightning", "fit", "--config=quickstart", *sys.argv[1:]]


class BareLoop(Callback):
    def __init__(self, result: str) -> None:
        self.result = result
        self.seconds = 0.0

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self.clock = module.clock
        self.model = copy.deepcopy(module.model)
        self.optimizer = build_optimizer(self.model, module.optim)
        self.balancing = Balancing(module.balancers, [layer.router for layer in self.model.moe_layers()])

    def on_train_batch_end(
        self, trainer: Trainer, module: LanguageModelModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        start = time.perf_counter()
        for ours, theirs in zip(self.optimizer.param_groups, trainer.optimizers[0].param_groups, strict=True):
            ours["lr"] = theirs["lr"]
        out = self.model(batch["input_ids"], targets=batch["targets"])
        terms = self.balancing.terms(out.routings)
        self.optimizer.zero_grad()
        (out.loss + sum(module.balancers[name].weight * term for name, term in terms.items())).backward()
        self.optimizer.step()
        self.balancing.finish_step()
        if trainer.global_step == 1:
            self.warm_up = self.clock.seconds
        else:
            self.seconds += time.perf_counter() - start

    def on_train_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        totals = self.clock.seconds - self.warm_up - self.seconds, self.seconds
        Path(self.result).write_text(json.dumps([total / (trainer.global_step - 1) for total in totals]))


def share_of_bare_loop(folder: Path) -> float:
    callback = {"class_path": "benchmarks.fit.BareLoop", "init_args": {"result": str(folder / "bare")}}
    flags = ["--trainer.accelerator=cpu", f"--trainer.callbacks={json.dumps(callback)}"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run(
        [*FIT, *flags, f"--run_dir={folder / 'run'}"], check=True, stdout=subprocess.DEVNULL, env=environment
    )
    fit, bare = json.loads((folder / "bare").read_text())
    print(f"a step: fit {fit * 1000:.1f} ms, bare loop {bare * 1000:.1f} ms")
    return bare / fit


def seconds_to_first_step(folder: Path) -> float:
    start = time.perf_counter()
    with subprocess.Popen([*FIT, f"--run_dir={folder}"], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        next(line for line in process.stdout if line.startswith("step"))
        process.kill()
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(f"fit runs at {share_of_bare_loop(Path(scratch)):.1%} of the bare loop's tokens per second")
        waits = [seconds_to_first_step(Path(scratch, str(attempt))) for attempt in range(3)]
        print(
            f"first step done after {statistics.median(waits):.1f} s ({min(waits):.1f} to {max(waits):.1f})"
        )
