"""Lets a Trainer's `ckpt_path` name a run folder, or a checkpoint in shards."""

from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.plugins import TorchCheckpointIO

from moe_lightning.runs.checkpoint.files import find_checkpoint, read_contents


class RunCheckpointIO(TorchCheckpointIO):
    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if Path(path).is_dir():
            contents = read_contents(find_checkpoint(path))
        else:
            contents = super().load_checkpoint(path, *args, **kwargs)
        # Lightning reads this key before our hook runs, and a checkpoint that it did not gather has none.
        return {"pytorch-lightning_version": lightning.__version__, **contents}
