"""A study with every setting resolved: what each arm trains, and how large it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from moe_lightning.config.run_config import RunConfig
from moe_lightning.data.corpus import describe_leak
from moe_lightning.launch.planned import PlannedRun, Role, summaries_of
from moe_lightning.model.accounting import measure
from moe_lightning.model.architecture import TWIN_TOLERANCE, Architecture
from moe_lightning.report.wording import join_names
from moe_lightning.runs.comparing import Unit, unit_of
from moe_lightning.runs.record import RunRecord
from moe_lightning.study.design.definition import ArmDefinition
from moe_lightning.study.design.protocol import StudyProtocol
from moe_lightning.study.design.search import Search

WIDTH_MULTIPLE = 8


def total_twin(arch: Architecture) -> Architecture:
    """The dense twin, with its feed-forward widened until it has as many parameters as the whole MoE."""
    twin = arch.dense_twin()
    parameters = measure(twin).total_parameters
    parameters_per_unit = measure(replace(twin, d_ff=twin.d_ff + 1)).total_parameters - parameters
    exact = twin.d_ff + (measure(arch).total_parameters - parameters) / parameters_per_unit
    aligned = WIDTH_MULTIPLE * round(exact / WIDTH_MULTIPLE)  # an odd width would slow this arm for no reason
    is_close = abs(aligned - exact) <= TWIN_TOLERANCE * exact
    return replace(twin, d_ff=aligned if is_close else round(exact))


@dataclass(frozen=True)
class ArmSize:
    """The fields have the names of summary.json's keys."""

    total_parameters: int
    active_parameters: int
    flops_per_token: int

    @classmethod
    def of(cls, arch: Architecture) -> "ArmSize":
        size = measure(arch)
        return cls(size.total_parameters, size.active_parameters, size.flops_per_token)


SIZE_KEYS = [each.name for each in fields(ArmSize)]


def measured_size(runs: Sequence[PlannedRun]) -> ArmSize | None:
    """The mean over finished runs, which differ if their tokens took different numbers of experts."""
    summaries = summaries_of(runs)
    if not summaries:
        return None
    return ArmSize(**{key: round(fmean(summary[key] for summary in summaries)) for key in SIZE_KEYS})


@dataclass(frozen=True)
class ArmText:
    """What an arm trains on. None stands for what is not known, such as the length of a stream."""

    corpus_tokens: int | None = None
    bytes_per_token: float | None = None
    filled_share: float = 1.0  # of a batch. The rest is padding


@dataclass(frozen=True)
class Arm:
    definition: ArmDefinition
    config: RunConfig
    size: ArmSize
    tokens_per_step: int
    matched_total: int | None = None  # for a total or lookup twin, the total parameters of its MoE
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)  # files and digests, by what they are
    trials: tuple["Trial", ...] = ()
    text: ArmText = ArmText()

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def folder_name(self) -> str:
        return self.definition.folder_name

    @property
    def arch(self) -> Architecture:
        return self.config.arch

    @property
    def steps(self) -> int:
        return self.config.trainer.max_steps

    @property
    def tokens(self) -> int:
        return self.steps * self.tokens_per_step

    @property
    def flops(self) -> float:
        """Of a whole run, without those of its padding."""
        return self.size.flops_per_token * self.tokens * self.text.filled_share

    @property
    def batch_size(self) -> int:
        return self.config.to_dict()["data"]["batch_size"]  # the DataModule may be a subclass of the user's

    @property
    def uses_our_optimizer(self) -> bool:
        """Whether the rates of `model.optim` act."""
        module_class = self.config.module_class
        takes_optim = module_class is None or "optim" in module_class.arguments
        return takes_optim and self.config.optimizer is None

    @property
    def rate_key(self) -> str:
        """The setting of `model.optim` that `learning_rates` tunes."""
        return "muon_lr" if self.config.model.optim.name == "muon" else "lr"

    @property
    def rate(self) -> float:
        return getattr(self.config.model.optim, self.rate_key)

    def with_rate(self, rate: float) -> "Arm":
        return replace(self, config=self.config.with_optim(**{self.rate_key: rate}))

    def with_steps(self, steps: int) -> "Arm":
        return replace(self, config=self.config.with_steps(steps))

    def run(self, seed: int, path: Path, role: Role = "reported") -> PlannedRun:
        files = {file: digest for group in self.inputs.values() for file, digest in group.items()}
        return PlannedRun(self.name, self.config.with_seed(seed), path, role, files)

    def describe(self) -> str:
        words = [self._describe_feed_forward()]
        if self.arch.lookup is not None:
            words.append(f"lookup of {self.arch.lookup.rows:,}")
        return ", ".join(words)

    def _describe_feed_forward(self) -> str:
        moe = self.arch.moe
        if moe is None:
            return f"dense, hidden {self.arch.d_ff}"
        if moe.by_layer:
            return f"{self.arch.describe_experts()}, by layer"
        shared = f" + {moe.shared_experts} shared" if moe.shared_experts else ""
        by_hash = " by hash" if moe.router.class_path == "HashRouter" else ""
        return f"{moe.describe_choice()} of {moe.num_experts}{by_hash}{shared}, hidden {self.arch.d_expert}"


