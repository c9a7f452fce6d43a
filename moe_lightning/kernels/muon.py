"""Muon's update for many matrices at once.

On a CPU, iterating on the Gram matrix saves most of the products. On a GPU, matrices of one shape go through
the iteration as one batch, which saves most of the launches.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_lightning.kernels.interfaces import Muon
from moe_lightning.kernels.native import muon as native
from moe_lightning.shards import local, local_rows, sharded_like, whole

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# A Gram matrix squares the condition number. Over all five steps float32 would lose 4 digits, so it is
# formed anew after the second.
FIRST_STEPS = 2
LAST_STEPS = 3
SMALLEST_NORM = 1e-7
GRAM_ELEMENTS_PER_THREAD = 2**17  # a batch of this size needs few calls, and still nearly fits the cache
# The weights that are updated together, which bounds the memory of their temporary copies. A larger parameter
# goes alone. This many keep a GPU busy for longer than their launches take, and on a CPU few fit the cache.
ELEMENTS_AT_ONCE = 2**24
ELEMENTS_AT_ONCE_ON_A_CPU = 2**18


def gram_steps(gram: Tensor, steps: int, normalize: bool) -> Tensor:
    """Given `x @ x.mT`, return the square `q` for which `q @ x` is x after `steps` steps of `orthogonalize`.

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
        q = factor if step == 0 else torch.bmm(factor, q)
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

    def factors(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """The left and right factors of the product that applies `q` to the direction's short side."""
        return (self.direction, q) if self.tall else (q, self.direction)


def batched_gram_steps(updates: list[Update], steps: int, normalize: bool) -> Sequence[Tensor]:
    """`gram_steps` for each update. Their short sides are equal, so all go through it as one batch."""
    wide = [update.direction.mT if update.tall else update.direction for update in updates]
    grams = torch.cat([torch.bmm(x, x.mT) for x in wide])
    return gram_steps(grams, steps, normalize).split([len(x) for x in wide])


def apply_through_grams(updates: list[Update]) -> None:
    halfway = []
    for update, q in zip(updates, batched_gram_steps(updates, FIRST_STEPS, normalize=True), strict=True):
        halfway.append(update._replace(direction=torch.bmm(*update.factors(q))))
    for update, q in zip(halfway, batched_gram_steps(halfway, LAST_STEPS, normalize=False), strict=True):
        left, right = update.factors(q)
        update.weights.baddbmm_(left[:, update.rows], right, beta=update.decay, alpha=-update.rate)


def gains_from_grams(parameter: Tensor) -> bool:
    """A nearly square matrix saves no products, and fewer than 32 bits would lose too many digits."""
    short, long = sorted(parameter.shape[-2:])
    return parameter.is_cpu and parameter.dtype.itemsize >= 4 and 2 * long > 3 * short


def rate_of(group: dict[str, Any], parameter: Tensor) -> float:
    rows, columns = parameter.shape[-2:]
    return float(group["lr"] * max(1, rows / columns) ** 0.5)


def batch_key(parameter: Tensor) -> tuple[torch.Size, str, str]:
    """Matrices and stacks with equal keys can be joined into one stack."""
    return parameter.shape[-2:], str(parameter.dtype), str(parameter.device)


def portions(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Lists of bounded size, ordered by `batch_key`. They are the same in every process of a sharded run."""
    portion: list[Tensor] = []
    elements = 0
    for parameter in sorted(parameters, key=batch_key):
        limit = ELEMENTS_AT_ONCE_ON_A_CPU if parameter.is_cpu else ELEMENTS_AT_ONCE
        if portion and elements + parameter.numel() > limit:
            yield portion
            portion = []
            elements = 0
        portion.append(parameter)
        elements += parameter.numel()
    if portion:
        yield portion


def steps_of_one_shape(optimizer: Muon, parameters: list[Tensor], directions: list[Tensor]) -> list[Tensor]:
    """Orthogonalize the directions as one batch. They and the steps have this process's rows only."""
    stacks = []
    for parameter, direction in zip(parameters, directions, strict=True):
        if parameter.ndim == 3:  # a shard of a stack holds whole experts
            stacks.append(direction)
        else:
            stacks.append(whole(sharded_like(parameter, direction))[None])
    batch = stacks[0] if len(stacks) == 1 else torch.cat(stacks)
    orthogonal = optimizer.orthogonal_steps(batch)
    # A foreach operator is one launch only if its tensors agree in dtype and strides.
    orthogonal = orthogonal.to(batch.dtype, memory_format=torch.contiguous_format).contiguous()
    steps = orthogonal.split([len(stack) for stack in stacks])
    return [
        step if parameter.ndim == 3 else step[0, local_rows(parameter)]
        for parameter, step in zip(parameters, steps, strict=True)
    ]


def update_together(optimizer: Muon, group: dict[str, Any], parameters: list[Tensor]) -> None:
    """`update_matrix` for each of the parameters, which are ordered by `batch_key`."""
    beta = group["momentum"]
    grads = [local(parameter.grad) for parameter in parameters]
    momenta = [local(optimizer.state[parameter]["momentum"]) for parameter in parameters]
    torch._foreach_lerp_(momenta, grads, 1 - beta)
    directions = dict(zip(parameters, torch._foreach_lerp(grads, momenta, beta), strict=True))
    steps = []
    for _, members in groupby(parameters, key=batch_key):
        alike = list(members)
        steps += steps_of_one_shape(optimizer, alike, [directions.pop(parameter) for parameter in alike])
    torch._foreach_mul_(steps, [rate_of(group, parameter) for parameter in parameters])
    weights = [local(parameter) for parameter in parameters]
    torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
    torch._foreach_sub_(weights, steps)


def fast_muon(optimizer: Muon, group: dict[str, Any], parameters: list[Tensor]) -> None:
    beta = group["momentum"]
    decay = 1 - group["lr"] * group["weight_decay"]
    for_native_kernel: list[native.Parameter] = []
    without_grams: list[Tensor] = []
    batches: dict[int, list[Update]] = {}  # by the matrices' short side
    for parameter in parameters:
        grad = parameter.grad
        assert grad is not None
        momentum = optimizer.state[parameter]["momentum"]
        rate = rate_of(group, parameter)
        if native.supports(parameter, grad, momentum):
            for_native_kernel.append(native.Parameter(parameter, grad, momentum, rate))
            continue
        if not gains_from_grams(parameter):
            without_grams.append(parameter)
            continue

        momentum.lerp_(grad, 1 - beta)
        direction = grad.lerp(momentum, beta)
        if parameter.ndim == 3:
            update = Update(local(parameter), local(direction), slice(None), decay, rate)
        else:
            update = Update(
                local(parameter)[None], whole(direction)[None], local_rows(parameter), decay, rate
            )
        side = min(parameter.shape[-2:])
        batches.setdefault(side, []).append(update)
        matrices = sum(len(waiting.direction) for waiting in batches[side])
        if matrices * side**2 >= GRAM_ELEMENTS_PER_THREAD * torch.get_num_threads():
            apply_through_grams(batches.pop(side))
    for updates in batches.values():
        apply_through_grams(updates)
    for portion in portions(without_grams):
        update_together(optimizer, group, portion)
    if for_native_kernel:
        native.native_muon(for_native_kernel, beta, decay)
