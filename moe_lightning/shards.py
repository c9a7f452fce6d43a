"""A tensor's part in this process. Whatever this package shards, it shards by rows."""

import math
import sys
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    # Importing DTensor takes a second, and no DTensor can exist until something else has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This process's rows, which share the tensor's storage. A plain tensor is returned as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """All rows. Every process that holds a part must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def sharded_like(tensor: Any, rows: Tensor) -> Tensor:
    """The reverse of `local`: a tensor that is sharded as `tensor` is, and has `rows` in this process."""
    if not is_sharded(tensor):
        return rows
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        rows, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )


def local_rows(tensor: Any) -> slice:
    """Where this process's rows lie in the whole."""
    rows = tensor.shape[0]
    if not is_sharded(tensor):
        return slice(0, rows)
    mesh = tensor.device_mesh
    (dim,) = (dim for dim, placement in enumerate(tensor.placements) if placement.is_shard())
    chunk = math.ceil(rows / mesh.size(dim))
    start = min(rows, chunk * mesh.get_local_rank(dim))
    return slice(start, min(rows, start + chunk))


def is_first_copy(tensor: Any) -> bool:
    """Of the processes that hold these same rows of a sharded tensor, true in exactly one."""
    mesh = tensor.device_mesh
    replicated_dims = [dim for dim, placement in enumerate(tensor.placements) if not placement.is_shard()]
    return all(mesh.get_local_rank(dim) == 0 for dim in replicated_dims)
