"""Train a model, or continue the run in --run_dir.

With no --config it starts from the quickstart. A default here is for a setting that the config leaves out.
"""

from moe_lightning.commands.fit_report import FitReport
from moe_lightning.config.parser import Parser
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.training.fitting.attempt import Attempt
from moe_lightning.training.fitting.budget import within_budget
from moe_lightning.training.fitting.fit import run_attempt
from moe_lightning.training.fitting.setup import RunSetup


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "--budget",
        help="Train for this long, as in 90s, 10min or 2h, with a whole schedule. A short trial fixes "
        "trainer.max_steps first. Start-up, validation and checkpoints come on top.",
    )


def main(argv: list[str]) -> None:
    keep_freed_memory()
    setup = RunSetup.for_training(read_arguments(argv, verb="fit"), "fit", __doc__, add_flags)
    if setup.flags.budget is not None:
        setup = within_budget(setup, setup.flags.budget, may_start_processes=True)
    run_attempt(Attempt(setup), FitReport())
