"""Checks and times this package on a GPU, most important parts first, and writes one file of results.

It uses this Python as it is, and no network. It ends within 25 minutes, and with one part within ten. A
failure in one part stops no other. Any other flag, such as --data.source, goes to each `fit` and `compare`.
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
LOG_CHARACTERS = 20_000

# The parts in their order, with the seconds set aside for each. Time that one leaves goes to the next.
SET_ASIDE = {
    "continued": 120,
    "reference": 120,
    "bench": 330,
    "compare": 270,
    "recipe": 240,
    "triton": 150,
    "tests": 180,
}
MACHINE_SECONDS = 60
MOST_SECONDS = 520  # of one part
TOTAL_SECONDS = MACHINE_SECONDS + sum(SET_ASIDE.values())


def time_limit(later_parts: list[str], elapsed: float) -> float:
    """For the part that starts now."""
    return min(MOST_SECONDS, TOTAL_SECONDS - elapsed - sum(SET_ASIDE[name] for name in later_parts))


def command(name: str, findings: Path, seconds: float, small: bool, fit_flags: list[str]) -> list[str]:
    """Python's arguments for a part."""
    size = "small" if small else "full"
    return [str(ROOT / "benchmarks/gpu_parts.py"), name, str(findings), str(seconds), size, *fit_flags]


def run_process(arguments: list[str], seconds: float) -> tuple[str, str]:
    """Run Python with these arguments. Returns how it ended, and what it printed."""
    python_path = [str(ROOT)]
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(python_path)}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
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
        log.seek(0)
        return status, log.read()


def run_part(name: str, seconds: float, small: bool, fit_flags: list[str]) -> dict[str, Any]:
    start = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        file = Path(scratch, "findings.jsonl")
        file.touch()
        status, log = run_process(command(name, file, seconds, small, fit_flags), seconds)
        *whole_lines, _unfinished = file.read_text().split("\n")
    findings = [json.loads(line) for line in whole_lines]
    if status == "ok" and not all(finding.get("ok", True) for finding in findings):
        status = "failed"
    return {
        "status": status,
        "seconds": round(time.monotonic() - start),
        "small": small,
        "findings": findings,
        "log": log[-LOG_CHARACTERS:].splitlines(),
    }


def earlier_parts(output: Path, machine: dict[str, Any]) -> dict[str, Any]:
    """What earlier commands have found on this same machine, so that the parts can run one by one."""
    try:
        report = json.loads(output.read_text())
        return report if report["machine"]["findings"] == machine["findings"] else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def write(report: dict[str, Any], output: Path) -> None:
    """A report that is killed meanwhile keeps its earlier file."""
    unfinished = output.with_name(f"{output.name}.new")
    unfinished.write_text(json.dumps(report, indent=1) + "\n")
    unfinished.replace(output)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--parts", nargs="+", choices=SET_ASIDE, default=SET_ASIDE, help="The parts to run.")
    parser.add_argument("--small", action="store_true", help="Use tiny models, to try out the report itself.")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.json"), help="The file to write.")
    flags, fit_flags = parser.parse_known_args(argv)
    start = time.monotonic()
    machine = run_part("machine", MACHINE_SECONDS, flags.small, [])
    report = earlier_parts(flags.output, machine) | {"machine": machine}
    write(report, flags.output)
    if machine["status"] != "ok":
        print(f"this Python cannot start the package ({machine['status']}):", *machine["log"][-5:], sep="\n")
        return 1
    (found,) = machine["findings"]
    if not found["gpus"] and not flags.small:
        print(f"There is no GPU: {found['fault'] or 'torch sees none'}. --small tries the report on the CPU.")
        return 1

    names = [name for name in SET_ASIDE if name in flags.parts]
    for index, name in enumerate(names):
        seconds = time_limit(names[index + 1 :], time.monotonic() - start)
        part = run_part(name, seconds, flags.small, fit_flags)
        if part["status"] == "ok" and not found["gpus"]:
            part["status"] = "no GPU"
        report[name] = part
        write(report, flags.output)
        print(f"{name:<10} {part['status']}, {part['seconds']} s", flush=True)
    print(f"results    {flags.output}")
    return 0 if all(report[name]["status"] == "ok" for name in names) else 1


if __name__ == "__main__":
    sys.exit(main())
