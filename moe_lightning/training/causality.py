"""Checks, before training with a class of the user's own, that no token can see a later one.

A model that does gets a loss that is too good, and nothing else in training would show it.
"""

import copy
import dataclasses
import random
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.feedforward import FeedForward
from moe_lightning.model.routers import Router
from moe_lightning.model.transformer import CausalLM
from moe_lightning.shards import is_sharded

ROWS = 4
TIME = 64
# A limit on an expert's tokens has an effect only in a large batch. For a wide or deep model that batch is
# smaller, so that the check stays quick.
LARGE_BATCH_TOKENS = 8192
LARGE_BATCH_ACTIVATIONS = 2**20
TOLERANCE = 1e-4  # of the largest value. Rounding differs, since an expert's rows are multiplied together
OVERRIDE = "To train it anyway, set --model.check_causality=false"


class Trial(NamedTuple):
    training: bool
    step: int
    rows: int
    time: int

    def describe(self) -> str:
        """The words that follow "sees later tokens" in the error."""
        words = ""
        if self.training:
            words += f" in training mode at step {self.step}"
        if self.rows > ROWS:
            words += f" in a batch of {self.rows * self.time:,} tokens"
        return words


def has_own_parts(module: nn.Module) -> bool:
    """Whether it contains a module of the user's own class, other than a router."""
    if isinstance(module, Router):
        return False
    is_own = type(module).__module__.partition(".")[0] not in ("moe_lightning", "torch")
    return is_own or any(has_own_parts(child) for child in module.children())


def check_causality(arch: Architecture, last_step: int, model: CausalLM | None = None) -> None:
    """Raise a UserError with the evidence. `model` is the one to be trained, if it may differ from `arch`."""
    is_altered = model is not None and has_own_parts(model) and not is_sharded(model.head_weight)
    if arch.context_length < 2 or not (is_altered or arch.has_own_router):
        return
    name = "the model" if is_altered or arch.moe is None else arch.moe.router.class_path
    with isolate_rng(include_cuda=False), torch.device("cpu"), torch.no_grad():
        _seed(0)
        subject = copy.deepcopy(model) if model is not None and is_altered else _narrow_model(arch)
        subject = _with_random_weights(subject)
        for trial in _trials(arch, last_step):
            _check_trial(subject, name, trial, with_logits=is_altered)


