"""A finished run's loss on each token that its validation scored."""

import math
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from moe_lightning.config.run_config import RunConfig
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.errors import require
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.atomic import replacing
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.loading import load_model
from moe_lightning.study.why.token_kinds import Batch, first_batches
from moe_lightning.training.fitting.setup import RunSetup

CACHE = "token_losses.npz"
HALF_TYPES = {"bf16": torch.bfloat16, "16": torch.float16}  # by the start of trainer.precision
# How far the mean may be from the run's own figure, in nats. Other kernels round 16-bit numbers otherwise.
TOLERANCE = 1e-4
HALF_TOLERANCE = 5e-3


def open_data(config: RunConfig) -> CorpusDataModule:
    """The data that this config trains on, also if its DataModule is a subclass of the user's."""
    setup = RunSetup.from_config(config)
    setup.open_data()
    data = setup.datamodule
    assert isinstance(data, CorpusDataModule)  # a study takes no other
    data.num_workers = 0
    return data


def token_losses(run: PlannedRun, data: CorpusDataModule, ids: np.ndarray) -> np.ndarray:
    """The final checkpoint's loss on each of `ids`. Their mean is the run's loss, or they are refused."""
    summary = run.summary
    assert summary is not None
    require(
        summary["val_tokens"] == len(ids),
        f"{run.path} was scored on {summary['val_tokens']:,} tokens, and its data now gives {len(ids):,}",
    )
    file = run.path / CACHE
    losses = read_cache(file, ids, summary["val_loss"])
    if losses is None:
        losses = compute_losses(run, summary, first_batches(data.val_dataloader(), len(ids)))
        with replacing(file) as cache:
            np.savez(cache, losses=losses, ids=ids, val_loss=summary["val_loss"])
    return losses


def read_cache(file: Path, ids: np.ndarray, val_loss: float) -> np.ndarray | None:
    """None if there is none, or if it is damaged, or of other tokens or weights."""
    unreadable = suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile)
    with unreadable, file.open("rb") as stream, np.load(stream, allow_pickle=False) as cache:
        if cache["val_loss"] == val_loss and np.array_equal(cache["ids"], ids):
            return cache["losses"]
    return None


def compute_losses(run: PlannedRun, summary: dict[str, Any], batches: Iterable[Batch]) -> np.ndarray:
    config = run.config
    # The study's own settings name these classes, so they are imported already.
    allow = list(config.arch.own_classes)
    if config.module_class is not None:
        allow.append(config.module_class.class_path)
    device = "cpu" if config.trainer.accelerator == "cpu" else "auto"
    model = load_model(Checkpoint(run.path), allow, device, config.model.backend)

    bits, _, mode = str(run.read_record().config.trainer.precision).partition("-")
    half_type = HALF_TYPES.get(bits)
    if half_type is not None and mode == "true":
        model.to(half_type)
    device_type = model.token_embedding.weight.device.type
    with torch.autocast(device_type, half_type, enabled=half_type is not None and mode == "mixed"):
        losses = np.concatenate([losses_in(model, batch) for batch in batches])

    mean = losses.mean(dtype=np.float64)
    require(
        math.isclose(mean, summary["val_loss"], abs_tol=TOLERANCE if half_type is None else HALF_TOLERANCE),
        f"the last checkpoint of {run.path} scores {mean:.4f}, and the run reported "
        f"{summary['val_loss']:.4f}. A module or a callback of yours may validate in a way of its own",
    )
    return losses


@torch.no_grad()
def losses_in(model: CausalLM, batch: Batch) -> np.ndarray:
    device = model.token_embedding.weight.device
    batch = {key: value.to(device) for key, value in batch.items()}
    targets = batch["targets"]
    output = model(
        batch["input_ids"],
        batch.get("attention_mask"),
        stats_mask=batch.get("stats_mask", targets >= 0),
        document_ids=batch.get("document_ids"),
        targets=targets,
        reduction="none",
    )
    return output.loss[targets >= 0].float().cpu().numpy()
