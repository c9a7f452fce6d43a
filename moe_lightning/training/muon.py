"""Muon (Jordan et al. 2024) for matrices and stacks of them, with AdamW for all else."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from moe_lightning.kernels.native.muon import native_muon, suits
from moe_lightning.shards import local, local_rows, whole

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
# A Gram matrix squares the condition number. Over all five steps float32 would lose 4 digits, so it is
# formed anew after the second.
GRAM_STEPS = (2, 3)
SMALLEST_NORM = 1e-7
GRAM_ELEMENTS_PER_THREAD = 2**17  # batches of this size share their calls, and still stay near the cache


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix of [n, out, in] towards 1."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=SMALLEST_NORM)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def gram_steps(gram: Tensor, steps: int, normalize: bool) -> Tensor:
    """From `x @ x.mT`, the square `q` for which `q @ x` is x after that many steps of `orthogonalize`.

    Each step multiplies x by a polynomial of its Gram matrix, so the steps can run on that matrix alone
    without touching the long side of x.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    if normalize:
        squared_norm = gram.diagonal(dim1=1, dim2=2).sum(-1).clamp_(min=SMALLEST_NORM**2)[:, None, None]
        gram = gram / squared_norm
    q = gram  # replaced by the first factor
    for step in range(steps):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        q = torch.bmm(factor, q) if step else factor
        if step < steps - 1:
            gram = torch.bmm(torch.bmm(factor, gram), factor)
    return q.mul_(squared_norm.rsqrt_()) if normalize else q


class Update(NamedTuple):
    """weights = decay * weights - rate * orthogonalize(direction)[:, rows]"""

    weights: Tensor  # [n, rows of this process, in]
    direction: Tensor  # [n, out, in]
    rows: slice
    decay: float
    rate: float

    @property
    def tall(self) -> bool:
        return self.direction.shape[1] > self.direction.shape[2]

    @property
    def gram_is_cheaper(self) -> bool:
        short, long = sorted(self.direction.shape[1:])
        return self.weights.is_cpu and self.weights.dtype.itemsize >= 4 and 2 * long > 3 * short

    def apply_directly(self) -> None:
        dtype = torch.promote_types(self.direction.dtype, torch.float32)
        step = orthogonalize(self.direction.to(torch.bfloat16 if self.direction.is_cuda else dtype))
        self.weights.mul_(self.decay).add_(step[:, self.rows], alpha=-self.rate)


def apply_through_grams(updates: list[Update]) -> None:
    """Their short sides are equal, so all go through the iteration as one batch."""
    directions = [u.direction for u in updates]
    for last, steps in zip((False, True), GRAM_STEPS, strict=True):
        wide = [x.mT if u.tall else x for u, x in zip(updates, directions, strict=True)]
        factors = gram_steps(torch.cat([torch.bmm(x, x.mT) for x in wide]), steps, normalize=not last)
        for i, (u, q) in enumerate(zip(updates, factors.split([len(x) for x in wide]), strict=True)):
            left, right = (directions[i], q) if u.tall else (q, directions[i])
            if last:
                u.weights.baddbmm_(left[:, u.rows], right, beta=u.decay, alpha=-u.rate)
            else:
                directions[i] = torch.bmm(left, right)


class Muon(torch.optim.Optimizer):
    """Groups with `muon=True` get Muon, each expert of a stack on its own; the others get AdamW.

    Every state tensor but `step` has its parameter's shape and sharding, which is what lets a checkpoint
    move between strategies.
    """

    def __init__(
        self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float, momentum: float
    ) -> None:
        super().__init__(groups, {"betas": betas, "eps": eps, "momentum": momentum, "muon": False})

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

    def _muon(self, group: dict[str, Any], parameters: list[Any]) -> None:
        beta, decay = group["momentum"], 1 - group["lr"] * group["weight_decay"]
        native: list[tuple[Tensor, Tensor, Tensor, float]] = []
        waiting: dict[int, list[Update]] = {}
        for p in parameters:
            if not self.state[p]:
                self.state[p]["momentum"] = torch.zeros_like(p)
            momentum = self.state[p]["momentum"]
            rate = group["lr"] * max(1, p.shape[-2] / p.shape[-1]) ** 0.5
            if suits(p, p.grad, momentum):
                native.append((p, p.grad, momentum, rate))
                continue
            direction = p.grad.lerp(momentum.lerp_(p.grad, 1 - beta), beta)  # Nesterov
            if p.ndim == 3:  # a shard of a stack is whole experts
                update = Update(local(p), local(direction), slice(None), decay, rate)
            else:
                update = Update(local(p)[None], whole(direction)[None], local_rows(p), decay, rate)
            if not update.gram_is_cheaper:
                update.apply_directly()
                continue
            side = min(p.shape[-2:])
            waiting.setdefault(side, []).append(update)
            elements = sum(len(u.direction) for u in waiting[side]) * side**2
            if elements >= GRAM_ELEMENTS_PER_THREAD * torch.get_num_threads():
                apply_through_grams(waiting.pop(side))
        for updates in waiting.values():
            apply_through_grams(updates)
        if native:
            native_muon(native, beta, decay)
