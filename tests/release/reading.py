"""Reads what the installed code offers, and moves a sample of what a release stored to another folder."""

import contextlib
import io
import re

import torch

from moe_lightning import cli

PLACEHOLDER = "/SAMPLE"  # stands for the working folder in the samples' absolute paths


def printed(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            cli.run(list(argv))
        except SystemExit as stop:  # how --help and --print_config end
            assert not stop.code
    return output.getvalue()


def flags(*argv):
    """The flags that the command's help lists."""
    found = set()
    for line in re.findall(r"^  (-.*)", printed(*argv, "--help"), re.MULTILINE):
        spellings = line.partition("  ")[0]
        found.update(re.findall(r"(?:^|, )(--?[\w.+-]+)", spellings))
    return found


def leaves(values, prefix=""):
    """A nested mapping by dotted keys."""
    if not isinstance(values, dict) or not values:
        return {prefix.removesuffix("."): values}
    found = {}
    for name, value in values.items():
        found |= leaves(value, f"{prefix}{name}.")
    return found


def relocate(folder, old, new):
    """Rewrites the absolute paths in configs, manifests and checkpoints."""

    def moved(value):
        if isinstance(value, dict):
            return type(value)({moved(key): moved(each) for key, each in value.items()})
        if isinstance(value, list):
            return [moved(each) for each in value]
        return value.replace(old, new) if isinstance(value, str) else value

    for path in folder.rglob("*"):
        if path.suffix == ".ckpt":
            torch.save(moved(torch.load(path, weights_only=True)), path)
        elif path.suffix in (".yaml", ".json"):
            path.write_text(moved(path.read_text()))
