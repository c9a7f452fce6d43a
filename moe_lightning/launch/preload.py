"""The fork server imports this, so that no run has to wait for imports. Nothing else may import it."""

from importlib import import_module

from moe_lightning.startup import first_imports

with first_imports():
    import_module("moe_lightning.launch.worker")
    import_module("torch.utils.tensorboard")  # a run imports this only when it first logs
