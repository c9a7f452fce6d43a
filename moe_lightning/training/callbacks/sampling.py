"""A short sample of what a model in training writes."""

from collections.abc import Mapping

import torch

from moe_lightning.data.tokenize.marks import IGNORED_TARGET
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.model.generation import generate
from moe_lightning.training.lightning.strategies import between_steps
from moe_lightning.training.module import LanguageModelModule

PROMPT_TOKENS = 12
DOCUMENT_END = "\n[end of document]\n"


def prompt_in(batch: Mapping[str, torch.Tensor]) -> list[int]:
    """The start of the first row. Where that is a question, it is all of it up to the answer."""
    ids = batch["input_ids"][0]
    if "targets" in batch:
        first_scored = int((batch["targets"][0] != IGNORED_TARGET).int().argmax())
        if first_scored > 0:
            return ids[: first_scored + 1].tolist()
    return ids[:PROMPT_TOKENS].tolist()


def sample_text(module: LanguageModelModule, prompt: list[int], new_tokens: int) -> str:
    """`prompt` and its continuation. A sharded model needs every process to call this.

    No end-of-text token stops it, so that all processes take the same number of steps.
    """
    tokenizer = module.tokenizer
    assert tokenizer is not None
    with between_steps(module.trainer, module.model, module.run_state.config.compile):
        (new,) = generate(
            module.model, [prompt], new_tokens, temperature=0.8, seed=0, vocab_size=tokenizer.vocab_size
        )
    if tokenizer.chat_template is not None:  # the end-of-text token may be the marker that closes each turn
        return tokenizer.decode(prompt + new)
    return show_document_ends(tokenizer, prompt + new)


def show_document_ends(tokenizer: Tokenizer, ids: list[int]) -> str:
    documents: list[list[int]] = [[]]
    for token in ids:
        if token == tokenizer.eot_id:
            documents.append([])
        else:
            documents[-1].append(token)
    return DOCUMENT_END.join(tokenizer.decode(document) for document in documents)
