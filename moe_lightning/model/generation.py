"""Sampling continuations, with a key-value cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from moe_lightning.errors import require
from moe_lightning.model.attention import KVCache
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
        probs = probs.scatter(-1, order, ranked.masked_fill(ranked.cumsum(-1) - ranked >= top_p, 0.0))
    return torch.multinomial(probs, 1, generator=generator)[:, 0]


@contextmanager
def evaluating(model: CausalLM) -> Iterator[None]:
    was_training = model.training
    model.eval()
    # Inference mode makes each small operation cheaper, but FSDP cannot train on weights gathered in it.
    alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    try:
        with torch.inference_mode() if alone else torch.no_grad():
            yield
    finally:
        model.train(was_training)


def generate(
    model: CausalLM,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int = 200,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_id: int | None = None,
    vocab_size: int | None = None,
    use_cache: bool = True,
) -> list[list[int]]:
    """The new tokens for each prompt, up to and without `stop_id`, from the first `vocab_size` ids.

    Past the context the model reads a sliding window of the latest tokens. Every key in it depended on
    tokens that have now left, so from there on each step recomputes the window.
    """
    require(prompts and all(len(prompt) for prompt in prompts), "a prompt needs at least one token")
    require(max_new_tokens >= 0, f"max_new_tokens must be 0 or more, not {max_new_tokens}")
    require(temperature >= 0, f"temperature must be 0 or more, not {temperature}")
    require(top_k is None or top_k >= 1, f"top_k must be at least 1, not {top_k}")
    require(top_p is None or 0 < top_p <= 1, f"top_p must be above 0 and at most 1, not {top_p}")

    device, context = model.token_embedding.weight.device, model.arch.context_length
    generator = torch.Generator(device)
    generator.manual_seed(int(torch.randint(2**62, ())) if seed is None else seed)
    start = max(map(len, prompts))
    padding = [start - len(prompt) for prompt in prompts]
    rows = [
        [0] * pad + list(prompt) + [0] * max_new_tokens for pad, prompt in zip(padding, prompts, strict=True)
    ]
    tokens = torch.tensor(rows, device=device)
    real = torch.arange(tokens.shape[1], device=device) >= torch.tensor(padding, device=device)[:, None]
    cache = KVCache(min(context, tokens.shape[1])) if use_cache else None
    stopped = torch.zeros(len(prompts), dtype=torch.bool, device=device)

    with evaluating(model):
        for end in range(start, start + max_new_tokens):
            if end > context:
                cache = None
            first = max(0, end - context)
            fresh = first if cache is None else cache.length
            mask = positions = None
            if max(padding) > first:
                mask = real[:, first:end]
                positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, fresh - first :]
            hidden = model(tokens[:, fresh:end], mask, positions, cache=cache, logits=False).hidden
            logits = model.project(hidden[:, -1])[:, :vocab_size]
            tokens[:, end] = sample(logits, temperature, top_k, top_p, generator)
            if stop_id is not None:
                stopped |= tokens[:, end] == stop_id
                if stopped.all():
                    break
    continuations: list[list[int]] = tokens[:, start:].tolist()
    return [
        row[: row.index(stop_id)] if stop_id is not None and stop_id in row else row for row in continuations
    ]
