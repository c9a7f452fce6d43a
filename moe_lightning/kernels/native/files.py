"""Names the compiled libraries. The build runs this file too, so it imports nothing of the package."""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent


def library_path(instructions: str) -> Path:
    """The name holds a hash of the source, so a checkout never loads what was built from another commit."""
    source = b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.h")))
    return FOLDER / f"lib{instructions}-{hashlib.sha256(source).hexdigest()[:12]}.so"
