"""What a study is: its arms, and the protocol that all of them follow."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_lightning.errors import UserError, require
from moe_lightning.study.search import Search, parse_search

FORMAT_VERSION = 1
DEFAULT_SEEDS = 3
FIRST_TUNING_SEED = 1000
MAX_NAME = 60


@dataclass(frozen=True)
class Protocol:
    """The seeds, rates and budgets that all arms share.

    Args:
        seeds: The seeds that are reported. null: seed_everything and the two after it.
        learning_rates: A grid from which each arm gets its best rate: muon_lr under Muon, otherwise lr.
        tuning_seeds: The seeds on which rates or trials are judged. null: one that is not among the seeds.
        budgets: Also train the baseline for these multiples of its steps, to bracket the arms' losses.
        equal_time: Also train the baseline for the time of each arm. false: compare at equal tokens only.
        parallel: Runs at once on each GPU, or on the CPU with one thread each.
    """

    seeds: list[int] | None = None
    learning_rates: list[float] = field(default_factory=list)
    tuning_seeds: list[int] | None = None
    budgets: list[float] = field(default_factory=list)
    equal_time: bool = True
    parallel: int = 1

    def __post_init__(self) -> None:
        for name in ("seeds", "learning_rates", "tuning_seeds", "budgets"):
            values = getattr(self, name) or []
            require(len(set(values)) == len(values), f"{name} has a value twice. Name each once")
            if name.endswith("seeds"):
                require(getattr(self, name) != [], f"{name} is empty. Name some, such as --{name}=[0,1,2]")
                require(all(0 <= seed < 2**32 for seed in values), f"{name} must be from 0 to 2**32 - 1")
            else:
                require(all(0 < value < math.inf for value in values), f"{name} must all be above 0")
        require(self.parallel >= 1, f"parallel must be at least 1, not {self.parallel}")

    def with_seeds(self, first: int, offsets: set[int], searches: bool = False) -> "Protocol":
        """Fill in the default seeds. `offsets` are those that the arms add to theirs."""
        seeds = self.seeds or list(range(first, first + DEFAULT_SEEDS))
        reported = {seed + offset for seed in seeds for offset in offsets}
        require(max(reported) < 2**32, "a seed, with its arm's seed_offset, must be below 2**32")
        unused = min(set(range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + len(reported) + 1)) - reported)
        require(
            not (searches and self.learning_rates),
            "learning_rates and search would both tune the arms. List the rates under search",
        )
        tuning = (self.tuning_seeds or [unused]) if self.learning_rates or searches else None
        require(
            reported.isdisjoint(tuning or []),
            "tuning_seeds and seeds overlap, so a choice would be judged on the runs behind it. Use others",
        )
        return dataclasses.replace(
            self, seeds=seeds, tuning_seeds=tuning, learning_rates=sorted(self.learning_rates)
        )


PROTOCOL_KEYS = tuple(each.name for each in dataclasses.fields(Protocol))
OF_THE_STUDY = (
    "seed_everything",
    "run_dir",
    "config",
    "search",
    "launcher",
    "slurm",
    "timed_at_once",
    *PROTOCOL_KEYS,
)


@dataclass(frozen=True)
class ArmDefinition:
    name: str
    overrides: dict[str, Any] = field(default_factory=dict)
    twin: str | None = None  # "active" or "total": the dense model that matches those parameters
    seed_offset: int = 0
    equal_time: bool = True  # false saves training the baseline for this arm's time

    @property
    def folder_name(self) -> str:
        return re.sub(r"[^\w.-]|^\.", "_", self.name)


def dotted(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@dataclass(frozen=True)
class Definition:
    title: str
    arms: list[ArmDefinition]
    baseline: str
    base: str | None = None  # a fit config
    settings: dict[str, Any] = field(default_factory=dict)  # on top of it, for every arm
    protocol: dict[str, Any] = field(default_factory=dict)
    search: Search | None = None


AUTOMATIC = Definition(
    "Does MoE beat dense here?",
    [ArmDefinition("moe"), ArmDefinition("dense", twin="active"), ArmDefinition("dense_total", twin="total")],
    baseline="dense",
)


def is_study(contents: Mapping[str, Any]) -> bool:
    return not contents.keys().isdisjoint(("arms", "base", "baseline", "search"))


def parse_definition(contents: Mapping[str, Any], path: Path) -> Definition:
    """Whatever a study file holds besides its own keys is a `fit` setting for all arms."""
    rest = dict(contents)
    version = rest.pop("format_version", FORMAT_VERSION)
    require(version == FORMAT_VERSION, f"{path} has format_version {version}. Upgrade moe-lightning")
    listed = rest.pop("arms", None)
    if not isinstance(listed, dict) or len(listed) < 2:
        raise UserError(f"{path} needs at least two arms, each as `name: {{setting: value}}` under `arms`")
    arms = [parse_arm(name, overrides) for name, overrides in listed.items()]
    folders: dict[str, str] = {}
    for arm in arms:
        other = folders.setdefault(arm.folder_name.casefold(), arm.name)
        require(other == arm.name, f"arms {other!r} and {arm.name!r} would share a folder. Rename one")
    baseline, names = str(rest.pop("baseline", None)), [arm.name for arm in arms]
    require(baseline in names, f"{path} must name one of its arms as `baseline`: {', '.join(names)}")
    title = " ".join(str(rest.pop("title", path.stem)).split())
    require(title.isprintable(), f"the title of {path} has a control character. Remove it")
    base = rest.pop("base", None)
    if base is not None:
        beside = path.parent / str(base)
        base = str(beside if beside.is_file() else base)
    protocol = {key: rest.pop(key) for key in PROTOCOL_KEYS if key in rest}
    search = parse_search(rest.pop("search")) if "search" in rest else None
    for key in search.spaces if search else []:
        check_searchable(key, arms)
    return Definition(title, arms, baseline, base, rest, protocol, search)


def check_searchable(key: str, arms: list[ArmDefinition]) -> None:
    require(
        changes_no_tokens(key) and key not in ("trainer.max_steps", *OF_THE_STUDY),
        f"search cannot tune {key}: all trials must train and be scored on like tokens. Leave it out",
    )
    for arm in arms:
        require(
            key.replace(".init_args", "")
            not in {name.replace(".init_args", "") for name, _ in dotted(arm.overrides)},
            f"arm {arm.name} sets {key}, and search would replace that. Leave out one of them",
        )


def changes_no_tokens(key: str) -> bool:
    return not key.startswith("data.") or key in ("data.batch_size", "data.num_workers")


def check_name(name: str) -> None:
    require(
        name.isprintable() and 0 < len(name.strip()) <= len(name) <= MAX_NAME,
        f"an arm's name must be 1 to {MAX_NAME} printable characters, not {name[: 2 * MAX_NAME]!r}",
    )


def parse_arm(name: Any, overrides: Any) -> ArmDefinition:
    require(
        name is not None and not isinstance(name, bool),
        f"YAML reads the name of an arm as {name}. Put it in quotes",
    )
    check_name(name := str(name))
    require(isinstance(overrides, dict | None), f"arm {name} must hold `setting: value` lines, or be {{}}")
    overrides = {str(key): value for key, value in (overrides or {}).items()}
    twin, offset = overrides.pop("twin", None), overrides.pop("seed_offset", 0)
    timed = overrides.pop("equal_time", True)
    require(isinstance(timed, bool), f"arm {name}: equal_time must be true or false")
    require(twin in (None, "active", "total"), f"arm {name}: twin must be active or total, not {twin!r}")
    require(type(offset) is int and offset >= 0, f"arm {name}: seed_offset must be a whole number from 0")
    for key, _ in dotted(overrides):
        require(
            changes_no_tokens(key),
            f"arm {name} sets {key}, but losses compare only on the same tokens. Set it for the whole study",
        )
        require(
            key.partition(".")[0] not in OF_THE_STUDY,
            f"arm {name} sets {key}, which only the study sets. For other seeds give the arm a seed_offset",
        )
    return ArmDefinition(name, overrides, twin, offset, timed)
