"""One contest: check that the contenders agree on one workload, and then time them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from moe_lightning.bench.cases import Case
from moe_lightning.bench.contenders import (
    Contender,
    Ours,
    Theirs,
    TransformersContenders,
    our_contenders,
    transformers_contenders,
)
from moe_lightning.bench.results import ContestResult, Fastest, Measurement, PrecisionResult
from moe_lightning.bench.timing import peak_bytes, quartiles, time_calls
from moe_lightning.bench.workloads import Decode, Layer, Step, TimedCall, Workload
from moe_lightning.errors import UserError
from moe_lightning.kernels.backends import choose_backend
from moe_lightning.launch.timer import median_ratio
from moe_lightning.model.routing import max_violation

# The workload of each of `bench --parts`. `scaling` times a step of our model and its twin only.
WORKLOADS: dict[str, type[Workload]] = {"layer": Layer, "step": Step, "decode": Decode, "scaling": Step}
SIDES = ("ours", "dense", "transformers")  # the first word of a contender's name


class CallKey(NamedTuple):
    precision: str
    contender: str


def disagreement(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    """How two outputs differ, judged by each token's relative error, or None if they agree.

    Rounding can tip a close choice between experts, so a few tokens may differ. In half precision many may,
    because transformers then also routes in half precision.
    """
    if dtype.itemsize >= 4:
        share_of_tokens = 0.99
        tolerance = 1e-3
    else:
        share_of_tokens = 0.5
        tolerance = 0.1
    actual = actual.float()
    expected = expected.float()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)  # [batch, context]
    errors = errors.cpu().nan_to_num(nan=torch.inf)
    error = errors.flatten().quantile(share_of_tokens, interpolation="lower").item()
    if error <= tolerance:
        return None
    return f"its output differs by {error:.1e}"


def output_of(contender: Contender, workload: Workload) -> Tensor:
    """The output without dropout. Gradients stay enabled, since some kernels run only then."""
    contender.model.eval()
    with workload.case.autocast():
        output = workload.output(contender).detach()
    contender.model.train()
    return output


def backend_of(ours: Ours, case: Case) -> str | None:
    layers = ours.model.moe_layers()
    if not layers:
        return None
    return choose_backend(case.backend, case.device, case.product_dtype, layers[0].experts.weights())


def max_violation_of(ours: Ours, workload: Workload) -> float | None:
    """The mean over the timed layers. Decoding routes too few tokens for it to mean anything."""
    layers = ours.model.moe_layers()
    if not layers or isinstance(workload, Decode):
        return None
    with torch.no_grad(), workload.case.autocast():
        if isinstance(workload, Layer):
            _, routing = layers[0](workload.x, workload.inputs)
            routings = [routing]
        else:
            routings = ours.model(workload.inputs, logits=False).routings
    counts = torch.stack([routing.counts() for routing in routings])  # [layers, experts]
    return max_violation(counts).mean().item()


class CheckedCalls:
    """For one workload in one precision, a warmed-up call of each contender whose output agrees with ours."""

    def __init__(self, workload: Workload, ours: Mapping[str, Ours], theirs: TransformersContenders) -> None:
        self.workload = workload
        self.precision = workload.case.precision
        self.backend = backend_of(ours["ours"], workload.case)
        self.max_violation = max_violation_of(ours["ours"], workload)
        self.calls: dict[str, TimedCall] = {}
        self.left_out = dict(theirs.left_out)

        expected = output_of(ours["ours"], workload)
        for name, contender in ours.items():
            if name == "reference":
                self._check_reference(contender, expected)
            self._add(name, contender)
        for name, their_contender in theirs.contenders.items():
            self._add_if_it_agrees(name, their_contender, expected)
        del expected  # the logits of a large vocabulary take much memory
        self.peaks = {name: peak_bytes(call.run, workload.case.device) for name, call in self.calls.items()}

    def _disagreement(self, contender: Contender, expected: Tensor) -> str | None:
        return disagreement(output_of(contender, self.workload), expected, self.workload.case.product_dtype)

    def _check_reference(self, reference: Ours, expected: Tensor) -> None:
        difference = self._disagreement(reference, expected)
        if difference is not None:
            raise UserError(
                f"the reference loop disagrees with the fast path: {difference}. "
                "Train with --model.backend=reference"
            )

    def _add(self, name: str, contender: Contender) -> None:
        call = self.workload.timed_call(contender)
        call.run()  # the first call compiles, and creates the optimiser's state
        self.calls[name] = call

    def _add_if_it_agrees(self, name: str, contender: Theirs, expected: Tensor) -> None:
        try:
            with torch.compiler.set_stance("force_eager"):  # or it would be compiled for this one call
                difference = self._disagreement(contender, expected)
            if difference is None:
                self._add(name, contender)
            else:
                self.left_out[name] = difference
        except RuntimeError as error:  # such as a width that its kernel does not take, or no C++ compiler
            contender.optimizer.zero_grad()
            self.left_out[name] = f"it fails: {str(error).strip().splitlines()[0]}"

    def result(self, seconds: Mapping[CallKey, list[float]], matmul_rate: float) -> PrecisionResult:
        our_seconds = seconds[CallKey(self.precision, "ours")]
        measurements = {}
        for name in self.calls:
            own_seconds = seconds[CallKey(self.precision, name)]
            low, median, high = quartiles(own_seconds)
            flops_per_second = self.workload.flops / median
            measurements[name] = Measurement(
                seconds=median,
                quartiles=(low, high),
                rounds=len(own_seconds),
                speed_of_ours=median_ratio(own_seconds, our_seconds),
                tokens_per_second=self.workload.tokens / median,
                flops_per_second=flops_per_second,
                share_of_matmul_rate=flops_per_second / matmul_rate,
                peak_memory_bytes=self._peak_memory(name),
            )
        return PrecisionResult(self.precision, self.backend, self.max_violation, measurements, self.left_out)

    def _peak_memory(self, name: str) -> int | None:
        during_call = self.peaks[name]
        if during_call is None:
            return None
        return during_call + sum(tensor.nbytes for tensor in self.calls[name].held_tensors())


def fastest_of_each_side(
    results: list[PrecisionResult], seconds: Mapping[CallKey, list[float]]
) -> dict[str, Fastest]:
    """The fastest contender of our model, of its twin and of transformers, each in its best precision."""
    measurements = {}
    for result in results:
        for name, measurement in result.arms.items():
            measurements[CallKey(result.precision, name)] = measurement
    fastest_keys = {}
    for side in SIDES:
        keys = [key for key in measurements if key.contender.split()[0] == side]
        if keys:
            fastest_keys[side] = min(keys, key=lambda key: measurements[key].seconds)

    our_seconds = seconds[fastest_keys["ours"]]
    fastest = {}
    for side, key in fastest_keys.items():
        measurement = replace(measurements[key], speed_of_ours=median_ratio(seconds[key], our_seconds))
        fastest[side] = Fastest(key.precision, key.contender, measurement)
    return fastest


def run_contest(part: str, case: Case, rounds: int, matmul_rates: Mapping[str, float]) -> ContestResult:
    """Time one of the `WORKLOADS`. `matmul_rates` has a matrix product's FLOP/s in each precision."""
    torch.compiler.reset()  # torch compiles a function only so many times, and earlier contests would count
    if part != "step":
        case = replace(case, also_mixed=False, compile_transformers=False)
    first, *others = (WORKLOADS[part](each) for each in case.in_each_precision())
    if part == "scaling":
        ours = our_contenders(case, reference=False)
        theirs = TransformersContenders()
    else:
        ours = our_contenders(case, reference=True)
        theirs = transformers_contenders(case, first.tokens_per_call)
    groups = [CheckedCalls(first, ours, theirs)]
    ours.pop("reference", None)  # it is far behind, and one precision is enough to show that
    groups += [CheckedCalls(workload, ours, theirs) for workload in others]

    calls = {}
    for group in groups:
        for name, call in group.calls.items():
            calls[CallKey(group.precision, name)] = call.run
    seconds = time_calls(calls, rounds, case.device)
    results = [group.result(seconds, matmul_rates[group.precision]) for group in groups]
    return ContestResult(
        part=part,
        shape=case.shape,
        layers=case.arch.n_layers,
        vocab_size=case.arch.vocab_size,
        context_length=case.arch.context_length,
        tokens=first.tokens,
        skewed=case.skewed,
        precisions=results,
        best=fastest_of_each_side(results, seconds),
    )
