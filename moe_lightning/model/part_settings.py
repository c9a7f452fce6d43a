"""The settings that add a part to the model, or put a class of the user's own in a part's place."""

from dataclasses import dataclass, field, fields
from typing import Any

from moe_lightning.errors import require, require_positive

MAX_LOOKUP_ROWS = 2**30
MAX_LOOKUP_ORDER = 16
MOE_PARTS = ("moe", "experts")  # a dense model has no place for these


@dataclass(frozen=True)
class PartConfig:
    """A class of your own.

    Args:
        class_path: Its name, such as my_file.MyClass.
        init_args: Further arguments for its constructor.
    """

    class_path: str
    init_args: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_spec(cls, name: str, spec: object) -> "PartConfig":
        """`spec` is a class's name, or a mapping that has one. `init_args` may be left out of a key."""
        where = f"model.arch.parts.{name}"
        values: dict[str, Any] = dict(spec) if isinstance(spec, dict) else {"class_path": spec}
        class_path = values.pop("class_path", None)
        require(
            isinstance(class_path, str) and "." in class_path,
            f"{where} needs the class_path of a class of your own, such as my_file.MyClass. "
            "For the built-in part, set it to null",
        )
        init_args = values.pop("init_args", None) or {}
        require(isinstance(init_args, dict), f"{where}.init_args must hold `key: value` arguments")
        return cls(str(class_path), init_args | values)


@dataclass(frozen=True)
class PartsConfig:
    """Classes of your own in place of the built-in parts. Each is {class_path, init_args} or null.

    Args:
        embedding: A subclass of Embedding, for the token embedding.
        block: A subclass of Block, for every transformer block.
        attention: A subclass of Attention.
        moe: A subclass of MoELayer. A dense twin leaves it out.
        experts: A subclass of Experts, for each MoE layer's routed experts. A dense twin leaves it out.
        head: A subclass of Head, which gives the logits.
    """

    embedding: PartConfig | None = None
    block: PartConfig | None = None
    attention: PartConfig | None = None
    moe: PartConfig | None = None
    experts: PartConfig | None = None
    head: PartConfig | None = None

    def __post_init__(self) -> None:
        for name, spec in self.chosen().items():
            if not isinstance(spec, PartConfig):
                object.__setattr__(self, name, PartConfig.from_spec(name, spec))

    def chosen(self) -> dict[str, PartConfig]:
        """The parts that are not null, by name."""
        parts = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: part for name, part in parts.items() if part is not None}

    @classmethod
    def from_dict(cls, values: object) -> "PartsConfig":
        names = [each.name for each in fields(cls)]
        values = {} if values is None else values
        require(isinstance(values, dict), "model.arch.parts must hold `key: value` settings")
        assert isinstance(values, dict)
        for name in values:
            require(
                name in names, f"there is no part {name!r} in model.arch.parts. It has: {', '.join(names)}"
            )
        return cls(**values)


@dataclass(frozen=True)
class LookupConfig:
    """A table of hashed n-grams. Each token reads one row, which is added to the input of every block.

    Args:
        rows: The number of rows. Each has the model's width.
        order: The number of tokens that are hashed: the token itself and those before it.
    """

    rows: int = 8192
    order: int = 2

    def __post_init__(self) -> None:
        name = "model.arch.lookup"
        require_positive(self, name, "rows", "order")
        require(self.rows <= MAX_LOOKUP_ROWS, f"{name}.rows must be at most {MAX_LOOKUP_ROWS:,}")
        require(self.order <= MAX_LOOKUP_ORDER, f"{name}.order must be at most {MAX_LOOKUP_ORDER}")
