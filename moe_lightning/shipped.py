"""Where the configs and the studies that ship with the package lie."""

from pathlib import Path

PACKAGE = Path(__file__).parent


def shipped_folder(name: str) -> Path:
    """A wheel carries it inside the package; a checkout has it beside it."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


SHIPPED_CONFIGS = shipped_folder("configs")
SHIPPED_STUDIES = shipped_folder("experiments")
QUICKSTART = SHIPPED_CONFIGS / "quickstart.yaml"


def is_quickstart(path: Path) -> bool:
    return path.name == QUICKSTART.name and path.resolve() == QUICKSTART.resolve()
