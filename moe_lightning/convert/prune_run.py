"""Prunes a run: chooses the experts on training text, and measures the loss before and after."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from moe_lightning.convert.pruning import Score, best_experts, prune, pruned_architecture, score_experts
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.settings import DataSettings
from moe_lightning.errors import require, warn
from moe_lightning.model.accounting import measure
from moe_lightning.model.transformer import CausalLM
from moe_lightning.progress import Progress, no_progress
from moe_lightning.runs.atomic import require_free
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.derived import write_run
from moe_lightning.runs.loading import allowed_parts, load_model
from moe_lightning.runs.run_data import open_run_data
from moe_lightning.training.monitor.evaluation import evaluate

LONGEST_WINDOW = 512
# Another source is split as for training, so that the experts are not judged on the text that chose them.
FOR_ANOTHER_SOURCE = {"val_fraction": DataSettings.val_fraction, "val_tokens": 8192}


@dataclass(frozen=True)
class PruneSettings:
    """Each field is a flag of `prune`, whose --help explains it."""

    keep: int
    score: Score = "weighted_norm"
    tokens: int = 8192
    context_length: int | None = None
    seed: int = 0
    device: str = "auto"

    def __post_init__(self) -> None:
        require(self.tokens >= 1, f"--tokens must be at least 1, not {self.tokens}")
        require(0 <= self.seed < 2**32, f"--seed must be from 0 to 2**32 - 1, not {self.seed}")

    def window_length(self, longest: int) -> int:
        if self.context_length is None:
            return min(longest, LONGEST_WINDOW)
        require(0 < self.context_length <= longest, f"--context_length must be from 1 to {longest}")
        return self.context_length


@dataclass(frozen=True)
class PruneResult:
    run: str  # the new one
    score: Score
    tokens: int  # that the experts were chosen on
    val_tokens: int
    val_loss_before: float
    val_loss: float
    total_parameters: int
    kept: list[list[int]]  # [layers, keep]: the old numbers of the experts that stay


def prune_run(
    run: str | Path,
    new: str | Path,
    settings: PruneSettings,
    data_flags: Mapping[str, Any],
    progress: Progress = no_progress,
    allow: Sequence[str] = (),
) -> PruneResult:
    """Write `run`, with fewer experts, as `new`. `data_flags` are the data settings that the user gave."""
    require_free(new)
    checkpoint = Checkpoint(run)
    arch = pruned_architecture(checkpoint.arch, settings.keep)
    window_length = settings.window_length(arch.context_length)
    flags = dict(data_flags)
    if "source" in flags:
        flags = FOR_ANOTHER_SOURCE | flags
    data = open_run_data(checkpoint, flags, "fit", window_length, settings.seed)
    model = load_model(checkpoint, allowed_parts(checkpoint.arch, allow), settings.device)
    tokenizer = checkpoint.tokenizer
    origin = checkpoint.as_origin("prune")
    del checkpoint  # releases its file, which is mapped into memory

    windows = math.ceil(settings.tokens / window_length)
    kept = _choose_experts(model, _first_windows(data, windows, progress), settings)
    before = evaluate(model, progress(data.val_dataloader(), "loss before"), data.val_names)
    model = prune(model, kept)
    after = evaluate(model, progress(data.val_dataloader(), "loss after"), data.val_names)
    write_run(new, model, tokenizer, origin)
    return PruneResult(
        run=str(new),
        score=settings.score,
        tokens=windows * window_length,
        val_tokens=after["val_tokens"],
        val_loss_before=before["val_loss"],
        val_loss=after["val_loss"],
        total_parameters=measure(arch).total_parameters,
        kept=kept.tolist(),
    )


def _first_windows(data: CorpusDataModule, count: int, progress: Progress) -> Iterator[dict[str, Tensor]]:
    """Batches of ids and masks that hold the first `count` training windows."""
    starts = progress(range(0, count, data.batch_size), "scoring experts")
    for start, batch in zip(starts, data.train_dataloader(), strict=False):
        names = batch.keys() & {"input_ids", "document_ids", "stats_mask"}
        yield {name: batch[name][: count - start] for name in names}


def _choose_experts(model: CausalLM, batches: Iterator[dict[str, Tensor]], settings: PruneSettings) -> Tensor:
    """[layers, keep]: the experts that stay."""
    assert model.arch.moe is not None
    scores = score_experts(model, batches, settings.seed)
    kept = best_experts(scores[settings.score], settings.keep, model.arch.moe.router.groups)
    got_no_token = scores["tokens"].gather(1, kept) == 0
    if settings.score != "random" and got_no_token.any():
        warn("some kept experts got no token, so their choice is arbitrary. Raise --tokens, or keep fewer")
    return kept
