"""Loads a published tokenizer. transformers says what its files mean, and runs no code that comes with it."""

import random
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer as Backend

from moe_lightning.data.tokenize.tokenizers import (
    END_OF_TEXT,
    KEPT_OPTIONS,
    Publication,
    PublishedTokenizer,
    SubwordTokenizer,
    Tokenizer,
    start_ids_of,
)
from moe_lightning.errors import UserError
from moe_lightning.extras import import_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
# With none of these beside it, a tokenizer.json is bare, and needs no transformers.
SIDE_FILES = (CONFIG_FILE, "chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
CURE = "Set --data.tokenizer to char, byte, bpe, a Hub name or a tokenizer.json"
AWKWARD_TEXTS = ("Hello, world. It isn't 12345!", "  two spaces,\n\n\ta tab \r\n", "Zoë, ﬁn, 日本語 🙂")
RANDOM_TOKENS = 2000


def load_tokenizer(name_or_path: str | Path, cure: str = CURE) -> SubwordTokenizer:
    """Load a tokenizer.json, a folder that holds a tokenizer, or a model's tokenizer from the Hub."""
    path = Path(name_or_path).expanduser()
    if not path.exists() and path.suffix != ".json":
        return _from_hub(str(name_or_path), cure)
    folder = path if path.is_dir() else path.parent
    if not path.exists() or not any((folder / name).exists() for name in SIDE_FILES):
        return _from_bare_file(path / TOKENIZER_FILE if path.is_dir() else path, cure)
    if path.is_dir():
        return _from_transformers(str(folder), cure)
    return _from_transformers(str(folder), cure, tokenizer_file=str(path))


def _from_hub(name: str, cure: str) -> SubwordTokenizer:
    from huggingface_hub import errors, hf_hub_download

    try:
        try:
            hf_hub_download(name, CONFIG_FILE)
            bare_file = None
        except errors.EntryNotFoundError:
            bare_file = hf_hub_download(name, TOKENIZER_FILE)
    except Exception as error:  # a bad name, no such model, no access or no network
        raise UserError(
            f"the tokenizer {name!r} is not char, byte, bpe or a file, and the Hub gave no tokenizer for it "
            f"({type(error).__name__}). Check the network. {cure}"
        ) from error
    return _from_transformers(name, cure) if bare_file is None else _from_bare_file(Path(bare_file), cure)


def _from_bare_file(file: Path, cure: str) -> SubwordTokenizer:
    try:
        definition = file.read_text("utf-8-sig")
        backend = Backend.from_str(definition)
        start_ids = start_ids_of(backend)
    except Exception as error:  # the library raises nothing narrower
        reason = getattr(error, "strerror", error)
        raise UserError(f"cannot read the tokenizer in {file}: {reason}. {cure}") from error
    if start_ids:
        return PublishedTokenizer(definition, _usual_end(backend), Publication(start_ids))
    return SubwordTokenizer(definition, _usual_end(backend), backend)


def _usual_end(backend: Backend) -> int | None:
    ids = (backend.token_to_id(spelling) for spelling in USUAL_END_TOKENS)
    return next((token_id for token_id in ids if token_id is not None), None)


def auto_tokenizer(source: str, **arguments: Any) -> "PreTrainedTokenizerBase":
    return import_transformers().AutoTokenizer.from_pretrained(source, trust_remote_code=False, **arguments)


def _from_transformers(source: str, cure: str, **arguments: Any) -> PublishedTokenizer:
    import_transformers()
    try:
        theirs = auto_tokenizer(source, **arguments)
    except Exception as error:  # each class of tokenizer fails in its own way
        reason = " ".join(str(error).split()).partition(". ")[0]
        raise UserError(f"transformers cannot load the tokenizer of {source}: {reason}. {cure}") from error
    backend = getattr(theirs, "backend_tokenizer", None)
    if backend is None:
        raise UserError(
            f"{source} has a {type(theirs).__name__}, which is written in Python, so a checkpoint cannot "
            f"hold it. {cure}"
        )
    if backend.get_vocab().keys() <= set(theirs.all_special_tokens):  # transformers makes do with no files
        raise UserError(f"{source} has no {TOKENIZER_FILE}, and no other file with a vocabulary. {cure}")
    backend.no_padding()
    backend.no_truncation()
    special_tokens: dict[str, Any] = dict(theirs.special_tokens_map)
    if theirs.extra_special_tokens:
        special_tokens["extra_special_tokens"] = [str(token) for token in theirs.extra_special_tokens]
    options = {name: getattr(theirs, name) for name in KEPT_OPTIONS}
    publication = Publication(start_ids_of(backend), theirs.chat_template or None, special_tokens, options)
    eot_id = _usual_end(backend) if theirs.eos_token_id is None else theirs.eos_token_id
    tokenizer = PublishedTokenizer(backend.to_str(), eot_id, publication)
    require_same_ids(tokenizer, theirs, source)
    return tokenizer


def require_same_ids(ours: Tokenizer, theirs: "PreTrainedTokenizerBase", source: str) -> None:
    """Compares the two on awkward texts, and on a text of random tokens."""
    ordinary = sorted(set(range(ours.vocab_size)) - set(theirs.all_special_ids))
    texts = [*AWKWARD_TEXTS, ours.decode(random.Random(0).choices(ordinary, k=RANDOM_TOKENS))]
    for text in texts:
        try:
            ids, _ = ours.encode_batch([text])
        except UserError:  # it has no token for one of the characters
            continue
        our_ids = [*ours.start_ids, *ids.tolist()]
        their_ids = theirs.encode(text, split_special_tokens=True, verbose=False)
        rest = their_ids[len(our_ids) :]  # they may add an end token, for which we have the end-of-text token
        if their_ids[: len(our_ids)] != our_ids or not set(rest) <= set(theirs.all_special_ids):
            raise UserError(
                f"transformers' {type(theirs).__name__} for {source} gives other ids than the tokenizer that "
                f"a run would hold, as for {text[:30]!r}. Use a tokenizer that its tokenizer.json describes"
            )
