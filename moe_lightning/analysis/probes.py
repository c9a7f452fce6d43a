"""The routes of the probe batch over training, as a run keeps them. See docs/reference/formats.md."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from moe_lightning.errors import warn
from moe_lightning.runs.atomic import replacing

FORMAT_VERSION = 2


class ProbeRoutes(NamedTuple):
    step: int
    input_ids: Tensor  # [windows, time], negative where padded
    experts: Tensor  # [layers, tokens, top_k], for the tokens that are not padding, row by row. -1: empty


class ProbeStore:
    """One file for each probe, so that a write costs the same however long the run has been."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "probe"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.safetensors"

    def steps(self) -> list[int]:
        names = (path.stem.removeprefix("step-") for path in self.folder.glob("step-*.safetensors"))
        return sorted(int(name) for name in names if name.isdecimal())

    def write(self, routes: ProbeRoutes) -> None:
        self.folder.mkdir(exist_ok=True)
        dtype = torch.int8 if routes.experts.max() < 128 else torch.int32
        tensors = {"input_ids": routes.input_ids.int(), "experts": routes.experts.to(dtype)}
        with replacing(self.path(routes.step)) as file:
            file.write(save(tensors, {"format_version": str(FORMAT_VERSION)}))

    def drop_after(self, step: int) -> None:
        """Delete the probes that were recorded after the checkpoint that a run continues from."""
        for later in self.steps():
            if later > step:
                self.path(later).unlink()

    def read(self, until: int) -> Iterator[ProbeRoutes]:
        """The probes up to that step, in order. A file that cannot be read is skipped with a warning."""
        for step in self.steps():
            if step > until:
                break
            try:
                routes = self._read_step(step)
            except (SafetensorError, OSError, ValueError) as error:
                warn(f"{self.path(step)} cannot be read, and is left out ({error})")
            else:
                yield routes

    def _read_step(self, step: int) -> ProbeRoutes:
        with safe_open(self.path(step), "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("format_version", "unknown")
            if not version.isdecimal() or int(version) > FORMAT_VERSION:
                raise ValueError(f"format version {version}; this release reads up to {FORMAT_VERSION}")
            return ProbeRoutes(step, file.get_tensor("input_ids").long(), file.get_tensor("experts").int())
