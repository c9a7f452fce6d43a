"""From prompts to samples, as text. `model/generation.py` does the same for token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from moe_lightning.data.readers.chats import plain_heading
from moe_lightning.data.tokenize.chat_format import answer_stop_ids, chat_prompt
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import UserError, require
from moe_lightning.model.generation import generate
from moe_lightning.model.transformer import CausalLM, ModelOutput
from moe_lightning.runs.checkpoint import Checkpoint


@dataclass(frozen=True)
class SamplingSettings:
    """Each field is a flag of `generate`, whose --help explains it."""

    prompts: Sequence[str] = ("",)  # an empty one starts a new document
    chat: bool = False
    num_samples: int = 1
    max_new_tokens: int = 200
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require(self.num_samples >= 1, f"--num_samples must be at least 1, not {self.num_samples}")
        if self.chat:
            require(all(self.prompts), "--chat needs something to ask. Give it a --prompt")


class Prompt(NamedTuple):
    text: str
    ids: list[int]
    first_ids: Sequence[int] = ()  # if there are any, the continuation begins with one of them


def encode_prompts(tokenizer: Tokenizer, settings: SamplingSettings) -> list[Prompt]:
    """A prompt for each sample."""
    prompts = []
    for text in settings.prompts:
        ids = chat_prompt(tokenizer, text) if settings.chat else tokenizer.encode(text)
        if not ids:
            if tokenizer.eot_id is None:
                raise UserError("this run has no end-of-text token to start from. Give it a --prompt")
            ids = [tokenizer.eot_id]
        prompt = Prompt(text, ids)
        if not settings.chat and settings.max_new_tokens > 0:
            prompt = _leave_last_space_to_the_model(tokenizer, prompt)
        prompts += [prompt] * settings.num_samples
    return prompts


def _leave_last_space_to_the_model(tokenizer: Tokenizer, prompt: Prompt) -> Prompt:
    """A subword begins with the space before it, so after a space of its own no usual word can follow.

    The prompt therefore ends before its last space, and the first new token must begin with one.
    """
    text = prompt.text.removesuffix(" ")
    if text in ("", prompt.text):
        return prompt
    ids = tokenizer.encode(text)
    last = ids[-1:]  # some tokenizers drop the space of a token that is decoded alone
    with_space = tokenizer.decode(last) + " "
    first_ids = [
        token
        for token in range(tokenizer.vocab_size)
        if tokenizer.decode([*last, token]).startswith(with_space)
    ]
    has_subwords = len(first_ids) > 1
    return Prompt(text, ids, first_ids) if ids and has_subwords else prompt


def was_masked(checkpoint: Checkpoint) -> bool:
    """Whether the model was trained with documents that do not attend to what comes before them."""
    return bool(getattr(checkpoint.record.config.data, "document_mask", False))


def sample(
    model: CausalLM,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    settings: SamplingSettings,
    masks_documents: bool = False,
) -> list[str]:
    """Each prompt with its continuation. In a chat, each answer alone."""
    continue_ids = partial(
        generate,
        model,
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        stop_id=answer_stop_ids(tokenizer) if settings.chat else tokenizer.stop_ids,
        vocab_size=tokenizer.vocab_size,
    )
    rows = [prompt.ids for prompt in prompts]
    starts_from_end = not tokenizer.start_ids and all(not prompt.text for prompt in prompts)
    if masks_documents and starts_from_end and settings.max_new_tokens > 0:
        # As in training, the end-of-text token gives a document's first token, and the rest do not see it.
        firsts = continue_ids(rows, 1, seed=settings.seed)
        rows = [first or row for first, row in zip(firsts, rows, strict=True)]
        rests = continue_ids(rows, settings.max_new_tokens - 1, seed=settings.seed + 1)
        continuations = [first + rest if first else [] for first, rest in zip(firsts, rests, strict=True)]
    else:
        first_ids = [prompt.first_ids for prompt in prompts]
        continuations = continue_ids(rows, settings.max_new_tokens, seed=settings.seed, first_ids=first_ids)
    samples = []
    for prompt, new_ids in zip(prompts, continuations, strict=True):
        written = _decode_after(tokenizer, prompt, new_ids)
        if settings.chat:
            samples.append(_answer_alone(tokenizer, written))
        else:
            samples.append(prompt.text + written)
    return samples


def _decode_after(tokenizer: Tokenizer, prompt: Prompt, new_ids: list[int]) -> str:
    """They are decoded with the prompt, since some tokenizers drop the space before the first token."""
    prompt_ids = prompt.ids if prompt.text else []
    return tokenizer.decode(prompt_ids + new_ids)[len(tokenizer.decode(prompt_ids)) :]


def _answer_alone(tokenizer: Tokenizer, written: str) -> str:
    if tokenizer.chat_template is None:  # no token ends a turn then, so look for the user's next one
        written = written.partition(f"\n{plain_heading('user')}")[0]
    return written.strip()


@torch.no_grad()
def read_prompts(model: CausalLM, prompts: Sequence[Prompt]) -> tuple[Tensor, ModelOutput]:
    """One pass over as much of each prompt as fits the context. Returns the padded ids, and the output."""
    device = model.token_embedding.weight.device
    rows = [torch.tensor(prompt.ids[-model.arch.context_length :]) for prompt in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1).to(device)
    return ids, model(ids.clamp(min=0), ids >= 0)
