"""What `fit` costs beyond a bare training loop, and how soon it takes its first step.

    python benchmarks/fit.py [fit's flags]

The bare loop is a callback of the same run, on a copy of the model. It takes a step after each of fit's,
so that a machine whose speed drifts slows both alike. The first step is left out on both sides: whichever
goes first would pay for loading torch's operators, and for the pages of memory that both then use.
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

FIT = [sys.executable, "-m", "moe_lightning", "fit", "--config=characters", *sys.argv[1:]]


class BareLoop(Callback):
    """Takes a bare step after each of fit's, and writes the mean seconds of both to the file `result`."""

    def __init__(self, result: str) -> None:
        self.result = result
        self.bare_seconds = 0.0

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self.clock = module.run_state.clock
        self.model = copy.deepcopy(module.model)
        self.optimizer = build_optimizer(self.model, module.run_state.config.optim)
        routers = [layer.router for layer in self.model.moe_layers()]
        self.balancing = Balancing(module.balancers, routers)

    def on_train_batch_end(
        self, trainer: Trainer, module: LanguageModelModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        start = time.perf_counter()
        scheduled_groups = trainer.optimizers[0].param_groups
        for group, scheduled in zip(self.optimizer.param_groups, scheduled_groups, strict=True):
            group["lr"] = scheduled["lr"]
        out = self.model(batch["input_ids"], targets=batch["targets"])
        loss = out.loss
        for name, term in self.balancing.terms(out.routings).items():
            loss = loss + module.balancers[name].weight * term
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.balancing.finish_step()
        if trainer.global_step == 1:
            self.first_step_seconds = self.clock.seconds
        else:
            self.bare_seconds += time.perf_counter() - start

    def on_train_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        # The run's clock has also counted the bare steps, since they were taken in one of its hooks.
        fit_seconds = self.clock.seconds - self.first_step_seconds - self.bare_seconds
        steps = trainer.global_step - 1
        means = {"fit": fit_seconds / steps, "bare": self.bare_seconds / steps}
        Path(self.result).write_text(json.dumps(means))


def share_of_bare_loop(folder: Path) -> float:
    callback = {"class_path": "benchmarks.fit.BareLoop", "init_args": {"result": str(folder / "bare")}}
    flags = ["--trainer.accelerator=cpu", f"--trainer.callbacks={json.dumps(callback)}"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run(
        [*FIT, *flags, f"--run_dir={folder / 'run'}"], check=True, stdout=subprocess.DEVNULL, env=environment
    )
    seconds = json.loads((folder / "bare").read_text())
    print(f"a step: fit {seconds['fit'] * 1000:.1f} ms, bare loop {seconds['bare'] * 1000:.1f} ms")
    return seconds["bare"] / seconds["fit"]


def seconds_to_first_step(folder: Path) -> float:
    start = time.perf_counter()
    with subprocess.Popen([*FIT, f"--run_dir={folder}"], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        for line in process.stdout:
            if line.startswith("step"):
                process.kill()
                return time.perf_counter() - start
    sys.exit("fit ended before it had taken a step")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(f"fit runs at {share_of_bare_loop(Path(scratch)):.1%} of the bare loop's tokens per second")
        waits = [seconds_to_first_step(Path(scratch, str(attempt))) for attempt in range(3)]
        median = statistics.median(waits)
        print(f"first step done after {median:.1f} s ({min(waits):.1f} to {max(waits):.1f})")
