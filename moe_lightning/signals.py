"""Handles Ctrl-C, SIGTERM and SIGUSR1, and ends a process whose parent has died.

A stop signal raises `Interrupted`. Inside `deferred` it is only recorded, so that the block can first reach
a point where stopping is safe.

Python runs a signal handler only between two bytecodes of the main thread, and a library may swallow what
the handler raises. So a command also has a watchdog thread, which ends the process once a signal has been
ignored for too long.
"""

import math
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

# Windows has no SIGUSR1.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
GRACE_SECONDS = 5.0  # how long a process may take to clean up, or to tell the other processes
POLL_SECONDS = 0.1

# Lightning starts a run's other processes with the first one's command line. They inherit these variables.
FIRST_PROCESS_VARIABLE = "MOE_LIGHTNING_FIRST_PROCESS"
RUN_DIR_VARIABLE = "MOE_LIGHTNING_RUN_DIR"

_received: list[int] = []  # the stop signals so far, in order
_deferrals: list[float] = []  # the time limit of each open `deferred` block, the innermost last


class Interrupted(SystemExit):
    """A signal has stopped the work. `step` is the step of the checkpoint, if one was written for it."""

    def __init__(self, number: int, step: int | None = None) -> None:
        super().__init__(exit_status(number))
        self.number = number
        self.name = signal.Signals(number).name
        self.step = step


def exit_status(number: int) -> int:
    """The status that shells give to a process that this signal has ended."""
    return 128 + number


def received() -> int:
    """The number of the first stop signal that has arrived, or 0 if none has."""
    return _received[0] if _received else 0


@contextmanager
def deferred(seconds: float = math.inf) -> Iterator[None]:
    """Hold back a stop signal until the outermost such block ends. The block can poll `received`.

    In a command, the watchdog ends the process if the block has not reacted within `seconds`.
    """
    with ExitStack() as undo:
        _deferrals.append(seconds)
        undo.callback(_deferrals.pop)
        _install_handlers(undo)
        yield
        is_outermost = len(_deferrals) == 1
        if received() and is_outermost:
            raise Interrupted(received())


@contextmanager
def ending_on_signal() -> Iterator[None]:
    """Wrap a whole command, so that after a stop signal it ends soon and with that signal's exit status.

    That holds whatever the command raises on its way out, unless it exits with the status of an error. If a
    checkpoint could not be written, for example, the signal's status would tell a scheduler that it was.
    """
    first_process = _first_process()
    if first_process is not None:
        # Lightning ends the job when a child dies, but its children would wait for a dead parent for ever.
        exit_with_parent(first_process)
    undo = ExitStack()
    wakeup_sender = _start_watchdog(undo)
    try:
        _install_handlers(undo)
        yield
        if received():
            raise Interrupted(received())
    except BaseException as error:
        if isinstance(error, Interrupted):
            stop = error
        elif received():
            stop = Interrupted(received())
        else:
            raise
        # Exit handlers can hang too, so the watchdog stays on and nothing is undone.
        wakeup_sender.detach()
        undo.pop_all()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        if _is_error_exit(error) and first_process is None:
            raise
        if stop.step is None:
            sys.exit(_report_interruption(stop.number))
        # All processes know of the checkpoint, and the first one has reported it.
        sys.exit(stop.code if first_process is None else 0)
    finally:
        undo.close()


def _is_error_exit(error: BaseException) -> bool:
    """Whether this is a call of `sys.exit` with a status that stands neither for success nor for a signal."""
    return isinstance(error, SystemExit) and isinstance(error.code, int) and 0 < error.code < 128


def exit_with_parent(parent_pid: int, grace_seconds: float = 0) -> None:
    """Start a thread that ends this process once its parent has ended, even if that was by `kill -9`.

    With `grace_seconds`, this process first gets SIGTERM and that long to write a checkpoint.
    """

    def watch() -> None:
        while _is_parent_alive(parent_pid):
            time.sleep(POLL_SECONDS)
        if grace_seconds > 0:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(grace_seconds)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _is_parent_alive(parent_pid: int) -> bool:
    # A process from a fork server is the server's child, so only multiprocessing knows who asked for it.
    parent = multiprocessing.parent_process()
    if parent is not None and parent.pid == parent_pid:
        return parent.is_alive()
    return os.getppid() == parent_pid


