"""The built-in corpus: the source code of Python's standard library."""

import functools
import hashlib
import os
import re
import sysconfig
from pathlib import Path

# The first line has tests and installed packages, and the second generated tables.
LEFT_OUT = re.compile(
    r"test|tests|idle_test|site-packages|dist-packages|__pycache__|config-.*"
    r"|encodings|pydoc_data|_sysconfigdata.*|entities\.py|stringprep\.py|_opcode_metadata\.py"
)


def standard_library_files() -> list[Path]:
    """They are shuffled, so that the held-out end is like the rest. A hash gives one order everywhere."""
    return list(_files_under(Path(sysconfig.get_path("stdlib"))))


@functools.cache  # a run lists its source several times, to see whether the files have changed
def _files_under(root: Path) -> list[Path]:
    files = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not LEFT_OUT.fullmatch(name)]
        for name in names:
            if name.endswith(".py") and not LEFT_OUT.fullmatch(name):
                files.append(Path(folder, name))

    def hash_of_name(file: Path) -> bytes:
        return hashlib.sha256(file.relative_to(root).as_posix().encode()).digest()

    return sorted((file for file in files if file.is_file()), key=hash_of_name)
