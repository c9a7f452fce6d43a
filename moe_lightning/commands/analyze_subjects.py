"""What `analyze` takes: a run, or a model of transformers. Neither loads its weights until `load`."""

import re
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace

from moe_lightning.analysis.health import UNCHECKED
from moe_lightning.analysis.own_model import OwnModel
from moe_lightning.analysis.probes import ProbeRoutes, ProbeStore
from moe_lightning.analysis.transformers_model import TransformersModel, find_experts
from moe_lightning.commands.run_data import ASSIGNED_FOR_OTHER_DATA, open_run_data
from moe_lightning.convert.extra import import_transformers
from moe_lightning.convert.published import Published
from moe_lightning.convert.tokenizers import import_tokenizer
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.devices.cards import usable_device
from moe_lightning.errors import UserError, require
from moe_lightning.model.accounting import measure
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.folder import RunFolder
from moe_lightning.runs.loading import load_model

CONTEXT_LENGTH = 512


def window_length(given: int | None, default: int, longest: int | None) -> int:
    if given is None:
        return min(default, longest or default)
    require(given >= 1, "--context_length must be 1 or more")
    require(given <= (longest or given), f"this model reads at most {longest} tokens. Lower --context_length")
    return given


class RunSubject:
    family, precision = None, "float32"

    def __init__(self, args: Namespace) -> None:
        self.args, self.checkpoint = args, Checkpoint(args.run)
        checkpoint, arch = self.checkpoint, self.checkpoint.arch
        if arch.moe is None:
            raise UserError(
                f"{args.run} is a dense model: it has no routing to analyse. "
                "Use validate for its loss, or upcycle to give it experts"
            )
        require(args.tokenizer is None, "a run is analysed with its own tokenizer. Leave out --tokenizer")
        require(args.precision in ("auto", "float32"), "a run is analysed in float32. Leave out --precision")
        self.tokenizer = checkpoint.open_tokenizer()
        self.parameters, self.steps = measure(arch).total_parameters, checkpoint.step
        default = arch.context_length if checkpoint.training else CONTEXT_LENGTH
        self.context_length = window_length(args.context_length, default, arch.context_length)
        self.findings = {"causality_unchecked": UNCHECKED} if checkpoint.is_unchecked else {}
        self.training_findings = checkpoint.callback_states.get("Diagnosis", {}).get("findings", {})
        self.folder = checkpoint.run_folder

    def default_output(self) -> Path:
        path = self.checkpoint.path
        if self.folder is not None and path.absolute() == RunFolder(self.folder).last:
            return self.folder / "analysis.html"
        return (self.folder or path.parent) / f"analysis-{path.stem}.html"

    def open_data(self, flags: dict[str, Any]) -> CorpusDataModule:
        return open_run_data(self.checkpoint, flags, window=self.context_length)

    def probes(self) -> list[ProbeRoutes]:
        return list(ProbeStore(self.folder).read(until=self.steps)) if self.folder else []

    def load(self) -> OwnModel:
        return OwnModel(load_model(self.checkpoint, self.args.allow, self.args.device), self.context_length)


class TransformersSubject:
    steps = 0

    def __init__(self, args: Namespace) -> None:
        require(not args.allow, "no code that comes with a transformers model is ever run. Leave out --allow")
        import_transformers().logging.disable_progress_bar()
        self.published = published = Published(args.run)
        self.family, self.parameters = published.config.model_type, published.parameters
        if not find_experts(published.skeleton):
            raise UserError(
                f"{args.run} ({self.family}) has no routing that analyze can see: it is dense, or one of the "
                "few families, such as Llama 4, that call their experts in a way of their own"
            )
        self.tokenizer = import_tokenizer(published.files, args.tokenizer, published.text_config.vocab_size)
        longest = getattr(published.text_config, "max_position_embeddings", None)
        self.context_length = window_length(args.context_length, CONTEXT_LENGTH, longest)
        self.findings: dict[str, str] = {}
        self.training_findings: dict[str, Any] = {}
        self.device = usable_device(args.device)
        best = str(published.best_dtype(self.device)).removeprefix("torch.")
        self.precision = best if args.precision == "auto" else args.precision

    def default_output(self) -> Path:
        """Not in the model's folder, which may be the Hub's cache."""
        return Path(f"analysis-{self.published.files.folder.resolve().name}.html")

    def open_data(self, flags: dict[str, Any]) -> CorpusDataModule:
        require("source" in flags, "a transformers model brings no text to measure on. Name some: --sources")
        require("tokenizer" not in flags, "--data.tokenizer is for fit. Here it is --tokenizer")
        require(not flags.get("document_mask"), "--data.document_mask works on runs only. Import the model")
        data = CorpusDataModule(**ASSIGNED_FOR_OTHER_DATA | flags)
        data.bind(context_length=self.context_length, seed=0, tokenizer=self.tokenizer)
        data.setup("validate")
        return data

    def probes(self) -> list[ProbeRoutes]:
        return []

    def load(self) -> TransformersModel:
        model = self.published.load(self.device, getattr(torch, self.precision))
        return TransformersModel(model, self.context_length)


Subject = RunSubject | TransformersSubject


def open_subject(args: Namespace) -> Subject:
    path = Path(args.run).expanduser()
    # A mistyped runs/NAME has the form of a Hub name too.
    is_on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", args.run) and not path.parent.exists()
    is_folder = (path / "config.json").is_file() and not RunFolder(path).last.exists()
    return TransformersSubject(args) if is_on_hub or is_folder else RunSubject(args)
