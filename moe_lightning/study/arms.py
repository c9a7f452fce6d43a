"""A study with every setting resolved: what each arm trains, and how large it is."""

import copy
import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_lightning.launch.planned import PlannedRun
from moe_lightning.model.accounting import measure
from moe_lightning.model.architecture import TWIN_TOLERANCE, Architecture
from moe_lightning.study.definition import ArmDefinition, Protocol
from moe_lightning.study.search import Search


def total_twin(arch: Architecture) -> Architecture:
    """The dense twin, with its feed-forward widened until it has as many parameters as the whole MoE."""
    twin = arch.dense_twin()
    size = measure(twin).total_parameters
    per_unit = measure(dataclasses.replace(twin, d_ff=twin.d_ff + 1)).total_parameters - size
    exact = twin.d_ff + (measure(arch).total_parameters - size) / per_unit
    aligned = 8 * round(exact / 8)  # as for experts: an odd width would slow this arm for no reason
    return dataclasses.replace(
        twin, d_ff=aligned if abs(aligned - exact) <= TWIN_TOLERANCE * exact else round(exact)
    )


@dataclass(frozen=True)
class Arm:
    definition: ArmDefinition
    values: dict[str, Any]  # a complete `fit` config
    size: dict[str, int]  # under the names of summary.json
    tokens_per_step: int
    matched_total: int | None = None  # for a total twin, the total parameters of its MoE
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)  # files and digests, by what they are
    trials: tuple["Trial", ...] = ()

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def arch(self) -> Architecture:
        return Architecture.from_dict(self.values["model"]["arch"])

    @property
    def steps(self) -> int:
        return self.values["trainer"]["max_steps"]

    @property
    def tokens(self) -> int:
        return self.steps * self.tokens_per_step

    @property
    def rate_key(self) -> str:
        return "muon_lr" if self.values["model"]["optim"]["name"] == "muon" else "lr"

    @property
    def rate(self) -> float:
        return self.values["model"]["optim"][self.rate_key]

    def with_rate(self, rate: float) -> "Arm":
        values = copy.deepcopy(self.values)
        values["model"]["optim"][self.rate_key] = rate
        return dataclasses.replace(self, values=values)

    def with_steps(self, steps: int) -> "Arm":
        return dataclasses.replace(
            self, values={**self.values, "trainer": {**self.values["trainer"], "max_steps": steps}}
        )

    def run(self, seed: int, path: Path, role: str = "reported") -> PlannedRun:
        files = {file: digest for group in self.inputs.values() for file, digest in group.items()}
        return PlannedRun(self.name, {**self.values, "seed_everything": seed}, path, role, files)

    def describe(self) -> str:
        arch = self.arch
        if arch.moe is None:
            return f"dense, hidden {arch.d_ff}"
        shared = f" + {arch.moe.shared_experts} shared" if arch.moe.shared_experts else ""
        return f"{arch.moe.describe_choice()} of {arch.moe.num_experts}{shared}, hidden {arch.d_expert}"


@dataclass(frozen=True)
class Trial:
    name: str
    settings: dict[str, Any]  # those that the arm has, by their dotted names
    arm: Arm  # with them
    folder: str  # an earlier trial's, if the two differ only in what the arm lacks


@dataclass(frozen=True)
class Study:
    title: str
    arms: list[Arm]
    baseline: Arm
    protocol: Protocol
    data_sha256: str | None  # None for a stream
    corpus_tokens: int | None  # None for a stream
    leak: str | None = None  # how validation text gets into training
    search: Search | None = None

    @property
    def seeds(self) -> list[int]:
        assert self.protocol.seeds is not None
        return self.protocol.seeds

    def passes(self, tokens: int) -> float | None:
        """How often a run of that length goes over the data. None for a stream."""
        return self.corpus_tokens and tokens / self.corpus_tokens

    def is_timed(self, arm: Arm) -> bool:
        """Whether `arm` is also compared with the baseline at equal wall time."""
        return self.protocol.equal_time and arm.definition.equal_time and arm.name != self.baseline.name

    def match(self, arm: Arm) -> tuple[str, float]:
        """Which parameter count `arm` is meant to share, and by what fraction it is off.

        A total twin is compared with its MoE, and every other arm with the baseline.
        """
        if arm.matched_total is not None:
            return "total", arm.size["total_parameters"] / arm.matched_total - 1
        return "active", arm.size["active_parameters"] / self.baseline.size["active_parameters"] - 1
