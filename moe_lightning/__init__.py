"""A lab bench for Mixture-of-Experts language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moe_lightning.version import __version__ as __version__

# Resolved on first use, so that `python -m moe_lightning --help` does not wait for torch.
_HOMES = {
    "Architecture": "model.architecture",
    "MoEConfig": "model.architecture",
    "CausalLM": "model.transformer",
    "Attention": "model.attention",
    "BatchContext": "model.context",
    "Block": "model.block",
    "Embedding": "model.embedding",
    "Experts": "model.feedforward",
    "Head": "model.head",
    "LookupConfig": "model.part_settings",
    "PartsConfig": "model.part_settings",
    "MoELayer": "model.moe",
    "Router": "model.routers",
    "HashRouter": "model.routers",
    "Routing": "model.routing",
    "generate": "model.generation",
    "Balancer": "balancers.base",
    "Balancing": "balancers.ensemble",
    "CorpusDataModule": "data.datamodule",
    "LanguageModelModule": "training.module",
    "load": "runs.loading",
    "save": "runs.derived",
    "fit": "training.fitting.fit",
    "compare": "study.api",
    "OptimConfig": "config.optim",
    "SafeCheckpoints": "training.callbacks.checkpoints",
    "Dashboard": "training.callbacks.dashboard",
    "Diagnosis": "training.callbacks.diagnosis",
    "Probe": "training.callbacks.probe",
    "UserError": "errors",
}
__all__ = [
    "Architecture",
    "Attention",
    "Balancer",
    "Balancing",
    "BatchContext",
    "Block",
    "CausalLM",
    "CorpusDataModule",
    "Dashboard",
    "Diagnosis",
    "Embedding",
    "Experts",
    "HashRouter",
    "Head",
    "LanguageModelModule",
    "LookupConfig",
    "MoEConfig",
    "MoELayer",
    "OptimConfig",
    "PartsConfig",
    "Probe",
    "Router",
    "Routing",
    "SafeCheckpoints",
    "UserError",
    "compare",
    "fit",
    "generate",
    "load",
    "save",
]

if TYPE_CHECKING:
    from moe_lightning.balancers.base import Balancer
    from moe_lightning.balancers.ensemble import Balancing
    from moe_lightning.config.optim import OptimConfig
    from moe_lightning.data.datamodule import CorpusDataModule
    from moe_lightning.errors import UserError
    from moe_lightning.model.architecture import Architecture, MoEConfig
    from moe_lightning.model.attention import Attention
    from moe_lightning.model.block import Block
    from moe_lightning.model.context import BatchContext
    from moe_lightning.model.embedding import Embedding
    from moe_lightning.model.feedforward import Experts
    from moe_lightning.model.generation import generate
    from moe_lightning.model.head import Head
    from moe_lightning.model.moe import MoELayer
    from moe_lightning.model.part_settings import LookupConfig, PartsConfig
    from moe_lightning.model.routers import HashRouter, Router
    from moe_lightning.model.routing import Routing
    from moe_lightning.model.transformer import CausalLM
    from moe_lightning.runs.derived import save
    from moe_lightning.runs.loading import load
    from moe_lightning.study.api import compare
    from moe_lightning.training.callbacks.checkpoints import SafeCheckpoints
    from moe_lightning.training.callbacks.dashboard import Dashboard
    from moe_lightning.training.callbacks.diagnosis import Diagnosis
    from moe_lightning.training.callbacks.probe import Probe
    from moe_lightning.training.fitting.fit import fit
    from moe_lightning.training.module import LanguageModelModule


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
