"""What each CPU path earns: a step, or decoding, with the next simpler path in its place.

python benchmarks/paths.py [WORD ...]      # only the paths whose names have one of the words

It measures the process's CPU time on one thread, and the two take turns.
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

SHAPES = {"64,128,8,2,2,216,32,128": "head", "256,128,64,8,2,8192,8,256": None}  # and their qk_norm
TURNS = 5


class Path(NamedTuple):
    name: str
    compiled: bool  # whether the compiled kernels are there
    work: str  # adamw or muon, for a step, or decode
    switch: str  # under moe_lightning.kernels
    off: object = lambda *_: False


def declines(*_: object) -> object:
    return NotImplemented


PATHS = [
    Path("compiled experts", True, "adamw", "native.experts.supports"),
    Path("compiled attention", True, "adamw", "native.attention.supports"),
    Path("compiled RMSNorm", True, "adamw", "paths.applies"),
    Path("compiled Muon", True, "muon", "native.muon.supports"),
    Path("compiled experts, one token", True, "decode", "native.experts.supports"),
    Path("compiled attention, one token", True, "decode", "native.attention.supports_step"),
    Path("loss in chunks", True, "adamw", "paths.chunked_cross_entropy", declines),
    Path("sorted rows", False, "adamw", "paths.run_experts", declines),
    Path("experts, one token", False, "decode", "grouped.lone_token_experts", grouped_mm_experts),
]


def seconds(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def without(path: Path, shape: str) -> str:
    optim = OptimConfig("muon" if path.work == "muon" else "adamw")
    case = Case(Architecture(), 1, torch.device("cpu"), optim=optim).with_shape(shape)
    model = Ours(build(replace(case.arch, qk_norm=SHAPES[shape]), "auto"), case)
    run = (Decode if path.work == "decode" else Step)(case).timed_call(model).run
    simpler = patch(f"moe_lightning.kernels.{path.switch}", path.off)(run)
    run()
    memory = (peak_bytes(simpler, case.device) or 0) / (peak_bytes(run, case.device) or 1)
    return f"{statistics.median(seconds(simpler) / seconds(run) for _ in range(TURNS)):5.2f} {memory:5.2f}"


if __name__ == "__main__":
    keep_freed_memory()
    torch.set_num_threads(1)
    print("time and passing memory without it, over those with it, at", *SHAPES)
    for path in PATHS:
        if any(word in path.name for word in sys.argv[1:] or [""]):
            with patch.object(library, "LIBRARY", library.LIBRARY if path.compiled else None):
                print(f"{path.name:32}", *(without(path, shape) for shape in SHAPES), sep="   ", flush=True)
