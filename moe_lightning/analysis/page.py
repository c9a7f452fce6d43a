"""An analysis on disk: one HTML page that needs no other file, and its JSON beside it."""

import base64
import hashlib
import json
import os
import re
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from moe_lightning.analysis.hash_answer import hash_answer
from moe_lightning.analysis.results import Analysis
from moe_lightning.errors import UserError
from moe_lightning.runs.atomic import write_text

FORMAT = "moe_lightning analysis"  # both files have it near their start, which is how they are recognised
FORMAT_VERSION = 2
HEADER_BYTES = 200
MAX_PAIRS = 2**21  # pairs of experts over all layers. That many take some 25 MB of the page
SCRIPTS = ("tips.js", "charts.js", "tables.js", "page.js")


def json_path(page: Path) -> Path:
    return page.with_suffix(".json")


def check_destination(page: Path) -> None:
    """Refuse a place that cannot be written, or that holds a file other than an earlier analysis."""
    if page.suffix.lower() not in (".html", ".htm"):
        example = page / "analysis.html" if page.is_dir() else page.with_suffix(".html")
        raise UserError(f"--output names the page, so it must end in .html, such as {example}")
    folder = next(parent for parent in page.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"the page cannot be written into {folder}. Choose another place with --output")
    for path in (page, json_path(page)):
        if path.exists() and not _is_analysis(path):
            raise UserError(f"{path} is not an analysis, and would be lost. Choose another --output")


def _is_analysis(path: Path) -> bool:
    with path.open("rb") as file:
        return f'"{FORMAT}"'.encode() in file.read(HEADER_BYTES)


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _split_at_flags(message: str) -> list[str]:
    """Text and flags in turn. The page keeps a flag whole, where a line would break after its dashes."""
    return re.split(r"(--[\w.=-]*\w)", message)


def render(analysis: Analysis) -> str:
    has_pairs = len(analysis.layers) * analysis.num_experts**2 <= MAX_PAIRS
    if not has_pairs:
        layers = [replace(layer, co_activation=None, similarity=None) for layer in analysis.layers]
        analysis = replace(analysis, layers=layers)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["split_at_flags"] = _split_at_flags
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": vars}
    script = "\n".join(_asset(name) for name in SCRIPTS)
    # The page's content security policy lets only the script with this digest run.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.from_string(_asset("page.html")).render(
        analysis=analysis,
        answer=hash_answer(analysis),
        has_pairs=has_pairs,
        format=FORMAT,
        style=_asset("page.css"),
        script=script,
        script_digest=digest,
    )


def to_json(page: Path, analysis: Analysis) -> str:
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "report": str(page.absolute())}
    # dataclasses.asdict would copy millions of numbers one by one.
    return json.dumps(header | vars(analysis), default=vars, allow_nan=False)


def write(page: Path, analysis: Analysis) -> None:
    page.parent.mkdir(parents=True, exist_ok=True)
    write_text(json_path(page), to_json(page, analysis) + "\n")
    write_text(page, render(analysis))