@contextmanager
def as_first_process(run_dir: Path | None) -> Iterator[None]:
    """Tell the processes that Lightning starts inside this block who started them, and the run's folder."""
    os.environ[FIRST_PROCESS_VARIABLE] = str(os.getpid())
    if run_dir is not None:
        os.environ[RUN_DIR_VARIABLE] = str(run_dir)
    try:
        yield
    finally:
        os.environ.pop(FIRST_PROCESS_VARIABLE, None)
        os.environ.pop(RUN_DIR_VARIABLE, None)


def inherited_run_dir() -> Path | None:
    """In a process that Lightning started, the folder that the first process chose for the run."""
    run_dir = os.environ.get(RUN_DIR_VARIABLE)
    return None if run_dir is None else Path(run_dir)


def _first_process() -> int | None:
    """In a process that Lightning started, the id of the process that it was started from."""
    pid = os.environ.get(FIRST_PROCESS_VARIABLE)
    if pid is None or int(pid) == os.getpid():
        return None
    return int(pid)


def _on_signal(number: int, _: FrameType | None) -> None:
    _received.append(number)
    # torchrun and srun forward a signal that the whole group has already had. So a repeated signal is
    # ignored, except for a second Ctrl-C, which comes from a user who does not want to wait.
    if number == signal.SIGINT and _received.count(signal.SIGINT) == 2:
        raise Interrupted(number)
    if len(_received) == 1 and not _deferrals:
        raise Interrupted(number)


def _install_handlers(undo: ExitStack) -> None:
    """Handle the stop signals until `undo` is closed. Python allows that in the main thread only."""
    if threading.current_thread() is not threading.main_thread():
        return
    is_outermost = signal.getsignal(signal.SIGINT) is not _on_signal
    if is_outermost:
        undo.callback(_received.clear)
    for number in STOP_SIGNALS:
        previous = signal.signal(number, _on_signal)
        if previous is None:  # it was installed from C, and Python cannot put it back
            previous = signal.SIG_DFL
        undo.callback(signal.signal, number, previous)


def _start_watchdog(undo: ExitStack) -> socket.socket:
    """Start the watchdog, which ends when `undo` closes the socket that is returned.

    Python writes the number of each signal to that socket at once, even while the main thread is busy.
    """
    receiver, sender = socket.socketpair()
    undo.enter_context(sender)
    sender.setblocking(False)
    previous = signal.set_wakeup_fd(sender.fileno())
    undo.callback(signal.set_wakeup_fd, previous)
    threading.Thread(target=_watchdog, args=[receiver], daemon=True).start()
    return sender


def _watchdog(receiver: socket.socket) -> None:
    numbers: list[int] = []
    waited = 0.0
    with receiver:
        while True:
            timeout = POLL_SECONDS if numbers else None
            readable, _, _ = select.select([receiver], [], [], timeout)
            if readable:
                arrived = receiver.recv(64)
                if not arrived:
                    return
                numbers += [number for number in arrived if number in STOP_SIGNALS]
                continue
            limit = _time_limit(numbers)
            if limit == math.inf:
                waited = 0.0
            else:
                waited += POLL_SECONDS
            if waited > limit:
                os._exit(_report_interruption(numbers[0]))


def _time_limit(numbers: list[int]) -> float:
    """How many seconds the main thread may take to react to these signals."""
    try:
        limit = _deferrals[-1]
    except IndexError:  # the main thread may close a block at any moment, so the list is read only once
        limit = GRACE_SECONDS
    if numbers.count(signal.SIGINT) > 1:
        return min(limit, GRACE_SECONDS)
    return limit


def _report_interruption(number: int) -> int:
    """Print which signal has stopped the command, and return the exit status.

    A process that Lightning started forwards the signal to the first process and exits with 0 instead.
    If it failed, Lightning would kill the first process before that could print anything.
    """
    first_process = _first_process()
    with suppress(OSError):  # the reader of a pipe may have had the signal too
        if first_process is not None:
            if os.getppid() == first_process:
                os.kill(first_process, number)
            return 0
        os.write(2, f"\ninterrupted by {signal.Signals(number).name}\n".encode())
    return exit_status(number)


def _leave_signals_to_parent() -> None:
    """A forked worker must live until the checkpoint is written, and must still obey `terminate()`."""
    if signal.getsignal(signal.SIGINT) is not _on_signal:
        return
    signal.set_wakeup_fd(-1)
    _received.clear()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_signals_to_parent)
