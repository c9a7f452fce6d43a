"""Builds the token stores that `fit` would build for the same settings, and says what they hold."""

from dataclasses import dataclass

from moe_lightning.config.arguments import Arguments
from moe_lightning.config.parser import check_section
from moe_lightning.data.previews import Preview
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.store.corpus import StoredSource, open_corpus
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import UserError, require


@dataclass(frozen=True)
class PreparedSource:
    source: str
    share: float  # of the training windows
    documents: int
    empty_documents: int
    characters: int
    tokens: int
    scored_tokens: int
    dropped_by_template: float  # the share of its characters, such as the reasoning of earlier turns
    train_tokens: int
    held_out_tokens: int
    validated_on: str
    val_left_out: float  # the share of that text which is trained on too, and so is not scored
    data_sha256: str
    read_as: str
    fields: list[str]  # of its records
    begins: str  # the start of its text
    store: str  # the folder in the cache


@dataclass(frozen=True)
class PreparedCorpus:
    """The counts are sums over the sources."""

    documents: int
    empty_documents: int
    characters: int
    tokens: int
    scored_tokens: int
    dropped_by_template: float
    train_tokens: int
    held_out_tokens: int
    validated_on: str
    val_left_out: float
    val_overlap: float  # the share that is trained on and scored all the same. It is 0 with holdout: sample
    vocab_size: int
    data_sha256: str | None
    sources: list[PreparedSource]


def prepare(arguments: Arguments) -> PreparedCorpus:
    settings = _data_settings(arguments)
    corpus = open_corpus(settings, _tokenizer_of_init_from(arguments, settings))
    sources = [_describe(*pair) for pair in zip(corpus.sources, corpus.previews, strict=True)]
    characters = sum(source.characters for source in sources)
    dropped = sum(source.dropped_by_template * source.characters for source in sources)
    return PreparedCorpus(
        documents=sum(source.documents for source in sources),
        empty_documents=sum(source.empty_documents for source in sources),
        characters=characters,
        tokens=sum(source.tokens for source in sources),
        scored_tokens=sum(source.scored_tokens for source in sources),
        dropped_by_template=dropped / max(characters, 1),
        train_tokens=sum(source.train_tokens for source in sources),
        held_out_tokens=sum(source.held_out_tokens for source in sources),
        validated_on=corpus.validated_on,
        val_left_out=corpus.val_left_out,
        val_overlap=corpus.val_overlap,
        vocab_size=corpus.tokenizer.vocab_size,
        data_sha256=corpus.data_sha256,
        sources=sources,
    )


def _data_settings(arguments: Arguments) -> DataSettings:
    given = arguments.combined().get("data") or {}
    if "class_path" in given:
        raise UserError(f"prepare reads data.source, and {given['class_path']} reads its own data. Run fit")
    settings = DataSettings(**check_section(DataSettings, "data", given))
    require(
        not settings.stream,
        "data.stream stores nothing, so there is nothing to prepare. Run fit, or set it to false",
    )
    return settings


def _tokenizer_of_init_from(arguments: Arguments, settings: DataSettings) -> Tokenizer | None:
    if arguments.combined().get("init_from") is None:
        return None
    # It imports torch, which takes longer than preparing a small corpus, and only a checkpoint needs it.
    from moe_lightning.runs.start import open_start, tokenizer_of_start

    return tokenizer_of_start(open_start(arguments), arguments, settings)


def _describe(source: StoredSource, preview: Preview) -> PreparedSource:
    store = source.store
    store.check_trainable()
    return PreparedSource(
        source=source.name,
        share=float(source.share),
        documents=store.counts.documents,
        empty_documents=store.counts.empty_documents,
        characters=store.counts.characters,
        tokens=len(store.tokens),
        scored_tokens=len(store.tokens) - store.unscored,
        dropped_by_template=store.dropped_by_template,
        train_tokens=len(source.train),
        held_out_tokens=source.held_out.selection.tokens,
        validated_on=source.validation.name,
        val_left_out=source.validation.left_out,
        data_sha256=store.counts.data_sha256,
        read_as=preview.read_as,
        fields=list(preview.fields),
        begins=preview.start,
        store=str(store.tokens.path.parent),
    )
