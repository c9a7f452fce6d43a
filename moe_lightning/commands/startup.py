"""Imports a verb quickly. Imports are nearly all of the wait before a run's first step."""

import atexit
import gc
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# Lightning imports torchmetrics, which imports these for its text and audio metrics: a third of the wait.
UNUSED_BY_TRAINING = {"transformers": ("AutoModel", "AutoTokenizer"), "scipy.signal": ("hamming",)}
USE_TORCHMETRICS = ("fit", "validate", "describe", "compare", "analyze")


class _Deferred:
    """Stands for `module.name`, and imports it if a user's own code turns out to use such a metric."""

    def __init__(self, module: str, name: str) -> None:
        self._home = module, name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(getattr(import_module(self._home[0]), self._home[1]), attribute)


def import_torchmetrics() -> None:
    placed = [name for name in UNUSED_BY_TRAINING if name not in sys.modules and find_spec(name)]
    for name in placed:
        stand_in = sys.modules[name] = ModuleType(name)
        vars(stand_in).update(
            {attribute: _Deferred(name, attribute) for attribute in UNUSED_BY_TRAINING[name]}
        )
    try:
        import_module("torchmetrics")
    finally:
        for name in placed:
            del sys.modules[name]


def import_verb(verb: str) -> ModuleType:
    name = f"moe_lightning.commands.{'import_' if verb == 'import' else verb}"
    if "torch" in sys.modules:
        return import_module(name)
    gc.disable()  # imports make a million objects and free none, so collecting among them is wasted
    try:
        if verb in USE_TORCHMETRICS:
            import_module("torch")
            import_torchmetrics()
        return import_module(name)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # extension modules complain of objects that outlive them
        gc.enable()
