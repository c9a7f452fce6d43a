"""Compiles the CPU kernels into the wheel, or for an editable install, beside their source.

The compiler is a build requirement that pip fetches, so the machine needs none of its own.
After changing a kernel, run `make install`.
"""

import importlib.util
import platform
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "moe_lightning/kernels/native"
PROCESSORS = {"avx2": "x86_64_v3", "avx512": "x86_64_v4"}
# No C++ runtime, so that one library runs on any Linux. No -ffast-math: a NaN must reach the loss.
FLAGS = (
    "-target x86_64-linux-gnu -std=c++20 -O3 -shared -fPIC -s -fvisibility=hidden "
    "-nostdlib -fno-exceptions -fno-rtti -fno-stack-protector "
    "-fno-math-errno -fno-trapping-math -ffp-contract=fast -mprefer-vector-width=512 "
    "-mllvm -force-vector-interleave=1"  # rows are short, and longer vector loops would never be entered
)


def remove_libraries(folder: Path) -> None:
    for library in folder.glob("*.so"):
        library.unlink()


class BuildKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux" or platform.machine() != "x86_64":
            return
        if importlib.util.find_spec("ziglang") is None:  # as with --no-build-isolation
            return
        folder = Path(self.root, FOLDER)
        library_path = runpy.run_path(str(folder / "files.py"))["library_path"]
        remove_libraries(folder)
        for name, processor in PROCESSORS.items():
            library = library_path(name)
            compiler = [sys.executable, "-m", "ziglang", "cc", f"-march={processor}", *FLAGS.split()]
            result = subprocess.run([*compiler, folder / "library.cpp", "-o", library])
            if result.returncode != 0:
                remove_libraries(folder)
                self.app.display_warning(
                    "The CPU kernels did not compile. torch's slower ones will do their work."
                )
                return
        build_data["artifacts"] += [f"{FOLDER}/{library_path(name).name}" for name in PROCESSORS]
        build_data.update(pure_python=False, tag="py3-none-linux_x86_64")
