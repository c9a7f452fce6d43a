"""The most memory that this process could ever get, whatever is in use now."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from moe_lightning.errors import UserError

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


class Limit(NamedTuple):
    size: int  # in bytes
    source: str  # the words before the size in a message, such as "the GPU has"


def cgroup_values(name: str) -> Iterator[int]:
    """That file's number in this process's control group and in each above it, for cgroups 1 and 2."""
    membership = PROC / "self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents):  # a container sees its own group as the root
            path = CGROUPS / controllers / folder.relative_to("/") / name
            if not path.exists():
                continue
            text = path.read_text().strip()
            if text.isdigit():  # without a limit it is "max"
                yield int(text)


def host_limits(processes: int) -> Iterator[Limit]:
    import resource  # Windows has none

    meminfo = dict(re.findall(r"(\w+):\s+(\d+) kB", (PROC / "meminfo").read_text()))
    ram = 1024 * int(meminfo["MemTotal"])
    swap = 1024 * int(meminfo["SwapTotal"])
    each = f", for each of {processes} processes," if processes > 1 else ""
    yield Limit((ram + swap) // processes, f"this machine{each} has")
    ram = min([ram, *cgroup_values("memory.max"), *cgroup_values("memory.limit_in_bytes")])
    swap = min([swap, *cgroup_values("memory.swap.max")])
    both = min([ram + swap, *cgroup_values("memory.memsw.limit_in_bytes")])
    yield Limit(both // processes, f"the container or job{each} is limited to")
    for flag, kind in (("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA)):
        size, _ = resource.getrlimit(kind)
        if size != resource.RLIM_INFINITY:
            yield Limit(size, f"ulimit {flag} allows")


def memory_limit(device: torch.device, processes: int = 1) -> Limit | None:
    """The limit for each of `processes` on this machine. None where swap grows on demand, as on macOS."""
    if device.type == "cuda":
        return Limit(torch.cuda.get_device_properties(device).total_memory, "the GPU has")
    if device.type == "cpu" and sys.platform == "linux":
        return min(host_limits(processes), key=lambda limit: limit.size)
    return None


def require_memory(what: str, size: int, device: torch.device, cure: str, processes: int = 1) -> None:
    limit = memory_limit(device, processes)
    if limit is not None and size > limit.size:
        raise UserError(
            f"{what} needs at least {size / 2**30:,.1f} GiB, "
            f"and {limit.source} {limit.size / 2**30:,.1f} GiB. {cure}"
        )
