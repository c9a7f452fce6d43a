"""The LightningModule as the code below it sees it."""

from collections.abc import Iterator
from typing import Protocol

from lightning.pytorch import Trainer
from torch import nn

from moe_lightning.balancers.ensemble import Balancing
from moe_lightning.model.transformer import CausalLM
from moe_lightning.training.run_state import RunState
from moe_lightning.training.step_state import StepState


class ModuleParts(Protocol):
    model: CausalLM
    balancing: Balancing
    run_state: RunState
    step_state: StepState

    @property
    def trainer(self) -> Trainer: ...

    @property
    def automatic_optimization(self) -> bool: ...

    @property
    def strict_loading(self) -> bool: ...

    def finish_step(self) -> None: ...

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...
