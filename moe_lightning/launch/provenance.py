"""What made a run besides its settings: input files, the user's own code, our code and the machine."""

import ast
import hashlib
import os
import platform
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from moe_lightning.errors import UserError
from moe_lightning.version import __version__

PACKAGE = Path(__file__).parents[1]
SOURCE_SUFFIXES = {".py", ".h", ".cpp"}
# These parts of the package start runs or read their results, and training imports none of them.
# All the rest counts as training code, so a new module is covered without being listed.
NOT_TRAINING_CODE = {
    "__main__.py",
    "cli.py",
    "bench",
    "commands",
    "convert",
    "forecast",
    "launch",
    "report",
    "study",
}
# `describe_machine` records the versions of these, so their source is not searched for the user's code.
VERSIONED_PACKAGES = {"moe_lightning", "torch", "lightning", "pytorch_lightning"}
HASHED_BYTES = 1 << 30  # a larger set of files is known by its sizes and dates, since hashing it is slow
STAMP_PREFIX = "stamp "


def content_hash(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def size_and_date(file: Path) -> str:
    status = file.stat()
    return f"{STAMP_PREFIX}{status.st_size} {int(status.st_mtime)}"


def digests(files: Sequence[Path]) -> dict[str, str]:
    """For each file's absolute path, a string that changes when the file does."""
    total_bytes = sum(file.stat().st_size for file in files)
    digest = size_and_date if total_bytes > HASHED_BYTES else content_hash
    return {str(file.absolute()): digest(file) for file in files}


def check_inputs(inputs: Mapping[str, str]) -> None:
    """Refuse files that no longer have these digests. A run may start long after it was planned."""
    for name, planned in inputs.items():
        if "://" in name:  # a file on the Hub is named with its commit, so it cannot change
            continue
        file = Path(name)
        digest = size_and_date if planned.startswith(STAMP_PREFIX) else content_hash
        if not file.is_file() or digest(file) != planned:
            raise UserError(
                f"{name} has changed since the study began. Restore it, or start anew in another --run_dir"
            )


def own_source(settings: Mapping[str, Any]) -> dict[str, Path]:
    """The user's source files by module: those of the classes in `settings`, and those that they import.

    An installed package counts only with the module that defines a class, and its imports are not followed.
    """
    named = set()
    for class_path in class_paths(settings):
        module, _, class_name = class_path.rpartition(".")
        if module == "__main__":
            raise UserError(
                f"{class_name} is defined in a notebook or in the running script, and each run is a process "
                "of its own that must import it. Move the class into a module"
            )
        named.add(module)

    found: dict[str, Path] = {}
    seen: set[str] = set()
    waiting = list(named)
    while waiting:
        module = waiting.pop()
        top_package = module.partition(".")[0]
        if not module or module in seen or top_package in VERSIONED_PACKAGES:
            continue
        seen.add(module)
        file = module_file(module)
        if file is None:
            continue
        if not is_installed(file):
            found[module] = file
            waiting += imported_by(module, file)
        elif module in named:
            found[module] = file
    return dict(sorted(found.items()))


def class_paths(settings: Any) -> Iterator[str]:
    """Every `class_path` in nested settings."""
    if isinstance(settings, Mapping):
        if isinstance(settings.get("class_path"), str):
            yield settings["class_path"]
        for value in settings.values():
            yield from class_paths(value)
    elif isinstance(settings, list):
        for item in settings:
            yield from class_paths(item)


def is_installed(file: Path) -> bool:
    """Whether the file belongs to the standard library or to an installed package."""
    return any(file.is_relative_to(sysconfig.get_path(key)) for key in ("stdlib", "purelib", "platlib"))


def module_file(module: str) -> Path | None:
    """The file of a module, found without importing anything, or None if it has none."""
    imported_file = getattr(sys.modules.get(module), "__file__", None)
    if imported_file:
        return Path(imported_file).absolute()
    spec = PathFinder.find_spec(module, _search_path(module))
    if spec is None or spec.origin is None:
        return None
    return Path(spec.origin).absolute()


def _search_path(module: str) -> list[str]:
    """The folders in which an import would look for the module."""
    package = module.rpartition(".")[0]
    if not package:
        return [*sys.path, os.getcwd()]
    imported_path = getattr(sys.modules.get(package), "__path__", None)
    if imported_path is not None:
        return list(imported_path)
    package_file = module_file(package)
    if package_file is None or package_file.stem != "__init__":
        return []
    return [str(package_file.parent)]


def imported_by(module: str, file: Path) -> Iterator[str]:
    """Every name that the module imports and that may be a module, also from imports inside functions."""
    parent = module.rpartition(".")[0]
    yield parent  # importing a module runs its package's __init__.py
    if file.suffix != ".py":
        return
    package = module if file.stem == "__init__" else parent
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name
        elif isinstance(node, ast.ImportFrom):
            source = _absolute_module(node, package)
            yield source
            for alias in node.names:
                yield f"{source}.{alias.name}"


def _absolute_module(node: ast.ImportFrom, package: str) -> str:
    """The full name of the module after `from`, in an import that stands in `package`."""
    parts = []
    if node.level > 0:
        parts = package.split(".") if package else []
        parts = parts[: len(parts) - (node.level - 1)]
    if node.module:
        parts.append(node.module)
    return ".".join(parts)


@cache
def our_code(package: Path = PACKAGE) -> str:
    """A short hash of the code that decides training. A checkout can change while its version does not."""
    hashes = []
    for file in package.rglob("*"):
        part = file.relative_to(package).parts[0]
        if file.suffix in SOURCE_SUFFIXES and part not in NOT_TRAINING_CODE and file.is_file():
            hashes.append(content_hash(file))
    return hashlib.sha256("".join(sorted(hashes)).encode()).hexdigest()[:8]


def our_version() -> str:
    return f"{__version__}+{our_code()}"


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe_machine(threads: int) -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "threads": threads,
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": metadata.version("torch"),
        "lightning": metadata.version("lightning"),
        "moe_lightning": our_version(),
    }
