"""Measures which share of a run is spent in the hooks of the probe and the diagnoses, without the imports.

python benchmarks/probe.py [fit's flags]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from moe_lightning import cli
from moe_lightning.training.callbacks.diagnosis import Diagnosis
from moe_lightning.training.callbacks.probe import Probe

hook_seconds: list[float] = []


def timed(hook: Callable[..., None]) -> Callable[..., None]:
    def call(*args: Any, **kwargs: Any) -> None:
        start = time.perf_counter()
        hook(*args, **kwargs)
        hook_seconds.append(time.perf_counter() - start)

    return call


if __name__ == "__main__":
    for callback in (Probe, Diagnosis):
        hooks = [name for name in vars(callback) if name.startswith("on_")]
        for name in hooks:
            setattr(callback, name, timed(getattr(callback, name)))
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        cli.main(["fit", "--config=characters", f"--run_dir={scratch}/run", *sys.argv[1:]])
        whole = time.perf_counter() - start
    spent = sum(hook_seconds)
    print(f"probe and diagnoses: {spent:.2f} s of {whole:.1f} s, or {spent / whole:.1%}")
