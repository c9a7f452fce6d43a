"""The three kinds of work that are timed: a training step, one layer, and decoding.

Each has `tokens` and `flops` for one timed call, and `tokens_per_call` for one call of the model.
Its `output` is what the contenders must agree on before they are timed.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from moe_lightning.bench.cases import Case
from moe_lightning.bench.contenders import Contender, timed_layer_index
from moe_lightning.model.accounting import measure
from moe_lightning.model.architecture import Architecture

PROMPT_TOKENS = 8
NEW_TOKENS = 32
# A vector of this scale is added to every token of a layer's input. It makes some experts busier than others.
USUAL_OFFSET = 0.15
SKEWED_OFFSET = 1.5


class TimedCall(NamedTuple):
    run: Callable[[], object]
    held_tensors: Callable[[], list[Tensor]]  # the tensors that take memory between two calls


class Step:
    """The forward pass, the loss, the backward pass and the optimiser's step."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.inputs, self.targets = case.batch()
        self.tokens = case.tokens
        self.tokens_per_call = case.tokens
        self.flops = self.tokens * measure(case.arch).flops_per_token

    def output(self, contender: Contender) -> Tensor:
        return contender.logits(self.inputs)

    def timed_call(self, contender: Contender) -> TimedCall:
        optimizer = contender.optimizer
        if contender.compiled:
            for block in contender.blocks:
                block.compile()

        def run() -> None:
            with self.case.autocast():
                loss = contender.loss(self.inputs, self.targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        def held_tensors() -> list[Tensor]:
            tensors: list[Tensor] = list(contender.model.parameters())
            for state in optimizer.state.values():
                tensors += state.values()
            return tensors

        return TimedCall(run, held_tensors)


class Layer:
    """The forward and backward pass through the first MoE layer, with its router."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.inputs, _ = case.batch()
        self.tokens = case.tokens
        self.tokens_per_call = case.tokens
        self.flops = self.tokens * _layer_flops_per_token(case.arch)

        generator = torch.Generator().manual_seed(0)
        width = case.arch.d_model
        x, grad = torch.randn(2, *self.inputs.shape, width, generator=generator)  # [batch, context, width]
        scale = SKEWED_OFFSET if case.skewed else USUAL_OFFSET
        offset = scale * torch.randn(width, generator=generator)
        self.x = (x + offset).to(case.device, case.weight_dtype).requires_grad_()
        self.grad = grad.to(case.device, case.weight_dtype)

    def output(self, contender: Contender) -> Tensor:
        return contender.layer_output(self.x, self.inputs)

    def timed_call(self, contender: Contender) -> TimedCall:
        weights: list[Tensor] = list(contender.layer.parameters())
        if contender.compiled:
            contender.layer.compile()

        def run() -> None:
            with self.case.autocast():
                y = self.output(contender)
            torch.autograd.grad(y, [self.x, *weights], self.grad.to(y.dtype), allow_unused=True)

        return TimedCall(run, lambda: weights)


def _layer_flops_per_token(arch: Architecture) -> int:
    """An active weight costs 2 FLOPs in the forward pass and 4 in the backward pass."""
    if arch.moe is None:
        hidden = arch.d_ff
    else:
        timed = arch.at_layer(timed_layer_index(arch))
        assert timed.moe is not None
        hidden = round((timed.moe.expected_experts + timed.moe.shared_experts) * timed.d_expert)
    matrices = 3 if arch.activation == "swiglu" else 2
    flops = 6 * matrices * arch.d_model * hidden
    if arch.parts.moe is None and arch.parts.experts is None:
        return flops
    built_in = replace(timed, parts=replace(arch.parts, moe=None, experts=None))
    added = measure(timed).flops_per_token - measure(built_in).flops_per_token
    return flops + added // len(arch.moe_layers)


class Decode:
    """Greedy decoding of one sequence with a cache. It is never compiled, as in `generate`."""

    def __init__(self, case: Case) -> None:
        self.case = case
        context = case.arch.context_length
        prompt_tokens = min(PROMPT_TOKENS, max(1, context // 2))
        inputs, _ = case.batch()
        self.inputs = inputs[:1, :prompt_tokens]
        self.tokens = min(NEW_TOKENS, context + 1 - prompt_tokens)
        self.tokens_per_call = prompt_tokens
        # The forward pass is a third of a training step.
        self.flops = self.tokens * measure(case.arch).flops_per_token // 3

    def output(self, contender: Contender) -> Tensor:
        return contender.logits(self.inputs)

    def timed_call(self, contender: Contender) -> TimedCall:
        contender.model.eval()

        def run() -> None:
            with self.case.autocast():
                decoded = contender.decode(self.inputs, self.tokens)
            assert len(decoded) == self.tokens

        return TimedCall(run, lambda: list(contender.model.parameters()))


Workload = Step | Layer | Decode
