"""Muon (Jordan et al. 2024) for matrices and stacks of them, with AdamW for all else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from moe_lightning.devices.cards import is_before_ampere
from moe_lightning.kernels.fast_path import HasFastPaths, fast_path
from moe_lightning.kernels.muon import fast_muon
from moe_lightning.shards import local, local_rows, whole


def iteration_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    has_bfloat16 = device.type == "cuda" and not is_before_ampere(device)
    return torch.bfloat16 if has_bfloat16 else torch.promote_types(stored, torch.float32)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix of [n, out, in] towards 1, by Newton-Schulz iteration."""
    a, b, c = 3.4445, -4.7750, 2.0315
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class MuonWithAdamW(HasFastPaths, torch.optim.Optimizer):
    """Groups with `muon=True` get Muon, each expert of a stack on its own; the others get AdamW.

    Every state tensor but `step` has its parameter's shape and sharding, which is what lets a checkpoint
    move between strategies.
    """

    backend = "auto"  # as the model's: "reference" runs this file as it is written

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
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            (self._muon if group["muon"] else self._adamw)(group, parameters)
        return loss

    def _adamw(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        for p in parameters:
            if not self.state[p]:
                step = torch.zeros((), dtype=torch.float32, device=p.device)
                self.state[p].update(step=step, exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
        adamw(
            [local(p) for p in parameters],
            [local(p.grad) for p in parameters],
            [local(self.state[p]["exp_avg"]) for p in parameters],
            [local(self.state[p]["exp_avg_sq"]) for p in parameters],
            [],
            [self.state[p]["step"] for p in parameters],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def update_matrix(self, group: dict[str, Any], p: Tensor) -> None:
        assert p.grad is not None
        beta, momentum = group["momentum"], self.state[p]["momentum"]
        direction = p.grad.lerp(momentum.lerp_(p.grad, 1 - beta), beta)  # Nesterov
        direction = direction.to(iteration_dtype(p.device, p.dtype))
        if p.ndim == 3:  # a shard of a stack is whole experts
            step = orthogonalize(local(direction))
        else:
            step = orthogonalize(whole(direction)[None])[0, local_rows(p)]
        rate = group["lr"] * max(1, p.shape[-2] / p.shape[-1]) ** 0.5
        local(p).mul_(1 - group["lr"] * group["weight_decay"]).add_(step, alpha=-rate)

    @fast_path(fast_muon, covers=[update_matrix, iteration_dtype, orthogonalize])
    def update_matrices(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        for p in parameters:
            self.update_matrix(group, p)

    def _muon(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        for p in parameters:
            if not self.state[p]:
                self.state[p]["momentum"] = torch.zeros_like(p)
        self.update_matrices(group, parameters)
