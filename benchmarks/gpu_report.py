"""Runs the GPU tests, the benchmark and the stories_top1 recipe, and writes one file of results.

It uses this Python as it is, and no network. Each part gets ten minutes, and a failure in one does not
stop the others. Any other flag, such as --data.source, goes to the recipe's `fit`.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
STORIES = Path("TinyStories_all_data.tar.gz")
SECONDS = 600  # for each part
LOG_CHARACTERS = 20_000
SMALL_BENCH = ["--shapes", "64,32,4,2,1", "--repeats=1"]
SMALL_RECIPE = [
    "--model.arch.n_layers=1",
    "--data.batch_size=2",
    "--data.val_tokens=512",
    "--trainer.max_steps=2",
    "--monitor.sample_tokens=2",
    "--monitor.probe_tokens=256",
]
MACHINE = """
import json, platform, torch
cards = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
print(json.dumps({"python": platform.python_version(), "torch": torch.__version__, "gpus": cards}))
"""


def commands(small: bool, recipe_flags: list[str], run: Path) -> dict[str, list[str]]:
    """Python's arguments for each part."""
    tests = [str(path) for path in sorted(ROOT.glob("tests/*/test_*.py")) if "mark.gpu" in path.read_text()]
    bench = ["-m", "moe_lightning", "bench", "--json"]
    fit = ["-m", "moe_lightning", "fit", "--config=stories_top1", f"--run_dir={run}"]
    fit += ["--trainer.max_time=00:00:08:00"]  # so that a slow card still reports how far it got
    if not STORIES.exists():
        fit.append("--data.source=python-stdlib")
    if small:
        bench += SMALL_BENCH
        fit += SMALL_RECIPE
    return {
        "machine": ["-c", MACHINE],
        "tests": ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors", *tests],
        "bench": bench,
        "triton": [*bench, "--model.backend=triton", "--parts", "layer", "step"],
        "recipe": [*fit, *recipe_flags],
    }


def run_part(arguments: list[str], seconds: float = SECONDS) -> dict[str, Any]:
    """Run Python with these arguments. What it prints is the part's result if it is JSON, or else its log."""
    python_path = [str(ROOT)]
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(python_path)}
    start = time.monotonic()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as err,
    ):
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=out, stderr=err, env=environment, start_new_session=True
        )
        try:
            status = "ok" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            # End every process that the part started, or the next part would share the GPU with them.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0)
        err.seek(0)
        printed = out.read()
        log = err.read()
    try:
        result = json.loads(printed)
    except ValueError:
        result = None
        log += printed
    return {
        "status": status,
        "seconds": round(time.monotonic() - start),
        "arguments": arguments,
        "result": result,
        "log": log[-LOG_CHARACTERS:].splitlines(),
    }


def has_gpu(report: dict[str, Any]) -> bool:
    machine = report["machine"]["result"]
    return machine is not None and bool(machine["gpus"])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parts = ["tests", "bench", "triton", "recipe"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="The parts to run.")
    parser.add_argument("--small", action="store_true", help="Use tiny models, to try out the report itself.")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.json"), help="The file to write.")
    flags, recipe_flags = parser.parse_known_args(argv)
    report: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        arguments = commands(flags.small, recipe_flags, run)
        for name in ["machine", *flags.parts]:
            part = run_part(arguments[name])
            report[name] = part
            if name == "recipe" and part["status"] == "ok":
                part["result"] = json.loads((run / "summary.json").read_text())
                if part["result"]["stopped"]:
                    part["status"] = "out of time"
            if part["status"] == "ok" and not has_gpu(report):
                part["status"] = "no GPU"
            flags.output.write_text(json.dumps(report, indent=1) + "\n")
            print(f"{name:<8} {part['status']}, {part['seconds']} s", flush=True)
    print(f"results  {flags.output}")
    all_ok = all(part["status"] == "ok" for part in report.values())
    return 0 if all_ok else 1


if __name__ == "__main__":
    sys.exit(main())
