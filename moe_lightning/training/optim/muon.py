"""Muon (Jordan et al. 2024) for matrices and stacks of them, with AdamW for all else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_lightning.devices.cards import is_before_ampere
from moe_lightning.kernels.fast_path import HasFastPaths, fast_path
from moe_lightning.kernels.muon import fast_muon
from moe_lightning.shards import local, local_rows, whole
from moe_lightning.training.optim.adamw import adamw_step, new_adamw_state
from moe_lightning.training.optim.rows import BY_ROWS, update_rows


def iteration_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    has_bfloat16 = device.type == "cuda" and not is_before_ampere(device)
    return torch.bfloat16 if has_bfloat16 else torch.promote_types(stored, torch.float32)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix of [n, out, in] towards 1, by Newton-Schulz iteration."""
    a = 3.4445
    b = -4.7750
    c = 2.0315
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b * gram + c * gram @ gram
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a * x + polynomial @ x
    return x.mT if tall else x


class MuonWithAdamW(HasFastPaths, torch.optim.Optimizer):
    """Groups with `muon=True` get Muon, each expert of a stack on its own; the others get AdamW.

    Every state tensor but `step` has its parameter's shape and sharding, which is what lets a checkpoint
    move between strategies.
    """

    backend = "auto"  # set to the model's. With "reference", this file runs as it is written

    def __init__(
        self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float, momentum: float
    ) -> None:
        super().__init__(groups, {"betas": betas, "eps": eps, "momentum": momentum, "muon": False})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch leaves a loaded `step` on the CPU, and fused AdamW needs it on its parameter's device."""
        super().load_state_dict(state_dict)
        for parameter, state in self.state.items():
            if "step" in state:
                state["step"] = state["step"].to(parameter.device)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group["muon"]:
                self._muon(group, parameters)
            elif group.get(BY_ROWS):
                for table in parameters:
                    update_rows(group, table, self.state[table])
            else:
                self._adamw(group, parameters)
        return loss

    def _adamw(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        states = []
        for parameter in parameters:
            state = self.state[parameter]
            if not state:
                state.update(new_adamw_state(parameter))
            states.append({name: local(tensor) for name, tensor in state.items()})
        weights = [local(parameter) for parameter in parameters]
        adamw_step(group, weights, [local(parameter.grad) for parameter in parameters], states)

    def orthogonal_steps(self, directions: Tensor) -> Tensor:
        """[n, out, in] -> [n, out, in]"""
        return orthogonalize(directions.to(iteration_dtype(directions.device, directions.dtype)))

    def update_matrix(self, group: dict[str, Any], parameter: Tensor) -> None:
        grad = parameter.grad
        assert grad is not None
        beta = group["momentum"]
        momentum = self.state[parameter]["momentum"]
        momentum.lerp_(grad, 1 - beta)
        direction = grad.lerp(momentum, beta)  # Nesterov momentum
        if parameter.ndim == 3:  # a shard of a stack holds whole experts
            step = self.orthogonal_steps(local(direction))
        else:
            step = self.orthogonal_steps(whole(direction)[None])[0, local_rows(parameter)]
        rows, columns = parameter.shape[-2:]
        rate = group["lr"] * max(1, rows / columns) ** 0.5
        decay = 1 - group["lr"] * group["weight_decay"]
        local(parameter).mul_(decay).add_(step, alpha=-rate)

    @fast_path(fast_muon, covers=[update_matrix, orthogonal_steps, iteration_dtype, orthogonalize])
    def update_matrices(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        for parameter in parameters:
            self.update_matrix(group, parameter)

    def _muon(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        self.update_matrices(group, parameters)
