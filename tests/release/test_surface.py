"""The names, flags and config keys that the user docs of release 0.2.0 show. Later releases keep them."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import torch
import yaml

import moe_lightning
from tests.release.reading import flags, leaves, printed

RELEASE = Path(__file__).with_name("ec21df1")
SHOWN = yaml.safe_load((RELEASE / "surface.yaml").read_text())
DEFAULTS = yaml.safe_load((RELEASE / "defaults.yaml").read_text())  # its `fit --print_config`
TAKE_A_CONFIG = ["fit", "describe", "compare", "forecast", "bench"]


@pytest.mark.parametrize("name", SHOWN["calls"])
def test_a_call_that_the_docs_show_still_fits_its_signature(name):
    arguments = SHOWN["calls"][name]
    by_position = [each for each in arguments if not each.endswith("=")]
    by_name = {each.removesuffix("="): None for each in arguments if each.endswith("=")}
    inspect.signature(pkgutil.resolve_name(name)).bind(*by_position, **by_name)


def test_the_package_exports_the_names_that_the_docs_import():
    names = [name.removeprefix("moe_lightning:") for name in SHOWN["calls"]]
    assert {name for name in names if "." not in name} <= set(moe_lightning.__all__)


def test_a_routing_keeps_its_fields():
    _, routing = moe_lightning.MoELayer(moe_lightning.Architecture(d_model=8, d_ff=8))(torch.zeros(3, 8))
    assert [name for name in SHOWN["routing"] if not hasattr(routing, name)] == []


@pytest.mark.parametrize("router", SHOWN["routers"])
def test_a_router_is_chosen_by_its_bare_name(router, small_flags):
    sizes = printed("describe", *small_flags, f"--model.arch.moe.router.class_path={router}", "--json")
    assert json.loads(sizes)["total_parameters"] > 0


@pytest.mark.parametrize("command", SHOWN["flags"])
def test_flags_remain(command):
    names = set(SHOWN["flags"][command])
    if command in TAKE_A_CONFIG:
        names |= {key for key in leaves(DEFAULTS) if not key.startswith("model.balancers.")}
        names.remove("data.reading_rules")  # it is gone, but a config may still hold it
    assert {f"--{name}" for name in names} - flags(*command.split()) == set()


@pytest.mark.parametrize("reading_rules", [None, 2])
def test_a_config_with_every_released_key_is_taken(reading_rules, tmp_path, small_corpus):
    config = DEFAULTS | {"data": DEFAULTS["data"] | {"reading_rules": reading_rules}}
    file = tmp_path / "all.yaml"
    file.write_text(yaml.safe_dump(config))
    sizes = printed("describe", f"--config={file}", f"--data.source={small_corpus}", "--json")
    assert json.loads(sizes)["total_parameters"] == SHOWN["default_parameters"]


def test_the_default_model_and_its_optimiser_remain():
    released = leaves(DEFAULTS["model"])
    now = leaves(yaml.safe_load(printed("fit", "--config=defaults", "--print_config"))["model"])
    assert {key: now.get(key, "gone") for key in released} == released
