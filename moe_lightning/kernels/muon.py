"""Muon's update on a CPU, where iterating on the Gram matrix saves most of the products."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_lightning.kernels.interfaces import Muon
from moe_lightning.kernels.native import muon as native
from moe_lightning.shards import local, local_rows, whole

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# A Gram matrix squares the condition number. Over all five steps float32 would lose 4 digits, so it is
# formed anew after the second.
GRAM_STEPS = (2, 3)
SMALLEST_NORM = 1e-7
GRAM_ELEMENTS_PER_THREAD = 2**17  # batches of this size share their calls, and still stay near the cache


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


def fast_muon(optimizer: Muon, group: dict[str, Any], parameters: list[Tensor]) -> None:
    beta, decay = group["momentum"], 1 - group["lr"] * group["weight_decay"]
    compiled: list[tuple[Tensor, Tensor, Tensor, float]] = []
    waiting: dict[int, list[Update]] = {}
    for p in parameters:
        grad, momentum, (short, long) = p.grad, optimizer.state[p]["momentum"], sorted(p.shape[-2:])
        assert grad is not None
        rate = group["lr"] * max(1, p.shape[-2] / p.shape[-1]) ** 0.5
        if native.supports(p, grad, momentum):
            compiled.append((p, grad, momentum, rate))
            continue
        if not (p.is_cpu and p.dtype.itemsize >= 4 and 2 * long > 3 * short):
            optimizer.update_matrix(group, p)
            continue
        direction = grad.lerp(momentum.lerp_(grad, 1 - beta), beta)
        if p.ndim == 3:
            update = Update(local(p), local(direction), slice(None), decay, rate)
        else:
            update = Update(local(p)[None], whole(direction)[None], local_rows(p), decay, rate)
        waiting.setdefault(short, []).append(update)
        elements = sum(len(u.direction) for u in waiting[short]) * short**2
        if elements >= GRAM_ELEMENTS_PER_THREAD * torch.get_num_threads():
            apply_through_grams(waiting.pop(short))
    for updates in waiting.values():
        apply_through_grams(updates)
    if compiled:
        native.native_muon(compiled, beta, decay)
