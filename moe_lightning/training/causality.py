"""Checks, before training with a class of the user's own, that a token depends only on those before it.

A model that sees later tokens gets a loss that is too good. One that reads other rows, or that does not know
of the cache, generates something else than it learned. Nothing else in training would show either.
"""

import copy
import dataclasses
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from moe_lightning.errors import UserError, require, warn
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.context import KVCache
from moe_lightning.model.feedforward import FeedForward
from moe_lightning.model.parts import own_classes_in
from moe_lightning.model.routers import Router
from moe_lightning.model.transformer import CausalLM, ModelOutput
from moe_lightning.shards import is_sharded

ROWS = 4
TIME = 64
# A limit on an expert's tokens has an effect only in a large batch. For a wide or deep model that batch is
# smaller, so that the check stays quick.
LARGE_BATCH_TOKENS = 8192
LARGE_BATCH_ACTIVATIONS = 2**20
LARGE_MODEL = 2**24  # parameters. Past this, even a model with parts of the user's is tried in a narrow copy
LOOKUP_ROWS = 257
TOLERANCE = 1e-4  # of the largest value. Rounding differs, since an expert's rows are multiplied together
OVERRIDE = "To train it anyway, set --model.check_causality=false"

Seen = dict[str, Tensor]  # what the model computed, by a name for messages. Each is [rows, time, n]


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


class Subject(NamedTuple):
    """A copy of the model with random weights, and what messages call it."""

    model: CausalLM
    name: str
    with_logits: bool  # whether the head may be the user's

    def random_ids(self, *shape: int) -> Tensor:
        return torch.randint(self.model.token_embedding.num_embeddings, shape)


def has_own_parts(module: nn.Module) -> bool:
    return bool(own_classes_in(module))


def check_causality(arch: Architecture, last_step: int, model: CausalLM | None = None) -> None:
    """Raise a UserError with the evidence. `model` is the one to be trained, if it may differ from `arch`."""
    is_altered = model is not None and _has_unnamed_classes(model, arch)
    if not is_altered and not arch.own_classes:
        return
    with isolate_rng(include_cuda=False), torch.device("cpu"), torch.no_grad():
        _seed(0)
        if model is not None and is_altered:
            subject = Subject(_with_random_weights(_copy_of(model)), "the model", with_logits=True)
        else:
            small = _with_random_weights(CausalLM(_small_architecture(arch), seed=0))
            subject = Subject(small, " or ".join(arch.own_classes), with_logits=arch.parts.head is not None)
        if arch.context_length > 1:
            for trial in _trials(arch, last_step):
                _check_later_tokens(subject, trial)
        subject.model.eval().set_training_step(last_step)
        _check_inference(subject, min(TIME, arch.context_length))


def _has_unnamed_classes(model: CausalLM, arch: Architecture) -> bool:
    """Whether modules of the user's have been put into the model after it was built."""
    found = own_classes_in(model)
    return bool(found and found - own_classes_in(skeleton(arch)))


def _copy_of(model: CausalLM) -> CausalLM:
    require(
        not any(is_sharded(weight) for weight in model.parameters()),
        "a module of your own was put into the model after it had been sharded, so nothing can check that it "
        f"sees no later tokens. Name it in model.arch.parts, or use ddp. {OVERRIDE}",
    )
    return copy.deepcopy(model)


