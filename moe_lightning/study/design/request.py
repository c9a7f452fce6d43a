"""What the user asks of `compare` or `forecast`: a study's definition, its settings, and where it trains."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from moe_lightning.config.arguments import Arguments
from moe_lightning.config.parser import Parser
from moe_lightning.durations import parse_seconds
from moe_lightning.errors import UserError, require
from moe_lightning.launch.slurm.config import SlurmConfig
from moe_lightning.launch.turns import Timing
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.study.design.begun import study_with_quickstart
from moe_lightning.study.design.definition import AUTOMATIC, StudyDefinition, is_study, parse_definition
from moe_lightning.study.design.equal_training import STEPS, has_own_steps
from moe_lightning.study.design.protocol import PROTOCOL_KEYS, StudyProtocol
from moe_lightning.training.fitting.setup import AddFlags, RunSetup

WHY_HELP = (
    "Also train two controls, a hash in place of the router and a lookup table in place of the experts, and "
    "say where the MoE's gain comes from. A finished study trains only these."
)
BUDGET_HELP = (
    "A time for a run, such as 90s, in place of trainer.max_steps. The first arm gets the steps that fit "
    "into it, and the others as much training. Not to be confused with --budgets."
)


@dataclass(frozen=True)
class LaunchSettings:
    """Where the runs train.

    Args:
        launcher: With local, the runs train on this machine. With slurm, each run is a job on a cluster.
        timed_at_once: How many models are in memory together while their steps are timed in turns. With 1,
            they are timed one after another.
    """

    launcher: Literal["local", "slurm"] = "local"
    timed_at_once: int = Timing.at_once


@dataclass(frozen=True)
class StudyRequest:
    definition: StudyDefinition
    name: str  # what a new folder is called after
    setup: RunSetup  # the settings that all arms share, and the verb's own flags
    protocol: StudyProtocol
    timing: Timing
    slurm: SlurmConfig | None  # None if the runs train on this machine
    budget_seconds: float | None = None

    @property
    def why(self) -> bool:
        return bool(self.setup.flags.get("why"))

    @property
    def run_dir(self) -> str | None:
        """Only a flag counts, since a run's config.yaml stands for that run's own folder."""
        return self.setup.arguments.flagged("run_dir")

    @property
    def command(self) -> str:
        return self.setup.arguments.command or ""


def read_request(
    arguments: Arguments,
    verb: str = "compare",
    description: str | None = None,
    add_flags: AddFlags | None = None,
) -> StudyRequest:
    """One of the config files may be a study file. `add_flags` declares the flags that only `verb` has."""

    def add_all_flags(parser: Parser) -> None:
        if add_flags is not None:
            add_flags(parser)
        if verb == "compare":
            parser.add_argument("--why", type=bool, nargs="?", const=True, default=False, help=WHY_HELP)
            parser.add_argument("--budget", type=Any, metavar="TIME", help=BUDGET_HELP)
        parser.add_class_arguments(StudyProtocol, instantiate=False)
        parser.add_class_arguments(LaunchSettings, instantiate=False)
        parser.add_class_arguments(SlurmConfig, "slurm", instantiate=False)

    definition, name, arguments = take_definition(arguments)
    arguments = study_with_quickstart(arguments, f"{verb}-{name}")
    if definition is AUTOMATIC:
        name = arguments.name
    setup = RunSetup(arguments, verb, description, add_all_flags)
    flags = setup.flags
    protocol = StudyProtocol(**{key: flags[key] for key in PROTOCOL_KEYS})
    require(flags.timed_at_once >= 1, "timed_at_once must be at least 1")
    timing = Timing(at_once=flags.timed_at_once)
    budget_seconds = budget_of(setup, definition) if verb == "compare" else None
    return StudyRequest(definition, name, setup, protocol, timing, slurm_of(setup), budget_seconds)


def budget_of(setup: RunSetup, definition: StudyDefinition) -> float | None:
    budget = setup.flags.budget
    if budget is None:
        return None
    seconds = parse_seconds(str(budget))
    if seconds is None:
        raise UserError(
            f"--budget {str(budget)[:40]!r} is not a time. Write it as in 90s, 10min or 2h. "
            "For the baseline at multiples of its steps, the flag is --budgets"
        )
    require(
        setup.arguments.flagged(STEPS) is None, f"--budget and --{STEPS} both set the runs' length. Drop one"
    )
    for arm in definition.arms:
        require(
            not has_own_steps(arm), f"--budget and arm {arm.name}'s {STEPS} both set its length. Drop one"
        )
    require(
        setup.flags.launcher == "local",
        f"--budget times steps on this machine, and the jobs run on others. Give --{STEPS}",
    )
    return seconds


def take_definition(arguments: Arguments) -> tuple[StudyDefinition, str, Arguments]:
    """The study, its name, and the arguments with its file replaced by the settings that it stands for."""
    positions = [index for index, (_, contents) in enumerate(arguments.files) if is_study(contents)]
    if not positions:
        return AUTOMATIC, arguments.name, arguments
    require(len(positions) == 1, "--config names two studies. Run one at a time")
    (position,) = positions
    path, contents = arguments.files[position]
    definition = parse_definition(contents, path)
    base = [] if definition.base is None else read_arguments(["--config", definition.base]).files
    files = [
        *arguments.files[:position],
        *base,
        (path, definition.settings),
        *arguments.files[position + 1 :],
    ]
    return definition, path.stem, replace(arguments, files=files)


def slurm_of(setup: RunSetup) -> SlurmConfig | None:
    """A study file may hold settings for both launchers, but a flag for the other one would do nothing."""
    if setup.flags.launcher == "local":
        require(not has_flag(setup.arguments, "slurm"), "the --slurm.* flags need --launcher=slurm")
        return None
    require(not has_flag(setup.arguments, "parallel"), "--parallel is for one machine. Use --slurm.at_once")
    settings: dict[str, Any] = dict(setup.flags.slurm.items(nested=False))
    return SlurmConfig(**settings)


def has_flag(arguments: Arguments, key: str) -> bool:
    """Whether the command line, or a Python caller's settings, name `key` or a setting below it."""
    named = {word.partition("=")[0].partition(".")[0] for word in arguments.rest}
    return f"--{key}" in named or arguments.flagged(key) is not None
