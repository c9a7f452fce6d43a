"""The `data.*` settings, which `fit` and `prepare` share, and the sources that they name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from moe_lightning.data.sources.listing import (
    BUILT_IN,
    READING_RULES,
    Format,
    LossOn,
    Sample,
    Source,
    TokenType,
    unescape,
    validation_part,
)
from moe_lightning.errors import UserError, warn
from moe_lightning.setting import Effect, setting

NOT_PER_SOURCE = ("paths", "reading_rules", "sample", "without")
READING_KEYS = tuple(field.name for field in fields(Source) if field.name not in NOT_PER_SOURCE)
MIX_KEYS = ("weight", "source", "val_source", "val_split", *READING_KEYS)


@dataclass(frozen=True)
class WeightedSource:
    """One source of a mix, or the only one. Without `validation`, a part of `source` is held out."""

    name: str
    share: float
    source: Source
    validation: Source | None


@dataclass(eq=False)
class DataSettings:
    r"""The corpus, its tokenizer and its batches.

    Args:
        source: python-stdlib, a file, a folder, a glob, a Hub data set, or a list of them. A mapping is a mix
            by weight, such as {a.txt: 3, b.jsonl: {weight: 1, text_field: body}}.
        text_field: The field or column that holds the text. Null finds it where it is obvious.
        template: Joins several fields into a document, such as '{question}\n{answer}'.
        encoding: The encoding of the files. Null is UTF-8, with or without a byte-order mark.
        delimiter: The character between a table's cells. Null takes it from the header.
        quoting: Whether quotes enclose a table's cells. False takes them as text, as in many TSV files.
        format: How to read the files. Null goes by each file's suffix.
        subset: The subset (configuration) of a Hub data set.
        split: The split of a Hub data set. Null is train.
        revision: The branch, tag or commit of a Hub data set.
        max_shards: Read only the first files, and the first members of an archive, by name.
        val_source: A source for validation alone. Null holds out a part of the source.
        val_split: The split of a Hub data set to validate on.
        val_fraction: The share of the text that is held out, from its end. 1 scores all of it in `validate`.
        val_tokens: The most tokens to validate on, spread over the held-out text. Null takes all.
        tokenizer: char, byte, bpe (trained on the training part), a Hub name, or a tokenizer.json.
        bpe_vocab_size: The size of the vocabulary that bpe learns.
        separator: The text between documents, such as '\n'. Null ends each with an end-of-text token.
        max_tokens: Take only this many tokens from the start of each source.
        stream: Tokenise while training and store nothing. Needs byte or a ready tokenizer.
        shuffle_buffer: The tokens that each loader of a stream shuffles at a time. 0 is file order. Null is
            4,194,304 for a new run, and for a continued run what it began with.
        document_mask: Whether attention stops at the end of a document. It slows training.
        batch_size: Windows in a batch, for each process.
        num_workers: Loader processes for each training process. Only streaming gains from them.
        split_on: Cuts a plain text into documents at this string, which is dropped.
        val_seed: Hold out a sample of the documents, drawn with this seed. Null holds out the text's end.
        prompt: A template for text that goes before each record's own, such as '{question}\n'.
        loss_on: answers scores only the assistant's turns of a chat, or what follows the prompt.
        token_dtype: The type of the ids in a .bin file of ready tokens.
        reading_rules: The version of the rules by which files become documents. Null is the newest, or the
            one that a continued run or study began with.
    """

    source: str | list[str] | dict[str, Any] = setting(BUILT_IN, Effect.READING)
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
    val_source: str | list[str] | None = setting(None, Effect.READING)
    val_split: str | None = None
    val_fraction: float = 0.1
    val_tokens: int | None = 65536
    tokenizer: str = "char"
    bpe_vocab_size: int = 4096
    separator: str | None = None
    max_tokens: int | None = None
    stream: bool = False
    batch_size: int = setting(32, Effect.NONE)  # what counts is the windows in a step
    num_workers: int = setting(0, Effect.NONE)
    split_on: str | None = setting(None, Effect.READING)
    reading_rules: int | None = None
    shuffle_buffer: int | None = setting(None, Effect.ADJUSTABLE)
    document_mask: bool = False
    val_seed: int | None = None
    prompt: str | None = None
    loss_on: LossOn = "all"
    token_dtype: TokenType = "uint16"

    _began_with = READING_RULES

    def __post_init__(self) -> None:
        least = {"val_tokens": 1, "bpe_vocab_size": 257, "max_tokens": 2, "batch_size": 1, "num_workers": 0}
        for name, bound in {**least, "shuffle_buffer": 0}.items():
            if (value := getattr(self, name)) is not None and value < bound:
                raise UserError(f"data.{name} is {value}, but must be at least {bound}")
        if not 0 < self.val_fraction <= 1:
            raise UserError(f"data.val_fraction is {self.val_fraction}, but must be above 0 and at most 1")
        if self.stream and self.max_tokens is not None:
            raise UserError("data.max_tokens limits a store, and data.stream has none. Use trainer.max_steps")
        if self.reading_rules not in (None, *range(1, READING_RULES + 1)):
            raise UserError(f"data.reading_rules is {self.reading_rules}, but must be 1 to {READING_RULES}")
        if not self.stream and self.shuffle_buffer is not None:
            raise UserError(
                "data.shuffle_buffer is for data.stream: a store is shuffled whole. Set it to null"
            )
        if self.val_seed is not None and self.stream:
            raise UserError(
                "data.val_seed samples the whole text, and a stream is not read ahead. Use data.val_source"
            )
        self._named_sources()

    def as_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(DataSettings)}

    @property
    def rules(self) -> int:
        """The version of the reading rules that applies."""
        return self.reading_rules or self._began_with

    def keep_rules_of(self, training: Mapping[str, Any]) -> None:
        """Read as the run did whose checkpoint holds `training`."""
        self._began_with = recorded_rules(training)
        if self.rules != self._began_with:
            raise UserError(
                f"this run began with data.reading_rules={self._began_with}, and cannot continue with "
                f"{self.rules}. Leave it out, or start anew from its weights with --init_from"
            )

    @property
    def separator_text(self) -> str | None:
        """`separator` with its escapes resolved."""
        return unescape(self.separator)

    def weighted_sources(self) -> list[WeightedSource]:
        """The sources to train on, with shares that add up to 1. It looks into folders for their parts."""
        mix = []
        for each in self._named_sources():
            train, validation = each.source, each.validation
            if validation := validation_part(validation or train) or validation:
                train = replace(train, without=validation)
            elif self.val_seed is not None and self.val_fraction < 1:
                train, validation = (
                    replace(train, sample=Sample(self.val_seed, self.val_fraction, held_out))
                    for held_out in (False, True)
                )
            mix.append(replace(each, source=train, validation=validation))
        if self.val_seed is not None and not any(each.source.sample for each in mix):
            warn("data.val_seed does nothing here, since no part of a training source is held out")
        return mix

    def _named_sources(self) -> list[WeightedSource]:
        common = {key: getattr(self, key) for key in (*READING_KEYS, "val_split")}
        common["reading_rules"] = self.rules
        if not isinstance(self.source, dict):
            return [_weighted_source(None, **common, source=self.source, val_source=self.val_source)]
        if not self.source:
            raise UserError("data.source is an empty mix. Name at least one source")
        if self.val_source is not None:
            raise UserError(
                "a mix is validated source by source, so data.val_source cannot apply to it. "
                "Give each source its own: {a.txt: {weight: 3, val_source: a_valid.txt}, ...}"
            )
        mix = []
        for name, entry in self.source.items():
            options = entry if isinstance(entry, dict) else {"weight": entry}
            if unknown := [key for key in options if key not in MIX_KEYS]:
                raise UserError(
                    f"{name} in data.source has no setting {unknown[0]!r}. Use: {', '.join(MIX_KEYS)}"
                )
            mix.append(_weighted_source(str(name), **{**common, "source": name, **options}))
        total = sum(entry.share for entry in mix)
        return [replace(entry, share=entry.share / total) for entry in mix]


def recorded_rules(record: Mapping[str, Any]) -> int:
    """The reading rules of a checkpoint's `training` or of a study's manifest. Version 1 was not recorded."""
    if (rules := record.get("reading_rules", 1)) > READING_RULES:
        raise UserError(f"this was begun with version {rules} of the reading rules. Upgrade moe-lightning")
    return rules


def _weighted_source(
    name: str | None,
    source: Any,
    weight: Any = 1,
    val_source: Any = None,
    val_split: str | None = None,
    **reading: Any,
) -> WeightedSource:
    if type(weight) not in (int, float) or not 0 < weight < math.inf:
        raise UserError(f"the weight of {name} in data.source is {weight!r}, but must be a number above 0")
    train = Source(_paths(source), **reading)
    validation = None
    if val_source is not None:
        # The subset and revision belong to the data set that `source` names.
        other: dict[str, Any] = (
            {} if _paths(val_source) == train.paths else {"subset": None, "revision": None}
        )
        validation = replace(train, paths=_paths(val_source), split=val_split, max_shards=None, **other)
    elif val_split is not None:
        validation = replace(train, split=val_split, max_shards=None)
    return WeightedSource(name or train.name, weight, train, validation)


def _paths(source: Any) -> tuple[str, ...]:
    paths = tuple(source) if isinstance(source, list | tuple) else (source,)
    if not paths or not all(paths):
        raise UserError(
            "a source in data.source or data.val_source is blank. Name a file, a folder or a data set"
        )
    return tuple(map(str, paths))
