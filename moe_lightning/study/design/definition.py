"""A study as its file defines it: the arms, and the settings that they share."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moe_lightning.data.locations import locate_data
from moe_lightning.errors import UserError, require
from moe_lightning.study.design.protocol import PROTOCOL_KEYS
from moe_lightning.study.design.search import Search, parse_search

FORMAT_VERSION = 1
MAX_NAME_LENGTH = 60
TWIN_KINDS = ("active", "total", "lookup", "hash")
# Neither an arm nor a trial may set these.
STUDY_KEYS = (
    "seed_everything",
    "run_dir",
    "config",
    "search",
    "launcher",
    "slurm",
    "timed_at_once",
    "why",
    "budget",
    *PROTOCOL_KEYS,
)
SCORING_KEYS = ("data.val_tokens", "data.val_bytes", "data.val_without")


@dataclass(frozen=True)
class ArmDefinition:
    name: str
    overrides: dict[str, Any] = field(default_factory=dict)
    twin: str | None = None  # one of TWIN_KINDS: train that twin of the model in its place
    seed_offset: int = 0
    equal_time: bool = True  # false saves training the baseline for this arm's time
    why: bool = True  # false gives this MoE no controls in a study that asks why
    is_control: bool = False  # true if `why` has added it

    @property
    def folder_name(self) -> str:
        return re.sub(r"[^\w.-]|^\.", "_", self.name)


@dataclass(frozen=True)
class StudyDefinition:
    title: str
    arms: list[ArmDefinition]
    baseline: str
    base: str | None = None  # the name or path of a `fit` config
    settings: dict[str, Any] = field(default_factory=dict)  # on top of `base`, and the protocol's
    search: Search | None = None


# The study that `compare` runs when it is given a `fit` config.
AUTOMATIC = StudyDefinition(
    "Does MoE beat dense here?",
    [ArmDefinition("moe"), ArmDefinition("dense", twin="active"), ArmDefinition("dense_total", twin="total")],
    baseline="dense",
)


def dotted(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of a nested mapping, with its dotted key."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def is_study(contents: Mapping[str, Any]) -> bool:
    return not contents.keys().isdisjoint(("arms", "base", "baseline", "search"))


def parse_definition(contents: Mapping[str, Any], path: Path) -> StudyDefinition:
    """Whatever a study file holds besides its own keys is a setting for all arms."""
    rest = dict(contents)
    version = rest.pop("format_version", FORMAT_VERSION)
    require(version == FORMAT_VERSION, f"{path} has format_version {version}. Upgrade moe-lightning")

    arms = parse_arms(rest.pop("arms", None), path)
    names = [arm.name for arm in arms]
    baseline = str(rest.pop("baseline", None))
    require(baseline in names, f"{path} must name one of its arms as `baseline`: {', '.join(names)}")

    title = " ".join(str(rest.pop("title", path.stem)).split())
    require(title.isprintable(), f"the title of {path} has a control character. Remove it")

    base = rest.pop("base", None)
    require(
        isinstance(base, str | None),
        f"the base of {path} must be one config. Name further ones with --config, after the study",
    )
    if base is not None:
        beside = path.parent / str(base)
        base = str(beside if beside.is_file() else base)

    search = None
    if "search" in rest:
        search = parse_search(rest.pop("search"))
        for key in search.settings:
            check_searchable(key, arms)
    return StudyDefinition(title, arms, baseline, base, rest, search)


def parse_arms(listed: Any, path: Path) -> list[ArmDefinition]:
    if not isinstance(listed, dict) or len(listed) < 2:
        raise UserError(f"{path} needs at least two arms, each as `name: {{setting: value}}` under `arms`")
    arms = [parse_arm(name, overrides) for name, overrides in listed.items()]
    arms = [replace(arm, overrides=located(arm.overrides, path.parent)) for arm in arms]
    owners: dict[str, str] = {}
    for arm in arms:
        owner = owners.setdefault(arm.folder_name.casefold(), arm.name)  # some file systems ignore case
        require(owner == arm.name, f"arms {owner!r} and {arm.name!r} would share a folder. Rename one")
    return arms


def located(overrides: dict[str, Any], beside: Path) -> dict[str, Any]:
    """An arm's files may lie beside the study file, as those of a config may."""
    found = dict(overrides)
    for key, value in overrides.items():
        section, _, name = key.partition(".")
        if section == "data" and name:
            found[key] = locate_data({name: value}, beside)[name]
        elif section == "data" and isinstance(value, Mapping):
            found[key] = locate_data(value, beside)
    return found


def parse_arm(name: Any, given: Any) -> ArmDefinition:
    if name is None or isinstance(name, bool):
        raise UserError(f"YAML reads the name of an arm as {name}. Put it in quotes")
    name = str(name)
    check_arm_name(name)
    require(isinstance(given, dict | None), f"arm {name} must hold `setting: value` lines, or be {{}}")
    overrides = {str(key): value for key, value in (given or {}).items()}

    equal_time = overrides.pop("equal_time", True)
    require(isinstance(equal_time, bool), f"arm {name}: equal_time must be true or false")
    twin = overrides.pop("twin", None)
    require(
        twin in (None, *TWIN_KINDS), f"arm {name}: twin must be active, total, lookup or hash, not {twin!r}"
    )
    require(
        overrides.get("why", False) is False,
        f"arm {name}: why can only be false, to leave this arm out. Set `why: true` for the whole study",
    )
    why = overrides.pop("why", True)
    offset = overrides.pop("seed_offset", 0)
    require(type(offset) is int and offset >= 0, f"arm {name}: seed_offset must be a whole number from 0")

    for key, _ in dotted(overrides):
        require(
            not key.startswith(SCORING_KEYS),
            f"arm {name} sets {key}, but losses compare only on the same text. Set it for the whole study",
        )
        require(
            key.partition(".")[0] not in STUDY_KEYS,
            f"arm {name} sets {key}, which only the study sets. For other seeds give the arm a seed_offset",
        )
    return ArmDefinition(name, overrides, twin, offset, equal_time, why)


def check_arm_name(name: str) -> None:
    require(
        name.isprintable() and name.strip() and len(name) <= MAX_NAME_LENGTH,
        f"an arm's name must be 1 to {MAX_NAME_LENGTH} printable characters, "
        f"not {name[: 2 * MAX_NAME_LENGTH]!r}",
    )


def check_searchable(key: str, arms: list[ArmDefinition]) -> None:
    if changes_tokens(key) or key in ("trainer.max_steps", *STUDY_KEYS):
        raise UserError(
            f"search cannot tune {key}, because all trials must train on as many tokens of the same text. "
            "Leave it out"
        )
    for arm in arms:
        own_keys = {name.replace(".init_args", "") for name, _ in dotted(arm.overrides)}
        require(
            key.replace(".init_args", "") not in own_keys,
            f"arm {arm.name} sets {key}, and search would replace that. Leave out one of them",
        )


def changes_tokens(key: str) -> bool:
    return key.startswith("data.") and key not in ("data.batch_size", "data.num_workers")
