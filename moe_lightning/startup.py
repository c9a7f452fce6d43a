"""Shortens the imports with which a process of ours begins. A program that imports us is left as it is."""

import atexit
import gc
import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

# All that Lightning and we take from torchmetrics, by the submodule that defines it.
TORCHMETRICS_IN_USE = {"__version__": "__about__", "Metric": "metric", "MetricCollection": "collections"}


@contextmanager
def first_imports() -> Iterator[None]:
    """Put this around the first import of torch and Lightning.

    They make millions of objects that live until the process ends. The garbage collector is kept from
    searching those, while they are made and until the end.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    defer_torchmetrics()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton reports its own objects as leaked


def defer_torchmetrics() -> None:
    """Put off running torchmetrics/__init__.py until something asks for a name that we do not use.

    That file imports every metric, and with them transformers and most of SciPy. importlib's LazyLoader
    cannot do this, since it loads a module as soon as any name is asked for.
    """
    if "torchmetrics" in sys.modules:
        return
    spec = importlib.util.find_spec("torchmetrics")
    if spec is None or spec.loader is None:
        return
    loader = spec.loader
    package = importlib.util.module_from_spec(spec)

    def find(name: str) -> Any:
        if name in TORCHMETRICS_IN_USE:
            with suppress(ImportError):  # another release may be laid out otherwise
                import_module("torchmetrics.utilities")  # its circle of imports must be entered here
                return getattr(import_module(f"torchmetrics.{TORCHMETRICS_IN_USE[name]}"), name)
        elif name.startswith("_") and name != "__all__":  # some code asks every module for such names
            raise AttributeError(f"module 'torchmetrics' has no attribute {name!r}")
        vars(package).pop("__getattr__", None)
        loader.exec_module(package)
        return getattr(package, name)

    vars(package).update(__getattr__=find, _logger=logging.getLogger("torchmetrics"))
    sys.modules["torchmetrics"] = package
