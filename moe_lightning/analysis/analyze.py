"""Measures everything that an Analysis holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moe_lightning.analysis import effort, figures, statistics
from moe_lightning.analysis.by_token import TokenTables
from moe_lightning.analysis.health import ENOUGH_ASSIGNMENTS
from moe_lightning.analysis.interventions import INTERVENTIONS, intervene
from moe_lightning.analysis.recording import record
from moe_lightning.analysis.results import Analysis
from moe_lightning.analysis.spelling import Speller
from moe_lightning.analysis.subjects import Subject
from moe_lightning.analysis.windows import evenly
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.tokenize.marks import ids_of
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import UserError, require
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.progress import Progress, no_progress

MAX_TOKENS = 2**20  # every route is held in memory
MAX_TEXT_TOKENS = 4096  # every route is in the page
SAMPLE_TOKENS = 256  # of each source, shown if the user gives no text


@dataclass(frozen=True)
class AnalysisSettings:
    """What to measure. Each field is a flag of `analyze`, whose --help explains it."""

    texts: Sequence[str] = ()
    sources: Sequence[str] | None = None
    interventions: Sequence[str] = INTERVENTIONS
    intervention_tokens: int | None = None
    knockout_tokens: int | None = None
    knockout_budget: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.knockout_tokens is not None:
            require(self.knockout_tokens >= 0, "--knockout_tokens must be 0 or more")
        if self.intervention_tokens is not None:
            require(self.intervention_tokens >= 1, "--intervention_tokens must be 1 or more")
        if self.knockout_budget is not None:
            require(self.knockout_budget >= 1, "--knockout_budget must be 1 or more")


def analyze(
    subject: Subject,
    settings: AnalysisSettings,
    data_flags: Mapping[str, Any],
    progress: Progress = no_progress,
) -> Analysis:
    """`data_flags` are the data settings that the user gave. Mistakes are refused before the weights load."""
    texts = [
        (f"text {number}", _encode_text(subject.tokenizer, text))
        for number, text in enumerate(settings.texts, start=1)
    ]
    defaults = effort.effort_for(subject.parameters)
    data = _open_data(subject, data_flags, settings.sources, defaults)
    model = subject.load()
    keep_freed_memory()

    windows = effort.choose_windows(data)
    intervention_windows = effort.intervention_windows(data, defaults, settings.intervention_tokens)
    plan = effort.plan_knockouts(model, data, defaults, settings.knockout_tokens, settings.knockout_budget)

    learned = record(model, windows, progress)
    if intervention_windows.tokens == windows.tokens:
        to_overrule = learned
    else:
        to_overrule = record(model, intervention_windows, progress)
    losses = {"learned": to_overrule.loss}
    by_token = None
    if "by_token" in settings.interventions and len(windows.input_ids) > 1:
        tables = TokenTables(model, windows, learned)
        trial = tables.trial(intervention_windows, to_overrule, progress)
        losses["by_token"] = float(trial.losses.mean())
        by_token = figures.describe_by_token(tables, trial, to_overrule, settings.seed)
    losses |= intervene(
        model, intervention_windows, to_overrule, settings.seed, settings.interventions, progress
    )
    knockouts = None
    if plan is not None:
        knockouts = figures.describe_knockouts(model, plan.windows, plan.budget, progress)

    speller = Speller(subject.tokenizer)
    per_token = statistics.experts_per_token(learned.experts)  # [layers, tokens]
    assignments_per_layer = float(per_token.sum(-1).mean())
    return Analysis(
        run=subject.name,
        family=subject.family,
        steps=subject.steps,
        precision=subject.precision,
        context_length=model.context_length,
        num_experts=max(model.expert_counts),
        top_k=model.top_k,
        experts_per_token=figures.rounded(per_token.mean()),
        varies=bool((per_token != per_token[:, :1]).any()),
        router=model.router,
        sources=data.val_names,
        routed_tokens=windows.tokens,
        val_tokens=windows.scored_tokens,
        val_loss=figures.rounded(learned.loss, 8),
        seed=settings.seed,
        findings=figures.findings(model, learned) | subject.findings,
        enough_tokens=assignments_per_layer >= ENOUGH_ASSIGNMENTS * max(model.expert_counts),
        training_findings=subject.training_findings,
        left_out=figures.left_out(model, learned, settings.interventions, losses),
        intervention_tokens=intervention_windows.scored_tokens,
        interventions={name: figures.rounded(loss, 8) for name, loss in losses.items()},
        by_token=by_token,
        knockouts=knockouts,
        saturation=figures.saturation(model, subject.steps, subject.probes()),
        layers=figures.describe_layers(model, windows, learned, len(data.val_names), speller, settings.seed),
        texts=[figures.route_text(model, speller, name, ids) for name, ids in texts or _samples(data)],
    )


def _encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        token_ids = tokenizer.encode(text)
    except UserError as error:
        raise UserError(f"--text: {error}") from None
    require(token_ids, "--text is empty. Give it a few words, or leave it out")
    require(
        len(token_ids) <= MAX_TEXT_TOKENS,
        f"--text has {len(token_ids):,} tokens, and the page shows at most {MAX_TEXT_TOKENS:,}. Shorten it",
    )
    return token_ids


def _open_data(
    subject: Subject, given: Mapping[str, Any], sources: Sequence[str] | None, defaults: effort.Effort
) -> CorpusDataModule:
    flags = dict(given)
    if sources:
        require("source" not in flags, "--sources and --data.source both name the data. Leave one out")
        flags["source"] = dict.fromkeys(sources, 1)  # a mix with equal weights
    if "source" in flags:
        flags.setdefault("val_tokens", defaults.named_sources)
    if flags.get("val_tokens") is not None:
        require(
            flags["val_tokens"] <= MAX_TOKENS,
            f"analyze reads at most {MAX_TOKENS:,} tokens. Lower --data.val_tokens",
        )
    data = subject.open_data(flags)
    data.val_tokens = min(data.val_tokens or MAX_TOKENS, MAX_TOKENS)
    return data


def _samples(data: CorpusDataModule) -> list[tuple[str, list[int]]]:
    """The name and the first validation tokens of each of a few sources."""
    sources = data.validation_windows().sources
    chosen = evenly(len(data.val_names), effort.SHOWN_SOURCES).tolist()
    return [(data.val_names[index], ids_of(sources[index][:SAMPLE_TOKENS]).tolist()) for index in chosen]
