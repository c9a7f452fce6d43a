"""What `bench` measures. The names of the fields are the keys that `bench --json` prints."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Setup:
    """The machine, the libraries and the settings that all contests share."""

    device: str
    threads: int
    torch: str
    transformers: str | None
    precision: str
    optimizer: str
    compile: bool
    cpu_kernels: str | None
    keeps_freed_memory: bool
    matmul_flops_per_second: float  # in `precision`
    matmul_rates: dict[str, float]  # FLOP/s of a large matrix product, by precision


@dataclass(frozen=True)
class Measurement:
    """The speed and memory of one contender in one precision."""

    seconds: float  # the median of a call
    quartiles: tuple[float, float]  # the lower and the upper one
    rounds: int
    speed_of_ours: float  # our model's speed as a multiple of this contender's
    tokens_per_second: float
    flops_per_second: float
    share_of_matmul_rate: float
    peak_memory_bytes: int | None


@dataclass(frozen=True)
class PrecisionResult:
    """All contenders in one precision."""

    precision: str
    backend: str | None  # the one that ran our experts, or None for a dense model
    max_violation: float | None  # how unbalanced the routing was
    arms: dict[str, Measurement]  # by the contender's name
    left_out: dict[str, str]  # why a contender was not timed, by its name


@dataclass(frozen=True)
class Fastest:
    """One side's fastest contender in any precision. Its `speed_of_ours` refers to our fastest."""

    precision: str
    arm: str
    measurement: Measurement


@dataclass(frozen=True)
class ContestResult:
    part: str
    shape: str
    layers: int
    vocab_size: int | None
    context_length: int
    tokens: int
    skewed: bool
    precisions: list[PrecisionResult]  # the first is the one in the settings
    best: dict[str, Fastest]  # by side: "ours", "dense" or "transformers"

    def to_json(self) -> dict[str, Any]:
        """As plain data, with the first precision's fields at the top level."""
        fields = asdict(self)
        first, *others = fields.pop("precisions")
        best = fields.pop("best")
        for fastest in best.values():
            fastest |= fastest.pop("measurement")
        return {**fields, **first, "other_precisions": others, "best": best}