@dataclass(frozen=True)
class Trial:
    name: str
    settings: dict[str, Any]  # those that the arm has a use for, by their dotted names
    arm: Arm  # the arm with these settings
    folder_name: str  # an earlier trial's name, if the two differ only in settings that the arm lacks


@dataclass(frozen=True)
class Controls:
    """The names of an MoE arm and of the arms that explain its gain."""

    moe: str
    dense: str
    lookup: str
    hash: str  # the MoE's own name, if it routes by a hash

    @property
    def in_order(self) -> list[str]:
        """From the dense twin to the MoE, one change at a time."""
        return list(dict.fromkeys([self.dense, self.lookup, self.hash, self.moe]))


@dataclass(frozen=True)
class Study:
    title: str
    arms: list[Arm]
    baseline: Arm
    protocol: StudyProtocol
    data_sha256: str | None  # these two are the baseline's, and None for a stream
    corpus_tokens: int | None
    leak: str | None = None  # how validation text gets into training
    search: Search | None = None
    # By arm: the record that its runs will have, and the settings as the user gave them.
    records: dict[str, RunRecord] = field(default_factory=dict)
    given: dict[str, dict[str, Any]] = field(default_factory=dict)
    controls: list[Controls] = field(default_factory=list)  # empty unless the study asks why
    budget_seconds: float | None = None
    budget_steps: int | None = None  # the baseline's steps that follow from it, once they have been timed
    scored_anew: bool = False

    @property
    def unit(self) -> Unit:
        return unit_of(self.records.values())

    @property
    def seeds(self) -> list[int]:
        assert self.protocol.seeds is not None
        return self.protocol.seeds

    def record_of(self, arm: Arm) -> RunRecord:
        """Of an arm whose data has not been read, only the settings are known."""
        return self.records.get(arm.name) or RunRecord(arm.config)

    def passes(self, tokens: int) -> float | None:
        """How often a run of that length goes over the data. None for a stream."""
        return tokens / self.corpus_tokens if self.corpus_tokens else None

    def is_timed(self, arm: Arm) -> bool:
        """Whether `arm` is also compared with the baseline at equal wall time."""
        return self.protocol.equal_time and arm.definition.equal_time and arm.name != self.baseline.name

    def is_matched_in_flops(self, arm: Arm) -> bool:
        """Whether it is also compared at equal FLOPs. With another tokenizer, equal text costs other work."""
        tokenizers = {self.record_of(each).model.tokenizer_sha256 for each in (arm, self.baseline)}
        return arm.definition.equal_time and len(tokenizers) > 1


def leak_in(records: Mapping[str, RunRecord]) -> str | None:
    """How validation text gets into the training of these arms, if it does."""
    overlaps = {name: record.scoring.val_overlap or 0.0 for name, record in records.items()}
    leaking = [name for name, overlap in overlaps.items() if describe_leak(overlap)]
    leak = describe_leak(max(overlaps.values()))
    if leak is None or len(leaking) == len(records):
        return leak
    return f"{leak} by {join_names(leaking)}"
