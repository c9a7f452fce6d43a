"""Paths and commands that the user can paste into a shell."""

import os
import shlex
import sys
from pathlib import Path

CHAT_FLAGS = "--chat --prompt 'What can you do?'"  # of generate


def short(path: str | Path) -> str:
    """A quoted path, relative where it lies below the working folder."""
    path = Path(path).absolute()
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return shlex.quote(str(path))


def program(name: str) -> str:
    """How to call a program of this environment, whether or not it is activated."""
    folder = Path(sys.executable).parent
    is_on_path = str(folder) in os.environ.get("PATH", "").split(os.pathsep)
    return name if is_on_path else short(folder / name)


def command(verb: str) -> str:
    return f"{program('moe-lightning')} {verb}"
