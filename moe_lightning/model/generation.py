"""Sampling continuations, with a key-value cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

import torch
from torch import Tensor

from moe_lightning.errors import require
from moe_lightning.model.context import KVCache
from moe_lightning.model.parts import own_classes_in
from moe_lightning.model.transformer import CausalLM


def sample(
    logits: Tensor, temperature: float, top_k: int | None, top_p: float | None, generator: torch.Generator
) -> Tensor:
    """[batch, vocab] -> [batch]. A temperature of 0 takes the likeliest token."""
    if temperature == 0:
        return logits.argmax(-1)
    logits = logits.float()
    logits = (logits - logits.amax(-1, keepdim=True)) / temperature
    if top_k is not None and top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    probs = logits.softmax(-1)
    if top_p is not None and top_p < 1:
        ranked, order = probs.sort(descending=True)
        # A token stays if the likelier ones alone fall short of top_p (Holtzman et al. 2020).
        mass_before = ranked.cumsum(-1) - ranked
        probs = probs.scatter(-1, order, ranked.masked_fill(mass_before >= top_p, 0.0))
    return torch.multinomial(probs, 1, generator=generator)[:, 0]


def keep_only(logits: Tensor, allowed_ids: Sequence[Sequence[int]]) -> Tensor:
    """Rules out the other ids of each row of [batch, vocab]. A row with an empty list keeps all."""
    is_allowed = torch.zeros(logits.shape, dtype=torch.bool)
    for row, ids in zip(is_allowed, allowed_ids, strict=True):
        row[list(ids) or slice(None)] = True
    return logits.masked_fill(~is_allowed.to(logits.device), -torch.inf)


@contextmanager
def evaluating(model: CausalLM) -> Iterator[None]:
    was_training = model.training
    model.eval()
    # Inference mode makes each small operation cheaper, but FSDP cannot train on weights gathered in it.
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    try:
        with torch.no_grad() if is_distributed else torch.inference_mode():
            yield
    finally:
        model.train(was_training)


def works_with_cache(model: CausalLM) -> bool:
    """Whether a few tokens give the same with a cache as in one pass.

    A class of the user's may not. Training refuses it, unless the check was off or the run is older.
    """
    time = min(8, model.arch.context_length)
    if not own_classes_in(model) or time < 2:
        return True
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return True  # the processes of a sharded model must all decide alike
    table = model.token_embedding
    ids = torch.arange(1, time + 1, device=table.weight.device)[None] * 7919 % table.num_embeddings
    cache = KVCache(time)
    with evaluating(model):
        whole = model(ids, logits=False).hidden
        try:
            steps = [model(token, cache=cache, logits=False).hidden for token in ids.split(1, dim=1)]
        except (RuntimeError, IndexError):
            return False
    return bool((torch.cat(steps, dim=1) - whole).abs().max() <= 1e-4 * whole.abs().max())


def generate(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int = 200,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_id: int | Sequence[int] | None = None,
    vocab_size: int | None = None,
    use_cache: bool = True,
    first_ids: Sequence[Sequence[int]] = (),
) -> list[list[int]]:
    """The new tokens for each prompt, ending before `stop_id`, which may be a list of ids.

    Only the first `vocab_size` ids are sampled. `first_ids` lists, for each prompt, the ids that its
    continuation may begin with. An empty list allows all.

    Past the context the model reads a sliding window of the latest tokens. Every key in it depended on
    tokens that have now left, so from there on each step recomputes the window.
    """
    require(prompts and all(len(prompt) for prompt in prompts), "a prompt needs at least one token")
    require(max_new_tokens >= 0, f"max_new_tokens must be 0 or more, not {max_new_tokens}")
    require(temperature >= 0, f"temperature must be 0 or more, not {temperature}")
    require(top_k is None or top_k >= 1, f"top_k must be at least 1, not {top_k}")
    require(top_p is None or 0 < top_p <= 1, f"top_p must be above 0 and at most 1, not {top_p}")

    device = model.token_embedding.weight.device
    context = model.arch.context_length
    generator = torch.Generator(device)
    if seed is None:
        seed = int(torch.randint(2**62, ()))
    generator.manual_seed(seed)

    # Prompts are padded on the left, so that all their continuations start in the same column.
    start = max(len(prompt) for prompt in prompts)
    padding = [start - len(prompt) for prompt in prompts]
    rows = [
        [0] * pad + list(prompt) + [0] * max_new_tokens for pad, prompt in zip(padding, prompts, strict=True)
    ]
    tokens = torch.tensor(rows, device=device)
    columns = torch.arange(tokens.shape[1], device=device)
    real = columns >= torch.tensor(padding, device=device)[:, None]
    cache = KVCache(min(context, tokens.shape[1])) if use_cache and works_with_cache(model) else None
    stop_ids = [] if stop_id is None else torch.as_tensor(stop_id).flatten().tolist()
    stopped = torch.zeros(len(prompts), dtype=torch.bool, device=device)

    with evaluating(model):
        for end in range(start, start + max_new_tokens):
            if end > context:
                cache = None
            window_start = max(0, end - context)
            first_uncached = window_start if cache is None else cache.length
            mask = None
            positions = None
            if max(padding) > window_start:
                mask = real[:, window_start:end]
                window_positions = (mask.cumsum(-1) - 1).clamp(min=0)
                positions = window_positions[:, first_uncached - window_start :]
            hidden = model(tokens[:, first_uncached:end], mask, positions, cache=cache, logits=False).hidden
            logits = model.project(hidden[:, -1])[:, :vocab_size]
            if end == start and any(first_ids):
                logits = keep_only(logits, first_ids)
            tokens[:, end] = sample(logits, temperature, top_k, top_p, generator)
            for each in stop_ids:
                stopped |= tokens[:, end] == each
            if stop_ids and stopped.all():
                break
    return [until_stop(row, stop_ids) for row in tokens[:, start:].tolist()]


def until_stop(tokens: list[int], stop_ids: Sequence[int]) -> list[int]:
    return list(takewhile(lambda token: token not in stop_ids, tokens))
