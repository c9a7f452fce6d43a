"""Train a model, or continue the run in --run_dir."""

from moe_lightning.commands.fit_report import FitReport
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.training.fitting.attempt import Attempt
from moe_lightning.training.fitting.fit import run_attempt
from moe_lightning.training.fitting.setup import RunSetup


def main(argv: list[str]) -> None:
    keep_freed_memory()
    setup = RunSetup.from_argv(argv, "fit", __doc__)
    run_attempt(Attempt(setup), FitReport())