def _trials(arch: Architecture, last_step: int) -> list[Trial]:
    time = min(TIME, arch.context_length)
    trials = [
        Trial(training=False, step=0, rows=ROWS, time=time),
        Trial(training=True, step=0, rows=ROWS, time=time),
        Trial(training=True, step=last_step, rows=ROWS, time=time),
    ]
    tokens = min(LARGE_BATCH_TOKENS, LARGE_BATCH_ACTIVATIONS // (arch.d_model * arch.n_layers))
    if tokens // time > ROWS:
        trials.append(Trial(training=True, step=last_step, rows=tokens // time, time=time))
    return trials


def _check_trial(model: CausalLM, name: str, trial: Trial, with_logits: bool) -> None:
    model.train(trial.training)
    model.set_training_step(trial.step)
    try:
        leaks = list(_leaks(model, trial.rows, trial.time, with_logits))
    except (IndexError, RuntimeError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        reason = str(error).partition("\n")[0]
        raise UserError(f"{name} fails in {frame.name}, {frame.filename}:{frame.lineno}: {reason}") from error
    if len(leaks) > 1:  # a single one may be a near tie between two experts, which rounding has flipped
        raise UserError(
            f"{name} sees later tokens{trial.describe()}, so its loss would be void: {leaks[0]}.\n"
            f"Treat tokens one by one, or use earlier ones alone. {OVERRIDE}"
        )


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _narrow_model(arch: Architecture) -> CausalLM:
    """A model with the same routers, and everything else so small that the check is quick."""
    assert arch.moe is not None
    attention: dict[str, Any] = {"n_heads": 1, "n_kv_heads": None, "head_dim": 8, "rotary_fraction": 1.0}
    moe = dataclasses.replace(arch.moe, d_expert=8)
    narrow = dataclasses.replace(arch, moe=moe, d_ff=8, tie_embeddings=True, init="torch", **attention)
    return CausalLM(narrow, seed=0)


def _with_random_weights(model: CausalLM) -> CausalLM:
    """Replace the weights that are zero, which would hide what flows through them, and keep the others."""
    model = model.to("cpu", torch.float32)
    model.backend = "reference"
    for weight in model.parameters():
        if weight.requires_grad and not weight.all():
            scale = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5
            weight.copy_(weight.where(weight != 0, scale * torch.randn_like(weight)))
    for part in model.modules():
        if isinstance(part, FeedForward):  # an expert's dropout depends on its rows, which later tokens shift
            part.hidden_dropout = 0.0
            part.output_dropout = 0.0
    return model


def _leaks(model: CausalLM, rows: int, time: int, with_logits: bool) -> Iterator[str]:
    """What moves first when the tokens from some position on are replaced, for several positions."""
    _seed(1)
    draws = torch.randint(model.token_embedding.num_embeddings, (4, 2, rows, time))
    quarters = (0, 1, 2, 3) if rows == ROWS else (1, 2)
    for quarter in quarters:
        ids, other = draws[quarter]  # new ones each time, so that one near tie cannot count twice
        cut = max(3, time * quarter // 4)
        if cut % 2 == 0:  # an odd position falls inside any chunk of tokens
            cut += 1
        cut = min(cut, time - 1)
        before = _observe(model, ids, with_logits)
        after = _observe(model, torch.cat([ids[:, :cut], other[:, cut:]], dim=1), with_logits)
        for name, values in before.items():
            moved = (after[name] - values)[:, :cut].abs().amax(-1)  # [rows, cut]
            if moved.max() > TOLERANCE * values.abs().max():
                size = "" if name.startswith("the experts") else f" by {moved.max():.2g}"
                position = int(moved.amax(0).argmax())
                yield f"replacing the tokens from position {cut} on moved {name} at position {position}{size}"
                break


def _observe(model: CausalLM, ids: Tensor, with_logits: bool) -> dict[str, Tensor]:
    """What the model computes, each [rows, time, n]. Every call starts from the same state and noise."""
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for layer in model.moe_layers():
        router = layer.router
        moe = router.moe
        outputs = moe.num_experts + moe.zero_experts
        for step, width in (("logits", outputs), ("scores", outputs), ("weigh", moe.top_k)):
            if getattr(type(router), step) is not getattr(Router, step):
                setattr(router, step, _with_shape_check(getattr(router, step), [ids.numel(), width]))
    _seed(2)
    out = model(ids, logits=with_logits)
    seen = {}
    for number, routing in zip(model.arch.moe_layers, out.routings, strict=False):
        zeros = torch.zeros_like(routing.scores)
        chosen = zeros.scatter_add(-1, routing.experts.long(), routing.assigned().to(zeros))
        gates = zeros.scatter_add(-1, routing.experts.long(), routing.weights.to(zeros))
        seen[f"the experts of layer {number}"] = chosen.unflatten(0, ids.shape)
        seen[f"the routing weights of layer {number}"] = gates.unflatten(0, ids.shape)
    if with_logits:
        seen["the logits"] = out.logits
    else:
        seen["the input of the logits"] = out.hidden
    for name, values in seen.items():
        if not values.isfinite().all():
            raise UserError(f"with random weights and tokens, {name} came to NaN or infinity. {OVERRIDE}")
    return seen


def _with_shape_check(step: Callable[..., Tensor], shape: list[int]) -> Callable[..., Tensor]:
    def call(*args: object, **kwargs: object) -> Tensor:
        result = step(*args, **kwargs)
        if list(result.shape) != shape:
            raise UserError(f"{step.__qualname__} returned {list(result.shape)}, and must return {shape}")
        return result

    return call
