import json

import pytest

from moe_lightning.cli import run
from tests.browser import browser  # noqa: F401


@pytest.fixture
def analyze(capsys):
    """`analyze(run, *flags)`: what the command prints with --json."""

    def analyze(folder, *flags):
        capsys.readouterr()
        run(["analyze", str(folder), "--json", *flags])
        return json.loads(capsys.readouterr().out)

    return analyze
