"""What a study plans and finds. These types are results.json and `--json`: a field's name is its key.

A figure that does not exist, such as the mean loss of an arm with a run that diverged, is None.
Every `val_loss` and every difference is in the study's `unit`.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from moe_lightning.report.plain_data import from_plain
from moe_lightning.report.verdicts import Verdict
from moe_lightning.report.wording import join_names
from moe_lightning.runs import migrate
from moe_lightning.runs.comparing import BITS_PER_BYTE, NATS_PER_TOKEN, Unit
from moe_lightning.study.design.search import Search
from moe_lightning.study.why_results import WhyResults

TRAINING_TOLERANCE = 0.01  # a batch of another size rarely divides the text evenly

Interval = tuple[float, float]


@dataclass(frozen=True)
class Difference:
    """An arm's loss minus another's, so below zero is better."""

    mean: float | None
    interval: Interval | None
    verdict: Verdict | Literal["one seed", "diverged", "baseline"]
    seeds_to_settle: int | None = None  # in all, and only for "cannot tell"
    paired: bool = True
    # At equal time, the uncertainty of the step's price adds to that of the seeds.
    price_moves_by: float | None = None
    interval_with_price: Interval | None = None
    undone_by_price: bool = False


@dataclass(frozen=True)
class Machine:
    cpu: str
    threads: int
    system: str
    python: str
    torch: str
    lightning: str
    moe_lightning: str


@dataclass(frozen=True)
class TimingMachine(Machine):
    in_turns: bool  # false if the arms were timed one after another


@dataclass(frozen=True)
class StepPrice:
    seconds: float
    ratio: float  # to the baseline's step
    interval: Interval  # of the ratio
    rounds: int
    machine: TimingMachine


@dataclass(frozen=True)
class FillingSize:
    """Sizes that would fill a card on which launching kernels sets a step's time. Either is enough."""

    batch_size: int
    width: int


@dataclass(frozen=True)
class Curve:
    """One run's validations."""

    tokens: list[int]
    val_loss: list[float]
    train_seconds: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class RunGroup:
    """Runs of one model and one length, one for each seed. The single figures are means over them."""

    runs: list[str]
    val_losses: list[float | None]
    diverged: dict[str, str]  # the reason, by seed
    val_loss: float | None
    trained_tokens: float | None
    train_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class RunGroupWithCurves(RunGroup):
    val_bits_per_byte: float | None
    curves: list[Curve]


@dataclass(frozen=True, kw_only=True)
class AtEqualTime(RunGroupWithCurves):
    """The baseline, trained for as long as an arm took, or for as many FLOPs."""

    steps: float | None
    difference: Difference  # the arm minus these runs


@dataclass(frozen=True)
class AgainstTwin:
    arm: str
    difference: Difference


@dataclass(frozen=True)
class BaselineNeeds:
    """What the baseline needs to reach an arm's loss, in multiples of what the arm needed."""

    tokens: float  # or bytes, between tokenizers
    flops: float
    seconds: float | None


@dataclass(frozen=True)
class TrialResult:
    trial: str
    settings: dict[str, Any]
    learning_rate: float
    val_loss: float | None


@dataclass(frozen=True)
class ShownRun:
    """What is shown of a single run, because experts and samples cannot be averaged over seeds."""

    seed: int
    moe_layers: list[int]
    expert_usage: list[list[float]] | None
    sample: str | None


@dataclass(frozen=True)
class Match:
    """Which parameter count an arm is meant to share, and by what fraction it is off."""

    parameters: Literal["active", "total"]
    off_by: float


@dataclass(frozen=True, kw_only=True)
class ArmOutline:
    """What is known of an arm before it trains."""

    model: str
    total_parameters: int
    active_parameters: int
    flops_per_token: int
    vocab_size: int | None
    top_k: int | None
    planned_experts_per_token: float | None
    match: Match
    steps: int
    tokens: int
    passes: float | None
    overrides: dict[str, Any]
    twin: str | None
    equal_time: bool
    seeds: list[int]
    filling_size: FillingSize | None  # None unless its steps leave the card idle
    tokenizer: str | None = None
    bytes_per_token: float | None = None  # of its training text
    filled_share: float = 1.0  # of its `tokens`. The rest is padding
    equal_flops: bool = False  # whether it is also compared at equal FLOPs
    differs: list[str] = field(default_factory=list)  # all in which it differs from the baseline

    @property
    def varies_experts(self) -> bool:
        """Whether its tokens take another number of experts than top_k."""
        return self.planned_experts_per_token not in (None, self.top_k)


@dataclass(frozen=True, kw_only=True)
class ArmPlan(ArmOutline):
    estimated_train_seconds: float | None
    has_own_module: bool  # which may change the model, and so its sizes


