"""The manual's generated pages are current, and its links lead somewhere."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from moe_lightning.commands import stored_help

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("experiments/*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        yield file.resolve(), anchor


@pytest.fixture(scope="module")
def script():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/write_reference.py")))


@pytest.fixture(scope="module")
def generated(script):
    return script.pages()


def test_the_stored_help_is_current(script):
    """Each version of Python prints types in its own way, and a patch of Lightning may add a flag."""

    def content(text):
        flags = [flag for flag in stored_help.flags_in(text) if not flag.startswith("--trainer.")]
        return text.split("\n\n")[1], script.read_groups(text), flags

    for path, text in script.help_pages().items():
        assert content(path.read_text(encoding="utf-8")) == content(text), "run `make docs`"
    assert stored_help.is_current(with_lightning=False), "run `make docs`"


def test_the_generated_pages_are_current(generated):
    stale = [path.name for path, text in generated.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run `make docs`"


def test_the_generated_pages_have_our_flags_with_their_defaults_and_not_lightnings(generated):
    settings, verbs = generated.values()
    assert "| `--model.arch.moe.num_experts` | `8` |" in settings
    assert "| `--trainer." not in settings
    assert "| `--keep` | required |" in verbs
    assert "| `--predict` |" in verbs


def test_every_relative_link_and_anchor_resolves():
    broken = []
    for page in PAGES:
        for file, anchor in links(page):
            if not file.exists():
                broken.append(f"{page.name}: {file}")
            elif anchor and anchor not in anchors(file):
                broken.append(f"{page.name}: {file.name}#{anchor}")
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md")} <= linked


def test_every_page_that_the_code_names_exists():
    missing = []
    for folder in ("moe_lightning", "configs", "experiments", "scripts", "benchmarks"):
        for suffix in ("py", "yaml", "sh"):
            for file in (ROOT / folder).rglob(f"*.{suffix}"):
                named = re.findall(r"docs/[\w/-]+\.md", file.read_text(encoding="utf-8"))
                missing += [f"{file.name}: {page}" for page in named if not (ROOT / page).exists()]
    assert not missing
