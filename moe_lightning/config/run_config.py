"""All settings of one run, as one frozen value."""

import copy
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Any, NamedTuple, NotRequired, TypedDict, get_args, get_type_hints

from moe_lightning.config.callbacks import CheckpointConfig, MonitorConfig
from moe_lightning.config.model import ModelConfig
from moe_lightning.config.trainer import TrainerConfig
from moe_lightning.data.settings import DataSettings
from moe_lightning.errors import require
from moe_lightning.model.architecture import Architecture
from moe_lightning.setting import Effect, effect_of, is_kept, section, setting


class ClassSpec(TypedDict):
    """A class and its arguments, as a LightningCLI writes them."""

    class_path: str
    init_args: NotRequired[dict[str, Any]]


@dataclass(frozen=True)
class OwnClass:
    """A module or a DataModule of the user's own, with every argument that it takes as plain data."""

    class_path: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RunConfig:
    """A run.

    Args:
        seed_everything: The seed of the initial weights, the order of the data and each step's random draws.
        run_dir: The folder to write into. null makes a new one under runs/. If the folder holds this run or
            study already, it is continued.
        ckpt_path: Continue from this checkpoint, into run_dir or a new folder.
        init_from: Start from this run's architecture, tokenizer and weights.
        allow: A class or module that init_from may import. Repeat the flag for several.
        expert_parallel_size: The processes that share out a layer's experts. null takes all.
        check_memory: Refuse a run that cannot fit in memory. false tries anyway.
    """

    seed_everything: int = setting(0, Effect.FIXED)
    run_dir: str | None = setting(None, Effect.ATTEMPT)
    ckpt_path: str | None = setting(None, Effect.ATTEMPT)
    init_from: str | None = setting(None, Effect.ATTEMPT)  # the record's origin says where the run started
    allow: list[str] = section(list, Effect.ATTEMPT)
    model: ModelConfig = section(ModelConfig, Effect.ADJUSTABLE)
    optimizer: ClassSpec | None = setting(None, Effect.FIXED)
    lr_scheduler: ClassSpec | None = setting(None, Effect.FIXED)
    data: DataSettings | OwnClass = section(DataSettings, Effect.FIXED)
    checkpoint: CheckpointConfig = section(CheckpointConfig, Effect.NONE)
    monitor: MonitorConfig = section(MonitorConfig, Effect.NONE)
    expert_parallel_size: int | None = setting(None, Effect.NONE)
    check_memory: bool = setting(True, Effect.ATTEMPT)
    trainer: TrainerConfig = section(TrainerConfig, Effect.NONE)
    module_class: OwnClass | None = None  # in a file, this is `model.class_path` and the keys beside it

    def __post_init__(self) -> None:
        seed = self.seed_everything
        require(
            not isinstance(seed, bool) and 0 <= seed < 2**32,
            f"seed_everything must be a number from 0 to 2**32 - 1, not {seed}",
        )

    @property
    def arch(self) -> Architecture:
        return self.model.arch

    def with_model(self, **changes: Any) -> "RunConfig":
        return replace(self, model=replace(self.model, **changes))

    def with_optim(self, **changes: Any) -> "RunConfig":
        return self.with_model(optim=replace(self.model.optim, **changes))

    def with_trainer(self, **changes: Any) -> "RunConfig":
        """`changes` may name any argument of the Trainer."""
        return replace(self, trainer=TrainerConfig.from_dict(self.trainer.to_dict() | changes))

    def with_data(self, **changes: Any) -> "RunConfig":
        if isinstance(self.data, OwnClass):
            return replace(self, data=OwnClass(self.data.class_path, self.data.arguments | changes))
        return replace(self, data=replace(self.data, **changes))

    def with_arch(self, arch: Architecture) -> "RunConfig":
        return self.with_model(arch=arch)

    def with_seed(self, seed: int) -> "RunConfig":
        return replace(self, seed_everything=seed)

    def with_steps(self, steps: int) -> "RunConfig":
        """The same run at another length."""
        min_steps = self.trainer.min_steps
        if min_steps is not None:
            min_steps = min(min_steps, steps)
        return self.with_trainer(max_steps=steps, min_steps=min_steps)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, laid out as in a config file."""
        values = {name: getattr(self, name) for name in TOP_LEVEL_KEYS}
        values["model"] = self._model_section()
        values["data"] = self._data_section()
        values["checkpoint"] = asdict(self.checkpoint)
        values["monitor"] = asdict(self.monitor)
        values["trainer"] = self.trainer.to_dict()
        return copy.deepcopy(values)

    def _model_section(self) -> dict[str, Any]:
        ours = self.model.to_dict()
        if self.module_class is None:
            return ours
        # A subclass may take only some of our settings, and a config must not hold the others.
        arguments = self.module_class.arguments
        taken = {name: ours.get(name, value) for name, value in arguments.items()}
        return {"class_path": self.module_class.class_path, **taken}

    def _data_section(self) -> dict[str, Any]:
        if isinstance(self.data, OwnClass):
            return {"class_path": self.data.class_path, **self.data.arguments}
        return asdict(self.data)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "RunConfig":
        """The reverse of `to_dict`. A setting that is missing has its default. Nothing is imported."""
        values = copy.deepcopy(values)
        model = values.get("model", {})
        if "class_path" in model:
            values["module_class"] = OwnClass(model.pop("class_path"), model)
            model = {each.name: model[each.name] for each in fields(ModelConfig) if each.name in model}
        values["model"] = ModelConfig.from_dict(model)
        data = values.get("data", {})
        if "class_path" in data:
            values["data"] = OwnClass(data.pop("class_path"), data)
        else:
            values["data"] = DataSettings(**data)
        values["checkpoint"] = CheckpointConfig(**values.get("checkpoint", {}))
        values["monitor"] = MonitorConfig(**values.get("monitor", {}))
        values["trainer"] = TrainerConfig.from_dict(values.get("trainer", {}))
        return cls(**values)


class _Declaration(NamedTuple):
    key: str
    effect: Effect
    is_section: bool  # whether it holds further settings
    is_kept: bool


def _declarations(cls: type, prefix: str, inherited: Effect) -> Iterator[_Declaration]:
    types = get_type_hints(cls)
    for each in fields(cls):
        key = prefix + each.name
        effect = effect_of(each, inherited)
        inner, *_ = get_args(types[each.name]) or [types[each.name]]  # of `X | None`, take X
        is_section = isinstance(inner, type) and is_dataclass(inner)
        yield _Declaration(key, effect, is_section, is_kept(each))
        if is_section:
            yield from _declarations(inner, f"{key}.", effect)


# All that is known of the settings as a whole is derived from their declarations.
TOP_LEVEL_KEYS = tuple(each.name for each in fields(RunConfig) if each.name != "module_class")
_DECLARED = list(_declarations(RunConfig, "", Effect.NONE))
SECTIONS = frozenset(each.key for each in _DECLARED if each.is_section)
KEPT_SETTINGS = tuple(each.key for each in _DECLARED if each.is_kept)
EFFECTS = {each.key: each.effect for each in _DECLARED}
EFFECTS["model.class_path"] = Effect.MODEL
EFFECTS["optimizer.init_args"] = Effect.ADJUSTABLE


def effect_of_setting(key: str) -> Effect:
    """A key that we do not declare, such as an argument of the user's class, has its section's effect."""
    while key and key not in EFFECTS:
        key = key.rpartition(".")[0]
    return EFFECTS.get(key, Effect.NONE)


def without_defaults(values: dict[str, Any], defaults: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The part of a config's plain data that differs from `defaults`."""
    kept = {}
    for name, value in values.items():
        if name in defaults and value == defaults[name]:
            continue
        key = prefix + name
        if key in SECTIONS and isinstance(value, dict) and isinstance(defaults.get(name), dict):
            value = without_defaults(value, defaults[name], f"{key}.")
        kept[name] = value
    return kept
