"""The `data.*` settings, which `fit` and `prepare` share."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

from moe_lightning.data.sources.listing import validation_split
from moe_lightning.data.sources.mix import WeightedSource, parse_mix
from moe_lightning.data.sources.source import BUILT_IN, Format, LossOn, Sample, Source, TokenType, unescape
from moe_lightning.errors import UserError, warn
from moe_lightning.setting import Effect, setting

Holdout = Literal["sample", "tail", "legacy"]
Markers = Literal["text", "tokens"]


@dataclass(frozen=True)
class DataSettings:
    r"""The corpus, its tokenizer and its batches.

    Args:
        source: The text to train on: python-stdlib, a file, a folder, a glob, a Hub data set, or a list of
            them. A mapping mixes sources by weight, as in {a.txt: 3, b.jsonl: {weight: 1, text_field: body}}.
        text_field: The field or column that holds the text. If null, it is detected where that is clear.
        template: Joins several fields into a document, such as '{question}\n{answer}'.
        encoding: The encoding of the files. Null means UTF-8, with or without a byte-order mark.
        delimiter: The character between a table's cells. If null, it is detected from the header.
        quoting: Whether quotes enclose a table's cells. False reads them as text, as many TSV files need.
        format: How to read the files. If null, each file's suffix decides.
        subset: The subset (configuration) of a Hub data set.
        split: The split of a Hub data set or a folder to train on. Null means train.
        revision: The branch, tag or commit of a Hub data set.
        max_shards: Read only this many files, and this many members of an archive: the first by name.
        val_source: A source that is used only for validation. If null, the source's own validation part is
            used, or else a part of it is held out.
        val_split: The split of a Hub data set or a folder to validate on.
        val_fraction: The share of the text that is held out for validation. With 1, `validate` scores it all.
        val_tokens: The most tokens to validate on, spread over the held-out text. Null means all of them.
        tokenizer: One of char, byte, bpe (learned from the training text), a Hub name, or a tokenizer.json.
        bpe_vocab_size: The size of the vocabulary that bpe learns.
        separator: The text between documents, such as '\n'. If null, each ends with an end-of-text token.
        max_tokens: Take only this many tokens from the start of each source.
        stream: Tokenise while training, and store nothing. The tokenizer cannot be char or bpe.
        batch_size: Windows in a batch, for each process.
        num_workers: Loader processes for each training process. Only streaming gains from them.
        split_on: Cuts a plain text into documents at this string, which is dropped. Null cuts it where
            <|endoftext|> ends a line, and '' never cuts it.
        shuffle_buffer: How many tokens each loader of a stream shuffles at a time. 0 keeps the files' order.
            Null means 4,194,304 for a new run, and for a continued run the value that it began with.
        document_mask: Whether attention stops at the end of a document. If null, it does in chats and in
            records with a prompt or labels, and not in plain text.
        val_seed: The seed of the sample that is held out. Null means 0.
        prompt: A template for text that goes before each record's own, such as '{question}\n'.
        loss_on: Which tokens are scored: all, or answers (the assistant's turns, or what follows the prompt).
            If null, the answers wherever a record has any, and all of a plain text.
        token_dtype: The type of the ids in a .bin file of tokens.
        holdout: What is validated on. With sample it is text from all over the source, and nothing that is
            trained on is scored. With tail it is the end of the text, as it is. Some runs of release 0.2 and
            earlier have legacy, which keeps their split and their windows.
        markers: How a special token's spelling in a plain text is read: as text, or as that token (tokens).
            If null it is text, but a text that looks like a chat in its template is refused.
        val_bytes: Validate on about this many bytes of each source's held-out text, the same ones for every
            tokenizer. With val_tokens null, runs then compare whatever their tokenizers and contexts.
        val_without: Other corpora, as in {b: {source: b.txt}}, each with the data settings in which it
            differs. What they train on is not scored either. A study of several corpora sets it.
    """

    source: str | list[str] | dict[str, Any] = setting(BUILT_IN, Effect.READING, is_path=True)
    text_field: str | None = setting(None, Effect.READING)
    template: str | None = setting(None, Effect.READING)
    encoding: str | None = setting(None, Effect.READING)
    delimiter: str | None = setting(None, Effect.READING)
    quoting: bool = setting(True, Effect.READING)
    format: Format | None = setting(None, Effect.READING)
    subset: str | None = setting(None, Effect.READING)
    split: str | None = setting(None, Effect.READING)
    revision: str | None = setting(None, Effect.READING)
    max_shards: int | None = None
    val_source: str | list[str] | None = setting(None, Effect.READING, is_path=True)
    val_split: str | None = None
    val_fraction: float = 0.1
    val_tokens: int | None = 65536
    tokenizer: str = setting("char", Effect.FIXED, is_path=True)
    bpe_vocab_size: int = 4096
    separator: str | None = None
    max_tokens: int | None = None
    stream: bool = False
    batch_size: int = setting(32, Effect.NONE)  # the result depends only on the windows in a whole step
    num_workers: int = setting(0, Effect.NONE)
    split_on: str | None = setting(None, Effect.READING)
    shuffle_buffer: int | None = setting(None, Effect.ADJUSTABLE)
    document_mask: bool | None = setting(None, Effect.FIXED, kept=True)
    val_seed: int | None = None
    prompt: str | None = None
    loss_on: LossOn | None = setting(None, Effect.FIXED, kept=True)
    token_dtype: TokenType = "uint16"
    holdout: Holdout = setting("sample", Effect.FIXED, kept=True)
    markers: Markers | None = setting(None, Effect.FIXED, kept=True)
    val_bytes: int | None = None
    val_without: dict[str, Any] | None = setting(None, Effect.READING, is_path=True)

    def __post_init__(self) -> None:
        self._require_at_least("val_tokens", 1)
        self._require_at_least("val_bytes", 1)
        self._require_at_least("bpe_vocab_size", 257)
        self._require_at_least("max_tokens", 2)
        self._require_at_least("batch_size", 1)
        self._require_at_least("num_workers", 0)
        self._require_at_least("shuffle_buffer", 0)
        if not 0 < self.val_fraction <= 1:
            raise UserError(f"data.val_fraction is {self.val_fraction}, but must be above 0 and at most 1")
        if self.stream and self.max_tokens is not None:
            raise UserError("data.max_tokens limits a store, and data.stream has none. Use trainer.max_steps")
        if self.holdout not in get_args(Holdout):
            raise UserError(f"data.holdout is {self.holdout!r}, but must be sample or tail")
        if self.markers not in (None, *get_args(Markers)):
            raise UserError(f"data.markers is {self.markers!r}, but must be text or tokens")
        if self.val_seed is not None and self.holdout == "tail":
            raise UserError("data.val_seed draws a sample, and data.holdout is tail. Set that to sample")
        if self.val_seed is not None and self.holdout == "legacy" and self.stream:
            raise UserError(
                "data.val_seed cannot sample a stream with data.holdout=legacy. Set that to sample"
            )
        if not self.stream and self.shuffle_buffer is not None:
            raise UserError(
                "data.shuffle_buffer is for data.stream: a store is shuffled whole. Set it to null"
            )
        if self.stream and self.val_bytes is not None:
            raise UserError("data.val_bytes chooses from a store, and data.stream has none. Set it to null")
        self._parse_mix()  # this checks the settings of each source
        self.other_corpora()

    def other_corpora(self) -> list["DataSettings"]:
        """Those of `val_without`."""
        others = []
        for name, entry in (self.val_without or {}).items():
            if not isinstance(entry, dict) or not entry.keys() <= self.as_dict().keys() - {"val_without"}:
                raise UserError(
                    f"{name} in data.val_without must hold data settings, as in {{source: b.txt}}"
                )
            other = replace(self, **entry, val_without=None)
            if self.stream or other.stream or self.holdout != "sample":
                raise UserError("data.val_without needs data.holdout=sample, and no stream. Set it to null")
            others.append(other)
        return others

    def _require_at_least(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if value is not None and value < least:
            raise UserError(f"data.{name} is {value}, but must be at least {least}")

    def as_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(DataSettings)}

    @property
    def separator_text(self) -> str | None:
        """`separator` with its escapes resolved."""
        return None if self.separator is None else unescape(self.separator)

    @property
    def sample_seed(self) -> int:
        return self.val_seed or 0

    def is_sampled(self, entry: WeightedSource) -> bool:
        return self.holdout == "sample" and entry.validation is None and self.val_fraction < 1

    def packs(self, source: Source, has_records: bool) -> bool:
        """Whether a source's documents are packed whole into rows. Otherwise windows are cut from them."""
        is_read_as_plain_text = source.loss_on == "all" and self.document_mask is False
        if self.holdout == "legacy" or is_read_as_plain_text:
            return False
        return has_records or source.prompt is not None

    def weighted_sources(self) -> list[WeightedSource]:
        """The sources to train on, with shares that add up to 1. This looks into them for their splits."""
        mix = [self._with_validation(entry) for entry in self._parse_mix()]
        if self.val_seed is not None and not any(each.source.sample or self.is_sampled(each) for each in mix):
            warn("data.val_seed does nothing here, since no part of a training source is held out")
        return mix

    def _parse_mix(self) -> list[WeightedSource]:
        source_fields = {each.name for each in fields(Source)}
        reading = {name: value for name, value in self.as_dict().items() if name in source_fields}
        defaults = {"val_split": self.val_split, **reading}
        return parse_mix(self.source, self.val_source, defaults, by_parts=self.holdout != "legacy")

    def _with_validation(self, entry: WeightedSource) -> WeightedSource:
        """Gives a source its own validation split, or else the legacy sample, where either applies."""
        asks_hub = self.holdout == "sample"
        validation = validation_split(entry.validation or entry.source, asks_hub) or entry.validation
        if validation is not None:
            return replace(entry, source=replace(entry.source, without=validation), validation=validation)
        if self.holdout != "legacy" or self.val_seed is None or self.val_fraction == 1:
            return entry
        train = replace(entry.source, sample=Sample(self.val_seed, self.val_fraction, held_out=False))
        validation = replace(entry.source, sample=Sample(self.val_seed, self.val_fraction, held_out=True))
        return replace(entry, source=train, validation=validation)
