"""`fit --budget`: turns a time into a number of steps, before training, so that the schedule is whole."""

from contextlib import nullcontext
from typing import Any

from lightning.pytorch import Callback, Trainer

from moe_lightning import signals
from moe_lightning.durations import parse_seconds
from moe_lightning.errors import UserError, note, require
from moe_lightning.parallel.collectives import gather_from_processes
from moe_lightning.runs.start import continued_record
from moe_lightning.training.fitting.memory import check_memory
from moe_lightning.training.fitting.setup import RunSetup
from moe_lightning.training.lightning.strategies import is_launched_externally
from moe_lightning.training.module import LanguageModelModule

WARM_UP_STEPS = 3  # these allocate and compile, and say nothing about the others
FEWEST_TIMED_STEPS = 3
TRIAL_SHARE = 0.05  # of the budget, within the two limits below
SHORTEST_TRIAL = 1.0
LONGEST_TRIAL = 30.0
# A trial leaves no trace, and takes none of the user's callbacks, which might write or stop it.
TRIAL_SETTINGS = {
    "trainer.max_steps": 10**6,
    "trainer.min_steps": None,
    "trainer.limit_val_batches": 0,
    "trainer.logger": False,
    "trainer.callbacks": None,
}


def within_budget(setup: RunSetup, budget: object, may_start_processes: bool = False) -> RunSetup:
    """The run with as many steps as fit into the budget. A continued run keeps the number that it has.

    For several devices Lightning starts this program again in each process. Only the command `fit` can allow
    that: its processes take the trial together, agree on the number, and then train the run.
    """
    seconds = parse_seconds(str(budget))
    if seconds is None:
        raise UserError(f"--budget {str(budget)[:40]!r} is not a time. Write it as in 90s, 10min or 2h")
    require(
        setup.arguments.flagged("trainer.max_steps") is None,
        "--budget and --trainer.max_steps both set the length of the run. Drop one",
    )
    earlier = continued_record(setup.arguments)
    if earlier is None:
        steps = steps_within(seconds, _time_steps(setup, seconds, may_start_processes))
    else:
        steps = earlier.config.trainer.max_steps
        require(
            earlier.budget_seconds == seconds,
            f"this run has begun with {steps:,} steps, and not with this --budget. "
            "To change its length, give --trainer.max_steps in its place",
        )
    budgeted = setup.with_flags({"trainer.max_steps": steps})
    budgeted.budget_seconds = seconds
    return budgeted


def steps_within(seconds: float, step_ends: list[float]) -> int:
    """`step_ends` is the training time at the end of each step of a trial.

    A new process goes on speeding up for some steps after the warm-up. The run follows the trial in the same
    process and so starts warm, which is why the trial's first third does not count.
    """
    steady = step_ends[max(WARM_UP_STEPS, len(step_ends) // 3) - 1 :]
    step_seconds = (steady[-1] - steady[0]) / (len(steady) - 1)
    steps = round(seconds / step_seconds)
    require(
        steps > WARM_UP_STEPS,
        f"a step takes {step_seconds:.2g} s, so --budget leaves next to none. Give it more time",
    )
    return steps


def _time_steps(setup: RunSetup, budget_seconds: float, may_start_processes: bool) -> list[float]:
    trial = setup.with_flags(TRIAL_SETTINGS)
    trainer = trial.build_trainer()
    starts_processes = trainer.world_size > 1 and not is_launched_externally(trainer.strategy)
    require(
        may_start_processes or not starts_processes,
        "only the command moe-lightning fit, or a script under torchrun, can time a budget on several "
        "devices. Use one of them, or give trainer.max_steps",
    )
    module = trial.build_module(trial.open_data())
    check_memory(trial.config.with_arch(module.arch), module, trainer)
    if trial.start is not None:  # trained routers choose otherwise than new ones
        module.start_from(trial.start)
    stopwatch = Stopwatch(min(max(TRIAL_SHARE * budget_seconds, SHORTEST_TRIAL), LONGEST_TRIAL))
    trainer.callbacks.append(stopwatch)
    note("timing a few steps, to see how many fit into the budget")
    with signals.as_first_process(None) if starts_processes else nullcontext():
        trainer.fit(module, datamodule=trial.datamodule)
    return stopwatch.step_ends


class Stopwatch(Callback):
    """Notes when each step ends, and stops the Trainer once it has timed steady steps for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.step_ends: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if trainer.global_step == len(self.step_ends):  # a micro-batch that ended no step
            return
        module.run_state.clock.pause()  # this waits for the device
        module.run_state.clock.start_batch(0, module.device)  # so that fetching the next batch counts
        # All processes note the first one's time, and so stop together and work out the same steps.
        self.step_ends.append(gather_from_processes(module.run_state.clock.seconds)[0])
        steady = self.step_ends[WARM_UP_STEPS - 1 :]
        if len(steady) > FEWEST_TIMED_STEPS and steady[-1] - steady[0] >= self.seconds:
            trainer.should_stop = True
