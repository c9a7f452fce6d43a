"""Runs a function or a verb in a process that has the stand-in accelerator of `pretend_device`."""

import contextlib
import io
import pickle
import sys
from typing import Any, NamedTuple

from tests import processes


class Outcome(NamedTuple):
    value: Any  # what the function returned. It must hold no tensor of the device
    out: str
    err: str  # warnings and all
    waits: dict[str, int]  # for the device, by the package's "file:function"


def _run(what, arguments, path):
    from moe_lightning import cli
    from moe_lightning.quiet import hush_libraries
    from tests import pretend_device

    hush_libraries()
    out, err = io.StringIO(), io.StringIO()
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            value = what(*arguments) if callable(what) else cli.run([what, *map(str, arguments)])
    finally:
        print(err.getvalue(), file=sys.stderr)  # for the report of a failed test
    path.write_bytes(pickle.dumps(Outcome(value, out.getvalue(), err.getvalue(), dict(pretend_device.WAITS))))


def run_on_device(path, what, *arguments):
    processes.call(_run, what, arguments, path)
    return pickle.loads(path.read_bytes())
