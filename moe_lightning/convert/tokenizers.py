"""Tokenizers to and from transformers' files."""

import warnings
from typing import TYPE_CHECKING

from moe_lightning.convert.extra import import_transformers
from moe_lightning.convert.pretrained import Pretrained
from moe_lightning.data.tokenize.tokenizers import (
    BESIDE_THE_TOKENIZER,
    ByteTokenizer,
    Tokenizer,
    load_tokenizer,
)
from moe_lightning.errors import SetupWarning, UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

CURE = "Set --tokenizer to a tokenizer.json, to a folder or a Hub name that has one, or to byte"


def export_tokenizer(tokenizer: Tokenizer, context_length: int) -> "PreTrainedTokenizerFast":
    """A tokenizer that gives our ids and our text with its default arguments."""
    backend = tokenizer.to_backend()
    backend.post_processor = None  # it would add tokens that training never added
    end = None if tokenizer.eot_id is None else backend.id_to_token(tokenizer.eot_id)
    return import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **{"pad_token": end, **tokenizer.special_tokens, "eos_token": end},
        chat_template=tokenizer.chat_template,
        padding_side="left",
        model_max_length=context_length,
        model_input_names=["input_ids", "attention_mask"],
        # transformers cannot tell a template's markers from the same spelling in a text.
        split_special_tokens=tokenizer.chat_template is None,
        clean_up_tokenization_spaces=False,
    )


def import_tokenizer(files: Pretrained, name: str | None, vocab_size: int) -> Tokenizer:
    """The tokenizer that `name` gives, or else the model's own."""
    tokenizer: Tokenizer
    if name == "byte":
        tokenizer = ByteTokenizer(eot=vocab_size > 256)
    elif name is not None:
        try:
            tokenizer = load_tokenizer(name)
        except UserError as error:  # its cure names a flag of `fit`
            raise UserError(f"cannot load the tokenizer {name!r}. {CURE}") from error
    elif (path := files.find("tokenizer.json")) is not None:
        for other in BESIDE_THE_TOKENIZER:
            files.find(other)  # from the Hub it lands beside the first
        try:
            tokenizer = load_tokenizer(path)
        except UserError as error:
            raise UserError(f"cannot read {path} ({error.__cause__}). {CURE}") from error
    else:
        raise UserError(f"{files.name} has no tokenizer.json. {CURE}")
    if tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, but the model only {vocab_size:,}. "
            "Name the model's own with --tokenizer"
        )
    if added := tokenizer.to_backend().encode("").tokens:
        warnings.warn(
            f"in transformers this tokenizer adds {' '.join(added)} to every text. moe_lightning adds "
            "nothing, which may raise the loss of a model that was trained with it",
            SetupWarning,
            stacklevel=2,
        )
    return tokenizer
