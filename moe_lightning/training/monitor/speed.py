"""How busy a run keeps its device: FLOP/s, their share of the matrix rate, and what sets a step's time."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

from moe_lightning.devices.rates import launch_seconds, matmul_rate
from moe_lightning.kernels.precision import product_dtype
from moe_lightning.model.accounting import measure_model
from moe_lightning.model.transformer import CausalLM
from moe_lightning.training.clock import TrainingClock
from moe_lightning.training.monitor.step_report import StepReport

# The kernels of a forward and a backward pass, as counted on the tests' stand-in for a GPU.
LAUNCHES_OUTSIDE_BLOCKS = 30
LAUNCHES_OF_BLOCK = 70
LAUNCHES_OF_ROUTING = 60
LAUNCHES_OF_EXPERT = 6  # on a back end that loops over the experts
GROUPED_BACKENDS = ("grouped_mm", "triton")

# A busy card is taken to reach this share of its matrix rate, since much of a step is bound by memory.
BUSY_UTILIZATION = 0.25
FILLING_MARGIN = 2  # a size that fills the card gives it this many times the work that launching takes
WIDTH_MULTIPLE = 64


def device_rate(trainer: Trainer, model: CausalLM) -> float:
    """The matrix rate of this process's device, in the dtype of the run's products."""
    with trainer.precision_plugin.forward_context():
        dtype = product_dtype(next(model.parameters()))
    return _brief_rate(trainer.strategy.root_device, dtype, torch.get_num_threads())


@functools.cache
def _brief_rate(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    rate = matmul_rate(device, dtype, seconds=0.001, repeats=3)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)  # those matrices may be larger than a small run
    return rate


class Speedometer:
    """Gives the speed between one logged step and the next. Make it before the clock runs."""

    def __init__(self, trainer: Trainer, model: CausalLM, clock: TrainingClock) -> None:
        self._clock = clock
        self._peak = device_rate(trainer, model) * trainer.world_size
        self._fixed_flops = measure_model(model, experts_per_token=0).flops_per_token
        self._flops_per_expert = measure_model(model, experts_per_token=1).flops_per_token - self._fixed_flops
        self._mark(trainer.global_step)

    def _mark(self, step: int) -> None:
        self.step = step
        self._tokens = self._clock.tokens
        self._seconds = self._clock.seconds

    def read(self, report: StepReport) -> dict[str, float]:
        """By TensorBoard tag."""
        tokens_per_second = (self._clock.tokens - self._tokens) / (self._clock.seconds - self._seconds)
        self._mark(report.step)
        experts = 0.0 if report.usage is None else float(report.usage["experts_per_token"].mean())
        flops_per_second = tokens_per_second * (self._fixed_flops + experts * self._flops_per_expert)
        return {
            "perf/tokens_per_second": tokens_per_second,
            "perf/flops_per_second": flops_per_second,
            "perf/utilization": flops_per_second / self._peak,
        }


def count_launches(model: CausalLM, backend: str) -> int:
    """Roughly the kernels that one micro-batch launches."""
    launches = LAUNCHES_OUTSIDE_BLOCKS + LAUNCHES_OF_BLOCK * len(model.blocks)
    for layer in model.moe_layers():
        launches += LAUNCHES_OF_ROUTING
        if backend not in GROUPED_BACKENDS:
            launches += LAUNCHES_OF_EXPERT * layer.router.moe.num_experts
    return launches


def judge_size(launching: float, arithmetic: float, batch_size: int, width: int) -> dict[str, Any]:
    """From the seconds of one micro-batch's launches, and those of its FLOPs at the matrix rate."""
    shortfall = launching / (arithmetic / BUSY_UTILIZATION)
    if shortfall <= 1:
        return {"launch_bound": False, "filling_batch_size": None, "filling_width": None}
    growth = FILLING_MARGIN * shortfall
    wider = width * math.sqrt(growth)  # the products grow with the square of the width
    return {
        "launch_bound": True,
        "filling_batch_size": 2 ** math.ceil(math.log2(batch_size * growth)),
        "filling_width": WIDTH_MULTIPLE * math.ceil(wider / WIDTH_MULTIPLE),
    }


def speed_figures(
    trainer: Trainer, model: CausalLM, clock: TrainingClock, backend: str, flops_per_token: int
) -> dict[str, Any]:
    """Under the names of summary.json. They cover this attempt, since another may have run elsewhere."""
    arch = model.arch
    device = trainer.strategy.root_device
    rate = device_rate(trainer, model)
    flops_per_second = flops_per_token * clock.attempt_tokens_per_second
    tokens = max(1, clock.batch_tokens // trainer.world_size)
    launching = 0.0
    if device.type != "cpu" and clock.batch_tokens:
        launching = count_launches(model, backend) * launch_seconds(device)
    batch_size = math.ceil(tokens / arch.context_length)
    return {
        "flops_per_second": flops_per_second,
        "matmul_flops_per_second": rate,
        "utilization": flops_per_second / (rate * trainer.world_size),
        **judge_size(launching, tokens * flops_per_token / rate, batch_size, arch.d_model),
    }


def how_to_fill(summary: Mapping[str, Any]) -> str:
    """For the summary of a run that is `launch_bound`."""
    return (
        f"About --data.batch_size={summary['filling_batch_size']} would fill the card, "
        f"or at this batch size a width of about {summary['filling_width']}"
    )
