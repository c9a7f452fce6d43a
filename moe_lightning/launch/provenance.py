"""What made a run, besides its settings: the user's own code, other files, the machine and our version."""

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

from moe_lightning import __version__
from moe_lightning.errors import UserError

PACKAGE = Path(__file__).parents[1]
TRAINING_CODE = ("balancers", "data", "kernels", "model", "parallel", "training")
LIBRARIES = {"moe_lightning", "torch", "lightning", "pytorch_lightning"}  # a machine has their versions
HASHED_BYTES = 1 << 30  # larger sets of files go by their sizes and dates
STAMP = "stamp "


def digest(file: Path, by_stamp: bool = False) -> str:
    if by_stamp:
        return f"{STAMP}{file.stat().st_size} {int(file.stat().st_mtime)}"
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def digests(files: Sequence[Path]) -> dict[str, str]:
    large = sum(file.stat().st_size for file in files) > HASHED_BYTES
    return {str(file.absolute()): digest(file, large) for file in files}


def check_inputs(inputs: Mapping[str, str]) -> None:
    """A run may start long after it was planned. A file on the Hub is named with its commit."""
    for name, planned in inputs.items():
        file = Path(name)
        if "://" not in name and not (file.is_file() and digest(file, planned.startswith(STAMP)) == planned):
            raise UserError(
                f"{name} has changed since the study began. Restore it, or start anew in another --run_dir"
            )


def class_paths(settings: Any) -> Iterator[str]:
    if isinstance(settings, Mapping):
        if isinstance(settings.get("class_path"), str):
            yield settings["class_path"]
        settings = list(settings.values())
    for inner in settings if isinstance(settings, list) else []:
        yield from class_paths(inner)


def module_file(name: str) -> Path | None:
    """Found without importing anything."""
    if file := getattr(sys.modules.get(name), "__file__", None):
        return Path(file).absolute()
    parent = name.rpartition(".")[0]
    search = getattr(sys.modules.get(parent), "__path__", None) if parent else [*sys.path, os.getcwd()]
    if parent and search is None:
        package = module_file(parent)
        search = [str(package.parent)] if package and package.stem == "__init__" else []
    spec = PathFinder.find_spec(name, list(search or []))
    return Path(spec.origin).absolute() if spec and spec.origin else None


def imported_by(name: str, file: Path) -> Iterator[str]:
    """Every name that may be a module, from imports at any depth."""
    package = name.split(".") if file.stem == "__init__" else name.split(".")[:-1]
    yield name.rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else []:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else []
            source = ".".join([*above, *filter(None, [node.module])])
            yield from (source, *(f"{source}.{alias.name}" for alias in node.names))


def own_source(settings: Mapping[str, Any]) -> dict[str, Path]:
    """By module: the files of the user's classes that `settings` name, and of the user's that they import."""
    installed = {Path(sysconfig.get_path(key)) for key in ("stdlib", "purelib", "platlib")}
    named = {path.rpartition(".")[0] for path in class_paths(settings)}
    found: dict[str, Path] = {}
    waiting, seen = list(named), {""}
    while waiting:
        name = waiting.pop()
        if name in seen or name.partition(".")[0] in LIBRARIES:
            continue
        seen.add(name)
        if (file := module_file(name)) is None:
            continue
        if not any(map(file.is_relative_to, installed)):
            found[name] = file
            waiting += imported_by(name, file)
        elif name in named:
            found[name] = file
    return dict(sorted(found.items()))


@cache
def our_code() -> str:
    """A checkout changes between releases, while its version number stands still."""
    files = [
        file for part in TRAINING_CODE for kind in ("py", "h") for file in PACKAGE.glob(f"{part}/**/*.{kind}")
    ]
    return hashlib.sha256("".join(sorted(map(digest, files))).encode()).hexdigest()[:8]


def describe_machine(threads: int) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.processor() or platform.machine()),
        "threads": threads,
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": metadata.version("torch"),
        "lightning": metadata.version("lightning"),
        "moe_lightning": our_version(),
    }


def our_version() -> str:
    return f"{__version__}+{our_code()}"
