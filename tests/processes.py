"""Real processes for tests, forked from a server that has already done the slow imports."""

import importlib.util
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

from moe_lightning.launch.processes import PRELOAD

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([*PRELOAD, "moe_lightning.commands.fit", "moe_lightning.parallel.sharding"])
PATIENCE = 180  # in seconds, and only a process that hangs takes that long


def _main(argv, environment, log):
    os.setsid()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv = ["moe-lightning", *argv]  # Lightning starts other processes from these two
    sys.modules["__main__"].__spec__ = importlib.util.find_spec("moe_lightning.__main__")
    from moe_lightning.cli import main

    main(argv)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Job:
    """`fit` in `processes` processes, each started as a cluster's launcher would start it.

    With `by_lightning` only the first is, and Lightning starts the others, which takes far longer.
    """

    def __init__(self, folder, flags, processes=1, environment=None, by_lightning=False, verb="fit"):
        self.folder = Path(folder)
        argv = [verb, *flags, f"--run_dir={folder}", f"--trainer.devices={processes}"]
        shared = {**os.environ, **(environment or {}), "MASTER_PORT": str(free_port())}
        started_here = 1 if by_lightning else processes
        self.logs = [Path(f"{folder}.{rank}.log") for rank in range(started_here)]
        self.processes = []
        for rank, log in enumerate(self.logs):
            log.write_text("")
            own = {"LOCAL_RANK": str(rank)} if started_here > 1 else {}
            process = CONTEXT.Process(target=_main, args=(argv, shared | own, log))
            process.start()
            self.processes.append(process)

    @property
    def output(self):
        return "".join(log.read_text() for log in self.logs)

    def wait(self):
        """The exit statuses, by rank."""
        deadline = time.monotonic() + PATIENCE
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        assert None not in statuses, f"a process hung:\n{self.output}"
        return statuses

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.output
            assert self.processes[0].is_alive(), self.output
            time.sleep(0.01)

    def finish(self):
        assert not any(self.wait()), self.output
        return self.folder


def _call(function, arguments, environment):
    os.environ.update(environment)
    function(*arguments)


def call(function, *arguments):
    """Run `function` in a fresh process. Any that Lightning starts from it meet on loopback alone."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    rendezvous = {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    process = CONTEXT.Process(target=_call, args=(function, arguments, {**os.environ, **rendezvous}))
    process.start()
    process.join(PATIENCE)
    process.kill()
    assert process.exitcode == 0
