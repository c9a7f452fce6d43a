"""A command imports no more than it needs, and what it puts off is still there for the user's own code."""

import subprocess
import sys

import pytest

PROGRAM = """
import gc, sys
from moe_lightning.cli import main

main(["describe", "--config=defaults", "--model.arch.vocab_size=64"])
unneeded = {"transformers", "scipy", "datasets", "torchmetrics.functional"} & set(sys.modules)
assert not unneeded, unneeded
assert gc.isenabled()

import torch
from torchmetrics import Metric
from torchmetrics.regression import MeanAbsoluteError
from torchmetrics import MeanSquaredError

assert issubclass(MeanAbsoluteError, Metric) and issubclass(MeanSquaredError, Metric)
assert MeanSquaredError()(torch.zeros(2), torch.tensor([1.0, 3.0])) == 5
"""


@pytest.mark.slow
def test_a_command_imports_the_metrics_of_torchmetrics_only_once_they_are_asked_for():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
