"""What `analyze` takes: a run, or a model of transformers. Neither loads its weights until `load`."""

from typing import Any, Protocol

from moe_lightning.analysis.probes import ProbeRoutes
from moe_lightning.analysis.routed_model import RoutedModel
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.tokenize.tokenizers import Tokenizer


class Subject(Protocol):
    family: Any
    steps: int
    precision: str
    parameters: int
    tokenizer: Tokenizer
    findings: dict[str, str]
    training_findings: dict[str, Any]

    def open_data(self, flags: dict[str, Any]) -> CorpusDataModule: ...

    def probes(self) -> list[ProbeRoutes]: ...

    def load(self) -> RoutedModel: ...
