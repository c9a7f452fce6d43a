"""The tokenizer that the settings name, where it need not be learned from the corpus."""

from dataclasses import replace
from typing import Protocol

from moe_lightning.data.tokenize.loading import load_tokenizer
from moe_lightning.data.tokenize.tokenizers import (
    ByteTokenizer,
    PublishedTokenizer,
    SubwordTokenizer,
    Tokenizer,
)
from moe_lightning.errors import UserError


class TokenizerSettings(Protocol):
    """Both `DataSettings` and the DataModule have these."""

    @property
    def tokenizer(self) -> str: ...

    @property
    def bpe_vocab_size(self) -> int: ...

    @property
    def separator(self) -> str | None: ...


def ready_tokenizer(settings: TokenizerSettings) -> Tokenizer:
    """The tokenizer that the settings name, which must not be one that is learned from the corpus."""
    if settings.tokenizer in ("char", "bpe"):
        raise UserError(
            f"the {settings.tokenizer} tokenizer is learned from the corpus, and data.stream does not "
            "read ahead. Set --data.tokenizer to byte, a Hub name or a tokenizer.json"
        )
    if settings.tokenizer == "byte":
        return ByteTokenizer(eot=settings.separator is None)
    tokenizer = load_tokenizer(settings.tokenizer)
    if settings.separator is None or not isinstance(tokenizer, PublishedTokenizer):
        return tokenizer
    # The separator takes the place of the start tokens, so the model must never be given them.
    publication = replace(tokenizer.publication, start_ids=[])
    return PublishedTokenizer(tokenizer.definition, tokenizer.eot_id, publication)


def tokenizer_to_keep(stored: Tokenizer, named: Tokenizer) -> Tokenizer:
    """A run keeps its published tokenizer, which another release of this package or of transformers may load
    otherwise. If the named one has other tokens or another template, the run gets that, and refuses it."""
    templates = [None, named.chat_template]
    if isinstance(named.chat_template, dict):  # release 0.2.0 kept only this one
        templates.append(named.chat_template.get("default"))
    return stored if has_same_tokens(stored, named) and stored.chat_template in templates else named


def names_tokenizer(settings: TokenizerSettings, tokenizer: Tokenizer) -> bool:
    """Whether the settings could have given this tokenizer. A learned one depends on the text too."""
    if settings.tokenizer == "bpe":
        return isinstance(tokenizer, SubwordTokenizer) and tokenizer.vocab_size <= settings.bpe_vocab_size
    if settings.tokenizer in ("char", "byte"):
        return tokenizer.to_dict()["kind"] == settings.tokenizer
    return has_same_tokens(tokenizer, ready_tokenizer(settings))


def has_same_tokens(stored: Tokenizer, named: Tokenizer) -> bool:
    """transformers may have added special tokens, which side files name, to those of a tokenizer.json."""
    if not isinstance(stored, SubwordTokenizer) or not isinstance(named, SubwordTokenizer):
        return False
    added = {token.content for token in named.to_backend().get_added_tokens_decoder().values()}
    is_within = stored.vocabulary.items() <= named.vocabulary.items()
    return is_within and named.vocabulary.keys() - stored.vocabulary.keys() <= added
