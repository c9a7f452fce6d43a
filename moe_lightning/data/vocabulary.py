"""The tokenizer that the settings name, where it need not be learned from the corpus."""

from typing import Protocol

from moe_lightning.data.tokenize.tokenizers import ByteTokenizer, Tokenizer, load_tokenizer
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
    return load_tokenizer(settings.tokenizer)


def names_tokenizer(settings: TokenizerSettings, tokenizer: Tokenizer) -> bool:
    """Whether the settings could have given this tokenizer. A learned one depends on the text too."""
    stored = tokenizer.to_dict()
    if settings.tokenizer == "bpe":
        return stored["kind"] == "subword" and tokenizer.vocab_size <= settings.bpe_vocab_size
    if settings.tokenizer in ("char", "byte"):
        return stored["kind"] == settings.tokenizer
    named = ready_tokenizer(settings).to_dict()
    return named.get("definition") == stored.get("definition")