def _small_architecture(arch: Architecture) -> Architecture:
    """The same classes of the user's, with what is around them so small that the check is quick."""
    changes: dict[str, Any] = {"init": "torch"}
    if arch.lookup is not None:
        arch = dataclasses.replace(arch, lookup=dataclasses.replace(arch.lookup, rows=LOOKUP_ROWS))
    parts = arch.parts.chosen()
    if parts and sum(weight.numel() for weight in skeleton(arch).parameters()) <= LARGE_MODEL:
        return dataclasses.replace(arch, **changes)
    changes["d_ff"] = 8
    if arch.moe is not None:
        by_layer = {layer: settings | {"d_expert": 8} for layer, settings in arch.moe.by_layer.items()}
        changes["moe"] = dataclasses.replace(arch.moe, d_expert=8, by_layer=by_layer)
    if "attention" not in parts and "block" not in parts:
        changes |= {"n_heads": 1, "n_kv_heads": None, "head_dim": 8, "rotary_fraction": 1.0}
    if not parts:
        changes["tie_embeddings"] = True
    return dataclasses.replace(arch, **changes)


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


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def _naming_failures(subject: Subject, circumstance: str = "") -> Iterator[None]:
    try:
        yield
    except (IndexError, RuntimeError, TypeError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        reason = str(error).partition("\n")[0]
        place = f"{frame.name}, {frame.filename}:{frame.lineno}"
        raise UserError(f"{subject.name} fails{circumstance} in {place}: {reason}") from error


# Later tokens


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


def _check_later_tokens(subject: Subject, trial: Trial) -> None:
    subject.model.train(trial.training)
    subject.model.set_training_step(trial.step)
    if trial.rows > ROWS:  # with a large vocabulary, the logits would not fit in memory
        subject = subject._replace(with_logits=False)
    with _naming_failures(subject):
        leaks = list(_leaks(subject, trial.rows, trial.time))
    if len(leaks) > 1:  # a single one may be a near tie between two experts, which rounding has flipped
        raise UserError(
            f"{subject.name} sees later tokens{trial.describe()}, so its loss would be void: {leaks[0]}.\n"
            f"Treat tokens one by one, and take the ids before them from earlier_ids. {OVERRIDE}"
        )


def _leaks(subject: Subject, rows: int, time: int) -> Iterator[str]:
    """What moves first when the tokens from some position on are replaced, for several positions."""
    _seed(1)
    draws = subject.random_ids(4, 2, rows, time)
    quarters = (0, 1, 2, 3) if rows == ROWS else (1, 2)
    for quarter in quarters:
        ids, other = draws[quarter]  # new ones each time, so that one near tie cannot count twice
        cut = max(3, time * quarter // 4)
        if cut % 2 == 0:  # an odd position falls inside any chunk of tokens
            cut += 1
        cut = min(cut, time - 1)
        before = _observe(subject, ids)
        after = _observe(subject, torch.cat([ids[:, :cut], other[:, cut:]], dim=1))
        moved = _first_difference(before, after, positions=slice(cut))
        if moved is not None:
            yield f"replacing the tokens from position {cut} on moved {moved}"


# Other rows, and the cache. In training a row may depend on the others, as it does under a capacity limit.


def _check_inference(subject: Subject, time: int) -> None:
    _seed(3)
    draws = subject.random_ids(3, 2, ROWS, time)
    with _naming_failures(subject):
        wholes = [_observe(subject, ids) for ids, _ in draws]
        is_random = _first_difference(wholes[0], _observe(subject, draws[0, 0], seed=4)) is not None
        by_rows = []
        for (ids, other), whole in zip(draws, wholes, strict=True):
            by_rows.append(_by_rows(subject, ids, other, whole, is_random))
    _refuse_if_repeated(
        by_rows,
        f"with {subject.name}, a row of a batch depends on the other rows",
        "Take the ids before a token from earlier_ids, and use no statistic of the batch in evaluation",
    )
    if is_random:
        warn(f"{subject.name} draws random numbers in evaluation, so generating will not use the cache")
        return
    with _naming_failures(subject, " with a cache"):
        by_cache = [_by_cache(subject, ids, whole) for (ids, _), whole in zip(draws, wholes, strict=True)]
    _refuse_if_repeated(
        by_cache,
        f"{subject.name} computes something else with a cache, so it would not generate what it learned",
        "Take the ids before a token from earlier_ids, and keep other values with context.cache.remember",
    )


def _by_rows(subject: Subject, ids: Tensor, other: Tensor, whole: Seen, is_random: bool) -> str | None:
    last_row = slice(-1, None)
    among_others = _observe(subject, torch.cat([other[:-1], ids[last_row]]))
    moved = _first_difference(whole, among_others, rows=last_row)
    if moved is not None:
        return f"replacing those moved {moved}"
    if is_random:  # a batch of another shape gets other noise
        return None
    moved = _first_difference(whole, _observe(subject, ids[last_row]), rows=last_row)
    return None if moved is None else f"running it alone moved {moved}"


def _by_cache(subject: Subject, ids: Tensor, whole: Seen) -> str | None:
    """A token, then a long stretch, then two tokens, then one at a time."""
    time = ids.shape[1]
    cuts = sorted({cut for cut in (1, time - 5, time - 3, time - 2, time - 1) if 0 < cut < time})
    moved = _first_difference(whole, _observe(subject, ids, cuts))
    return None if moved is None else f"decoding step by step moved {moved}"


def _refuse_if_repeated(findings: Sequence[str | None], fault: str, cure: str) -> None:
    """A single finding may be a near tie between two experts, which rounding has flipped."""
    evidence = [each for each in findings if each is not None]
    if len(evidence) > 1:
        raise UserError(f"{fault}: {evidence[0]}.\n{cure}. {OVERRIDE}")


# Running the model


def _first_difference(
    before: Seen, after: Seen, rows: slice = slice(None), positions: slice = slice(None)
) -> str | None:
    for name, values in before.items():
        moved = (after[name][rows] - values[rows])[:, positions].abs().amax(-1)  # [rows, positions]
        if moved.max() > TOLERANCE * values.abs().max():
            size = "" if name.startswith("the experts") else f" by {moved.max():.2g}"
            return f"{name} at position {int(moved.amax(0).argmax())}{size}"
    return None


def _observe(subject: Subject, ids: Tensor, cuts: Sequence[int] = (), seed: int = 2) -> Seen:
    """Every call starts from the same state. With `cuts`, the tokens go through a cache in those pieces."""
    model = copy.deepcopy(subject.model, {id(weight): weight for weight in subject.model.parameters()})
    cache = KVCache(ids.shape[1]) if cuts else None
    if cache is None:
        _check_shapes_of_routers(model, ids.numel())
    _seed(seed)
    pieces = []
    for piece in ids.tensor_split(list(cuts), dim=1):
        out = model(piece, cache=cache, logits=subject.with_logits)
        pieces.append(_named_values(subject, out, piece.shape))
    seen = {name: torch.cat([piece[name] for piece in pieces], dim=1) for name in pieces[0]}
    for name, values in seen.items():
        if not values.isfinite().all():
            raise UserError(f"with random weights and tokens, {name} came to NaN or infinity. {OVERRIDE}")
    return seen


def _named_values(subject: Subject, out: ModelOutput, shape: torch.Size) -> Seen:
    layers = subject.model.arch.moe_layers
    routed = len(subject.model.moe_layers())
    require(
        len(out.routings) == routed,
        f"{subject.name} gave {len(out.routings)} routings for {routed} MoE layers. "
        "A block must return the routing of its layer",
    )
    seen = {}
    for number, routing in zip(layers, out.routings, strict=False):
        zeros = torch.zeros_like(routing.scores)
        chosen = zeros.scatter_add(-1, routing.experts.long(), routing.assigned().to(zeros))
        gates = zeros.scatter_add(-1, routing.experts.long(), routing.weights.to(zeros))
        seen[f"the experts of layer {number}"] = chosen.unflatten(0, shape)
        seen[f"the routing weights of layer {number}"] = gates.unflatten(0, shape)
    if out.logits is None:
        seen["the input of the logits"] = out.hidden
    else:
        seen["the logits"] = out.logits
    return seen


def _check_shapes_of_routers(model: CausalLM, tokens: int) -> None:
    """Wrap the steps that a subclass overrides, so that a result of the wrong shape is refused by name."""
    for router in model.routers():
        outputs = router.moe.num_experts + router.moe.zero_experts
        for step, width in (("logits", outputs), ("scores", outputs), ("weigh", router.moe.top_k)):
            if getattr(type(router), step) is not getattr(Router, step):
                setattr(router, step, _with_shape_check(getattr(router, step), [tokens, width]))


def _with_shape_check(step: Callable[..., Tensor], shape: list[int]) -> Callable[..., Tensor]:
    def call(*args: object, **kwargs: object) -> Tensor:
        result = step(*args, **kwargs)
        if list(result.shape) != shape:
            raise UserError(f"{step.__qualname__} returned {list(result.shape)}, and must return {shape}")
        return result

    return call