@dataclass(frozen=True, kw_only=True)
class ArmResults(RunGroupWithCurves, ArmOutline):
    tuning: list[TrialResult]
    best_trial: str | None
    learning_rate: float
    price: StepPrice | None
    tokens_per_second: float | None
    flops_per_second: float | None  # of all its devices
    utilization: float | None  # the share of a device's measured matrix rate
    peak_memory_bytes: float | None
    max_violation: float | None
    dead_experts: float | None
    experts_per_token: float | None
    causality_unchecked: bool
    devices: list[str]
    kernels: list[str]
    backends: list[str]
    precisions: list[str]
    uncounted: list[str]  # what its sizes leave out
    bypassed_fast_paths: dict[str, str]  # the reason, by method
    shown: ShownRun
    difference: Difference  # from the baseline
    at_equal_time: AtEqualTime | None
    against_total_twin: AgainstTwin | None
    baseline_needs: BaselineNeeds | None
    at_equal_flops: AtEqualTime | None = None

    @property
    def varies_experts(self) -> bool:
        return self.experts_per_token not in (None, self.top_k)


@dataclass(frozen=True, kw_only=True)
class StudyOutline:
    """What is known of a study before it trains."""

    format_version: int = migrate.STUDY_RESULTS_VERSION
    title: str
    baseline: str
    seeds: list[int]
    learning_rates: list[float]
    tuning_seeds: list[int] | None
    budgets: list[float]
    equal_time: bool
    parallel: int
    search: Search | None
    clock: str  # "priced", or "none" for runs that were trained elsewhere
    data_sha256: str | None
    corpus_tokens: int | None
    leak: str | None
    arms: Mapping[str, ArmOutline]
    unit: Unit = NATS_PER_TOKEN
    budget_seconds: float | None = None  # the time from which the number of steps was worked out
    scored_anew: bool = False  # whether `--runs` had to score the runs' last weights on one text

    @property
    def measure(self) -> Literal["tokens", "bytes"]:
        """What the amount of training is counted in."""
        return "bytes" if self.unit == BITS_PER_BYTE else "tokens"

    def amount(self, name: str, tokens: float | None = None) -> float:
        """In the study's measure, what an arm trains on, or so many of its tokens."""
        arm = self.arms[name]
        if tokens is None:
            tokens = arm.tokens * arm.filled_share
        if self.measure == "tokens":
            return tokens
        assert arm.bytes_per_token is not None
        return tokens * arm.bytes_per_token

    def have_same_training(self, *names: str) -> bool:
        amounts = [self.amount(name) for name in names]
        return max(amounts) <= (1 + TRAINING_TOLERANCE) * min(amounts)

    def what_differs(self, name: str) -> str | None:
        """A sentence for the arm's verdict, since any of these may be why it wins or loses."""
        differs = self.arms[name].differs
        return f"{name} differs from {self.baseline} in {join_names(differs)}." if differs else None

    @property
    def trains_its_runs(self) -> bool:
        return self.clock != "none"

    @property
    def most_passes(self) -> float:
        """How often the longest run goes over its data. 0 if that is not known."""
        return max(arm.passes or 0 for arm in self.arms.values())

    def launch_bound(self, name: str) -> dict[str, FillingSize]:
        """Those of this arm and the baseline whose steps leave the card idle, so that time tells nothing."""
        sizes = {each: self.arms[each].filling_size for each in (name, self.baseline)}
        return {each: size for each, size in sizes.items() if size is not None}


@dataclass(frozen=True, kw_only=True)
class StudyPlan(StudyOutline):
    """What `--dry_run` prints."""

    arms: Mapping[str, ArmPlan]
    run_dir: str
    runs_left: int
    estimated_seconds: float | None  # None on a cluster
    job: str | None  # on a cluster, the options with which each job is submitted


@dataclass(frozen=True, kw_only=True)
class StudyResults(StudyOutline):
    arms: Mapping[str, ArmResults]
    baseline_budgets: list[RunGroup]  # all of the baseline's complete runs, the shortest first
    command: str
    machines: list[Machine]
    moe_lightning: str
    inputs: list[str]
    inputs_recorded: bool
    caveats: list[str]
    decisive_caveats: list[str]
    baseline_config: dict[str, Any]
    why: WhyResults | None = None

    @property
    def most_passes(self) -> float:
        budgets = [group.trained_tokens or 0 for group in self.baseline_budgets]
        return max(super().most_passes, max(budgets, default=0) / (self.corpus_tokens or math.inf))

    @property
    def challengers(self) -> dict[str, ArmResults]:
        """All arms but the baseline."""
        return {name: arm for name, arm in self.arms.items() if name != self.baseline}

    @property
    def devices(self) -> list[str]:
        return sorted({device for arm in self.arms.values() for device in arm.devices})

    @property
    def kernels(self) -> list[str]:
        return sorted({name for arm in self.arms.values() for name in arm.kernels})


def read_results(file: Path) -> StudyResults:
    stored = json.loads(file.read_text(encoding="utf-8"))
    return from_plain(StudyResults, migrate.study_results(stored, file))
