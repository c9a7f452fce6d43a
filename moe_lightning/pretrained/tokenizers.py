"""Tokenizers to and from transformers' files."""

from typing import TYPE_CHECKING

from moe_lightning.data.tokenize.tokenizers import (
    BESIDE_THE_TOKENIZER,
    ByteTokenizer,
    Tokenizer,
    load_tokenizer,
)
from moe_lightning.errors import UserError, warn
from moe_lightning.pretrained.extra import import_transformers
from moe_lightning.pretrained.files import ModelFiles

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

CURE = "Set --tokenizer to a tokenizer.json, to a folder or a Hub name that has one, or to byte"


def export_tokenizer(tokenizer: Tokenizer, context_length: int) -> "PreTrainedTokenizerFast":
    """A tokenizer that gives our ids and our text with its default arguments."""
    backend = tokenizer.to_backend()
    backend.post_processor = None  # it would add tokens that training never added
    end = None if tokenizer.eot_id is None else backend.id_to_token(tokenizer.eot_id)
    special_tokens = {"pad_token": end, **tokenizer.special_tokens, "eos_token": end}
    return import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **special_tokens,
        chat_template=tokenizer.chat_template,
        padding_side="left",
        model_max_length=context_length,
        model_input_names=["input_ids", "attention_mask"],
        # transformers cannot tell a template's markers from the same spelling in a text.
        split_special_tokens=tokenizer.chat_template is None,
        clean_up_tokenization_spaces=False,
    )


def import_tokenizer(files: ModelFiles, name: str | None, vocab_size: int) -> Tokenizer:
    """The tokenizer that `name` gives, or else the model's own."""
    tokenizer = _models_own(files) if name is None else _named(name, vocab_size)
    if tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, but the model only {vocab_size:,}. "
            "Name the model's own with --tokenizer"
        )
    added = tokenizer.to_backend().encode("").tokens
    if added:
        warn(
            f"in transformers this tokenizer adds {' '.join(added)} to every text. moe_lightning adds "
            "nothing, which may raise the loss of a model that was trained with it"
        )
    return tokenizer


def _named(name: str, vocab_size: int) -> Tokenizer:
    if name == "byte":
        return ByteTokenizer(eot=vocab_size > 256)
    try:
        return load_tokenizer(name)
    except UserError as error:  # its cure names a flag of `fit`
        raise UserError(f"cannot load the tokenizer {name!r}. {CURE}") from error


def _models_own(files: ModelFiles) -> Tokenizer:
    path = files.find("tokenizer.json")
    if path is None:
        raise UserError(f"{files.name} has no tokenizer.json. {CURE}")
    for name in BESIDE_THE_TOKENIZER:
        files.find(name)  # downloads it into the same folder, where load_tokenizer looks for it
    try:
        return load_tokenizer(path)
    except UserError as error:
        raise UserError(f"cannot read {path} ({error.__cause__}). {CURE}") from error
