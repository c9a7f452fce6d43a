import contextlib
import io
import json
import random

import pytest
import yaml

from moe_lightning import cli
from tests.browser import browser, open_page  # noqa: F401


@pytest.fixture(scope="session")
def base_config(tmp_path_factory):
    """A model that trains in half a second, on a text that is all markup."""
    folder = tmp_path_factory.mktemp("base")
    words = ["<b>", "</b>", "<i>", "</pre>", "&amp;", "<script>", "[red]"]
    (folder / "text.txt").write_text("".join(random.Random(0).choices(words, k=4000)))
    arch = {"d_model": 16, "n_layers": 2, "n_heads": 2, "context_length": 16, "d_ff": 64}
    config = {
        "model": {"arch": {**arch, "moe": {"num_experts": 4}}, "optim": {"lr": 0.02}},
        "data": {"source": "text.txt", "batch_size": 8, "val_tokens": 256},
        "trainer": {"max_steps": 16, "val_check_interval": 0.5, "accelerator": "cpu"},
        "monitor": {"sample_tokens": 8, "pictures": False, "probe_tokens": 0},
    }
    (folder / "base.yaml").write_text(yaml.safe_dump(config))
    return folder / "base.yaml"


@pytest.fixture(scope="session")
def write_study(base_config, tmp_path_factory):
    def write(arms, **settings):
        path = tmp_path_factory.mktemp("study") / "study.yaml"
        study = {"base": str(base_config), "arms": arms, "baseline": next(iter(arms)), **settings}
        path.write_text(yaml.safe_dump(study, sort_keys=False))
        return path

    return write


@pytest.fixture(scope="session")
def compare():
    def run(config, *flags):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            cli.run(["compare", "--config", str(config), *map(str, flags), "--json"])
        return json.loads(output.getvalue())

    return run
