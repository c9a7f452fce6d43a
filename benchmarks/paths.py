"""What each CPU path saves: the time of a step, or of decoding, with the next simpler path in its place.

python benchmarks/paths.py [WORD ...]      # only the paths whose names have one of the words

It measures the process's CPU time on one thread, and the two variants take turns.
"""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import torch

from moe_lightning.bench.cases import Case
from moe_lightning.bench.contenders import Ours, build
from moe_lightning.bench.timing import peak_bytes
from moe_lightning.bench.workloads import Decode, Step
from moe_lightning.config.optim import OptimConfig
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.kernels.grouped import grouped_mm_experts
from moe_lightning.kernels.native import library
from moe_lightning.model.architecture import Architecture

SHAPES = {  # and their qk_norm
    "64,128,8,2,2,216,32,128": "head",
    "256,128,64,8,2,8192,8,256": None,
    "64,128,8,2,1,2048,16,128": "head",
}
TURNS = 5


class KernelPath(NamedTuple):
    name: str
    compiled: bool  # whether the compiled kernels are there
    work: str  # adamw or muon, for a step, or decode
    function: str  # what to replace in order to turn the path off, under moe_lightning.kernels
    replacement: object = lambda *_: False


def declines(*_: object) -> object:
    return NotImplemented


PATHS = [
    KernelPath("compiled experts", True, "adamw", "native.experts.supports"),
    KernelPath("compiled attention", True, "adamw", "native.attention.supports"),
    KernelPath("compiled RMSNorm", True, "adamw", "paths.applies"),
    KernelPath("compiled head", True, "adamw", "native.head.supports"),
    KernelPath("compiled Muon", True, "muon", "native.muon.supports"),
    KernelPath("compiled experts, one token", True, "decode", "native.experts.supports"),
    KernelPath("compiled attention, one token", True, "decode", "native.attention.supports_step"),
    KernelPath("loss in chunks", True, "adamw", "paths.chunk_tokens", lambda weight: sys.maxsize),
    KernelPath("sorted rows", False, "adamw", "paths.run_experts", declines),
    KernelPath("experts, one token", False, "decode", "grouped.lone_token_experts", grouped_mm_experts),
]


def seconds(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def ratios_without(path: KernelPath, shape: str) -> str:
    """The time and the peak memory without the path, each divided by that with it."""
    optim = OptimConfig("muon" if path.work == "muon" else "adamw")
    case = Case(Architecture(), 1, torch.device("cpu"), optim=optim).with_shape(shape)
    model = Ours(build(replace(case.arch, qk_norm=SHAPES[shape]), "auto"), case)
    workload = Decode(case) if path.work == "decode" else Step(case)
    run = workload.timed_call(model).run
    simpler = patch(f"moe_lightning.kernels.{path.function}", path.replacement)(run)
    run()
    memory = (peak_bytes(simpler, case.device) or 0) / (peak_bytes(run, case.device) or 1)
    duration = statistics.median(seconds(simpler) / seconds(run) for _ in range(TURNS))
    return f"{duration:5.2f} {memory:5.2f}"


if __name__ == "__main__":
    keep_freed_memory()
    torch.set_num_threads(1)
    words = sys.argv[1:]
    print("time and peak memory without each path, divided by those with it, at", *SHAPES)
    for path in PATHS:
        if words and not any(word in path.name for word in words):
            continue
        with patch.object(library, "LIBRARY", library.LIBRARY if path.compiled else None):
            ratios = [ratios_without(path, shape) for shape in SHAPES]
        print(f"{path.name:32}", *ratios, sep="   ", flush=True)
