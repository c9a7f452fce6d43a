"""What `analyze` takes: a run, or a model of transformers. Neither loads its weights until `load`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moe_lightning.analysis.health import UNCHECKED
from moe_lightning.analysis.own_model import OwnModel
from moe_lightning.analysis.probes import ProbeRoutes, ProbeStore
from moe_lightning.analysis.results import TrainingFinding
from moe_lightning.analysis.transformers_model import TransformersModel, find_experts
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.devices.cards import usable_device
from moe_lightning.errors import UserError, require
from moe_lightning.extras import import_transformers
from moe_lightning.model.accounting import measure
from moe_lightning.pretrained.loader import ModelLoader
from moe_lightning.pretrained.tokenizers import import_tokenizer
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.folder import RunFolder
from moe_lightning.runs.loading import check_allowed, load_model
from moe_lightning.runs.run_data import SCORE_ALL_OF_IT, open_run_data

CONTEXT_LENGTH = 512  # the default for a model that was not trained here


@dataclass(frozen=True)
class LoadSettings:
    """How to run the model. Each field is a flag of `analyze`, whose --help explains it."""

    allow: Sequence[str] = ()
    device: str = "auto"
    precision: str = "auto"
    tokenizer: str | None = None
    context_length: int | None = None

    def window_length(self, default: int, longest: int | None) -> int:
        """`longest` is the most tokens that the model reads, if it has a limit."""
        if self.context_length is None:
            return default if longest is None else min(default, longest)
        require(self.context_length >= 1, "--context_length must be 1 or more")
        if longest is not None and self.context_length > longest:
            raise UserError(f"this model reads at most {longest} tokens. Lower --context_length")
        return self.context_length


class RunSubject:
    family = None
    precision = "float32"

    def __init__(self, name: str, settings: LoadSettings) -> None:
        checkpoint = Checkpoint(name)
        arch = checkpoint.arch
        if arch.moe is None:
            raise UserError(
                f"{name} is a dense model: it has no routing to analyse. "
                "Use validate for its loss, or upcycle to give it experts"
            )
        require(settings.tokenizer is None, "a run is analysed with its own tokenizer. Leave out --tokenizer")
        require(
            settings.precision in ("auto", "float32"), "a run is analysed in float32. Leave out --precision"
        )
        check_allowed(arch, settings.allow)  # counting the parameters imports its classes
        self.name = name
        self.settings = settings
        self.checkpoint = checkpoint
        self.folder = checkpoint.run_folder
        self.tokenizer = checkpoint.open_tokenizer()
        self.parameters = measure(arch).total_parameters
        self.steps = checkpoint.step
        default = arch.context_length if checkpoint.training else CONTEXT_LENGTH
        self.context_length = settings.window_length(default, arch.context_length)
        self.findings = {"causality_unchecked": UNCHECKED} if checkpoint.is_unchecked else {}
        diagnosis = checkpoint.callback_states.get("Diagnosis", {})
        self.training_findings: dict[str, TrainingFinding] = diagnosis.get("findings", {})

    def default_output(self) -> Path:
        path = self.checkpoint.path
        if self.folder is not None and path.absolute() == RunFolder(self.folder).last:
            return self.folder / "analysis.html"
        return (self.folder or path.parent) / f"analysis-{path.stem}.html"

    def open_data(self, flags: dict[str, Any]) -> CorpusDataModule:
        return open_run_data(self.checkpoint, flags, window=self.context_length)

    def probes(self) -> list[ProbeRoutes]:
        if self.folder is None:
            return []
        return list(ProbeStore(self.folder).read(until=self.steps))

    def load(self) -> OwnModel:
        model = load_model(self.checkpoint, self.settings.allow, self.settings.device)
        return OwnModel(model, self.context_length)


class TransformersSubject:
    steps = 0

    def __init__(self, name: str, settings: LoadSettings) -> None:
        require(
            not settings.allow, "no code that comes with a transformers model is ever run. Leave out --allow"
        )
        import_transformers().logging.disable_progress_bar()
        loader = ModelLoader(name)
        self.name = name
        self.loader = loader
        self.family = loader.config.model_type
        self.parameters = loader.parameters
        if not find_experts(loader.skeleton):
            raise UserError(
                f"{name} ({self.family}) has no routing that analyze can see: it is dense, or one of the "
                "few families, such as Llama 4, that call their experts in a way of their own"
            )
        self.tokenizer = import_tokenizer(loader.files, settings.tokenizer, loader.text_config)
        longest = getattr(loader.text_config, "max_position_embeddings", None)
        self.context_length = settings.window_length(CONTEXT_LENGTH, longest or None)
        self.findings: dict[str, str] = {}
        self.training_findings: dict[str, TrainingFinding] = {}
        self.device = usable_device(settings.device)
        self.precision = settings.precision
        if self.precision == "auto":
            self.precision = str(loader.best_dtype(self.device)).removeprefix("torch.")

    def default_output(self) -> Path:
        """A file in the working folder, since the model's own folder may be the Hub's cache."""
        return Path(f"analysis-{self.loader.files.folder.resolve().name}.html")

    def open_data(self, flags: dict[str, Any]) -> CorpusDataModule:
        require("source" in flags, "a transformers model brings no text to measure on. Name some: --sources")
        require("tokenizer" not in flags, "--data.tokenizer is for fit. Here it is --tokenizer")
        require(not flags.get("document_mask"), "--data.document_mask works on runs only. Import the model")
        # Without a mask, packed records would see each other.
        data = CorpusDataModule(**SCORE_ALL_OF_IT | {"loss_on": "all"} | flags | {"document_mask": False})
        data.bind(context_length=self.context_length, seed=0, tokenizer=self.tokenizer)
        data.setup("validate")
        return data

    def probes(self) -> list[ProbeRoutes]:
        return []

    def load(self) -> TransformersModel:
        model = self.loader.load(self.device, getattr(torch, self.precision))
        return TransformersModel(model, self.context_length)


Subject = RunSubject | TransformersSubject


def open_subject(name: str, settings: LoadSettings) -> Subject:
    path = Path(name).expanduser()
    # A mistyped runs/NAME has the form of a Hub name too, but its parent folder exists.
    is_on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not path.parent.exists()
    is_transformers_folder = (path / "config.json").is_file() and not RunFolder(path).last.exists()
    if is_on_hub or is_transformers_folder:
        return TransformersSubject(name, settings)
    return RunSubject(name, settings)
