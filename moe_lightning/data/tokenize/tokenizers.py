"""Characters, bytes and subwords behind one interface, and their stored form."""

import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, trainers

from moe_lightning.data.tokenize.words import WordEncoder, can_encode_by_words, has_few_cores
from moe_lightning.errors import UserError
from moe_lightning.extras import import_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

STORED_VERSIONS = {"char": 2, "byte": 2, "subword": 2, "published": 3}  # by kind
END_OF_TEXT = "<|endoftext|>"
# The arguments of transformers' tokenizers that are kept. Others can name files, which a checkpoint must not.
KEPT_OPTIONS = (
    "model_max_length",
    "padding_side",
    "truncation_side",
    "model_input_names",
    "split_special_tokens",
    "clean_up_tokenization_spaces",
    "chat_control_tokens",
    "sanitize_control_tokens",
    "response_template",
)

ChatTemplate = str | dict[str, str]  # one template, or several by name


class Tokenizer(ABC):
    """Turns text into ids and back. No text, not even the token's own spelling, encodes to end-of-text."""

    vocab_size: int
    eot_id: int | None
    start_ids: Sequence[int] = ()  # the tokens that go before every text
    chat_template: ChatTemplate | None = None

    @property
    def stop_ids(self) -> list[int]:
        """The tokens at which generation stops."""
        return [] if self.eot_id is None else [self.eot_id]

    def encode(self, text: str, start: bool = True) -> list[int]:
        """The ids of `text`. They follow the start tokens, if there are any, unless `start` is false."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise unknown_character(text[error.start]) from None
        ids, _ = self.encode_batch([text])
        return [*self.start_ids, *ids.tolist()] if start else ids.tolist()

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts, end to end and with no start tokens, and how many belong to each."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Special tokens are spelt out."""

    @property
    @abstractmethod
    def token_bytes(self) -> np.ndarray:
        """For each id, the UTF-8 bytes of text that it stands for: none for a special token."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Plain data from which `tokenizer_from_dict` makes this tokenizer again."""

    @abstractmethod
    def to_backend(self) -> Backend:
        """A `tokenizers.Tokenizer` that gives the same ids."""

    @property
    def dtype(self) -> np.dtype:
        """The smallest type that holds every id."""
        return np.min_scalar_type(self.vocab_size - 1).newbyteorder("<")


def _stored(kind: str, **fields: Any) -> dict[str, Any]:
    return {"version": STORED_VERSIONS[kind], "kind": kind, **fields}


def unknown_character(character: str) -> UserError:
    return UserError(
        f"the tokenizer has no token for {character!r} (U+{ord(character):04X}). "
        "Remove it from the text, or train a model with --data.tokenizer=byte, which knows every character"
    )


def code_points(text: str) -> np.ndarray:
    if text.isascii():
        return np.frombuffer(text.encode("ascii"), np.uint8)
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class CharTokenizer(Tokenizer):
    """One id for each character of `alphabet`, in its order, and then end-of-text."""

    def __init__(self, alphabet: str, eot: bool = True) -> None:
        self.alphabet = alphabet
        self._symbols = [*alphabet, END_OF_TEXT] if eot else list(alphabet)
        self.vocab_size = len(self._symbols)
        self.eot_id = len(alphabet) if eot else None
        # The id of each code point, or -1. The last entry stands for every higher code point.
        highest = max(map(ord, alphabet), default=0)
        self._ids = np.full(highest + 2, -1, np.int32)
        self._ids[code_points(alphabet)] = np.arange(len(alphabet))

    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        text = "".join(texts)
        ids = self._ids.take(code_points(text), mode="clip")
        if ids.min(initial=0) < 0:
            raise unknown_character(text[ids.argmin()])
        return ids.astype(self.dtype), np.fromiter(map(len, texts), np.int64)

    def encode_with_stand_ins(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, with a similar character in place of each unknown one, and a flag for those places."""
        ids = self._ids.take(code_points(text), mode="clip")
        is_unknown = ids < 0
        for place in np.flatnonzero(is_unknown):
            ids[place] = self._stand_in(text[place])
        return ids.astype(self.dtype), is_unknown

    def _stand_in(self, character: str) -> int:
        """The letter without its accent or in the other case, or else a space."""
        bare = unicodedata.normalize("NFKD", character)[0]
        for similar in (bare, bare.swapcase()[0], " "):
            if similar in self.alphabet:
                return self.alphabet.index(similar)
        return 0

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self._symbols[i] for i in map(int, ids) if i < self.vocab_size)

    @cached_property
    def token_bytes(self) -> np.ndarray:
        sizes = [len(character.encode()) for character in self.alphabet]
        if self.eot_id is not None:
            sizes.append(0)
        return np.array(sizes)

    def to_dict(self) -> dict[str, Any]:
        return _stored("char", alphabet=self.alphabet, eot=int(self.eot_id is not None))

    def to_backend(self) -> Backend:
        # With an unknown token outside the vocabulary, BPE refuses a new character instead of dropping it.
        backend = Backend(models.BPE(_numbered(self._symbols), [], unk_token="<unk>"))
        backend.decoder = decoders.Fuse()
        return _finish(backend, self.eot_id)


class ByteTokenizer(Tokenizer):
    """One id for each byte of UTF-8, and then end-of-text."""

    def __init__(self, eot: bool = True) -> None:
        self.vocab_size = 257 if eot else 256
        self.eot_id = 256 if eot else None

    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        encoded = [text.encode() for text in texts]
        ids = np.frombuffer(b"".join(encoded), np.uint8)
        return ids.astype(self.dtype), np.fromiter(map(len, encoded), np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        data = bytearray()
        for i in map(int, ids):
            if i < 256:
                data.append(i)
            elif i == self.eot_id:
                data += END_OF_TEXT.encode()
        return data.decode(errors="replace")

    @cached_property
    def token_bytes(self) -> np.ndarray:
        return (np.arange(self.vocab_size) < 256).astype(np.int64)

    def to_dict(self) -> dict[str, Any]:
        return _stored("byte", eot=int(self.eot_id is not None))

    def to_backend(self) -> Backend:
        # ByteLevel spells a printable byte as itself, and the others, in order, from U+0100 on.
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        stand_ins = (symbol for symbol in alphabet if ord(symbol) > 255)
        symbols = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
        if self.eot_id is not None:
            symbols.append(END_OF_TEXT)
        backend = Backend(models.BPE(_numbered(symbols), []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        return _finish(backend, self.eot_id)


def _numbered(symbols: Sequence[str]) -> dict[str, int]:
    return {symbol: i for i, symbol in enumerate(symbols)}


def _finish(backend: Backend, eot_id: int | None) -> Backend:
    """Sets a backend up to encode a corpus whole and as it is."""
    special = [i for i, token in backend.get_added_tokens_decoder().items() if token.special]
    if eot_id is not None and eot_id not in special:
        backend.add_special_tokens([backend.id_to_token(eot_id)])
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True  # a special token's spelling in a corpus is text
    return backend


class SubwordTokenizer(Tokenizer):
    """Any tokenizer of the `tokenizers` library, given as the text of its tokenizer.json."""

    def __init__(self, definition: str, eot_id: int | None, parsed: Backend | None = None) -> None:
        """`parsed` is the definition's backend, if the caller has one already. It is taken over."""
        self.definition = definition
        self.eot_id = eot_id
        self._backend = self.to_backend() if parsed is None else _finish(parsed, eot_id)
        self.vocabulary = self._backend.get_vocab()
        self.vocab_size = max(self.vocabulary.values()) + 1

    def __reduce__(self) -> tuple[Any, ...]:
        return tokenizer_from_dict, (self.to_dict(),)  # the library's pickle loses our settings

    def reading_markers(self) -> "SubwordTokenizer":
        """A copy for which a special token's spelling in a text is that token."""
        copy = tokenizer_from_dict(self.to_dict())
        assert isinstance(copy, SubwordTokenizer)
        copy._backend.encode_special_tokens = False
        return copy

    @cached_property
    def special_spellings(self) -> tuple[str, ...]:
        added = self._backend.get_added_tokens_decoder().values()
        return tuple(token.content for token in added if token.special)

    @cached_property
    def unknown_id(self) -> int | None:
        model = json.loads(self.definition)["model"]
        if model.get("unk_token"):
            return self._backend.token_to_id(model["unk_token"])
        return model.get("unk_id")

    def encode(self, text: str, start: bool = True) -> list[int]:
        ids = super().encode(text, start=False)
        if self.unknown_id in ids:
            _, offsets = self.encode_with_offsets(text)
            first, _ = offsets[ids.index(self.unknown_id)]
            raise unknown_character(text[first])
        return [*self.start_ids, *ids] if start else ids

    @cached_property
    def _word_encoder(self) -> WordEncoder | None:
        is_faster = has_few_cores() and can_encode_by_words(self._backend)
        return WordEncoder(self._backend, self.dtype) if is_faster else None

    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        try:
            if self._word_encoder is not None:
                return self._word_encoder.encode_batch(texts)
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library has no narrower type for a missing unknown token
            for character in dict.fromkeys(chain.from_iterable(texts)):
                if self._backend.token_to_id(character) is None:
                    raise unknown_character(character) from error
            raise
        lengths = np.fromiter(map(len, encodings), np.int64)
        ids = np.fromiter(chain.from_iterable(each.ids for each in encodings), self.dtype, lengths.sum())
        return ids, lengths

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, list[tuple[int, int]]]:
        """The ids, and the characters that each stands for."""
        try:
            encoding = self._backend.encode(text, add_special_tokens=False)
        except Exception:
            self.encode_batch([text])  # this raises an error that names the unknown character
            raise
        return np.array(encoding.ids, self.dtype), encoding.offsets

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(i) for i in ids], skip_special_tokens=False)

    @cached_property
    def token_bytes(self) -> np.ndarray:
        byte_level = "ByteLevel(" in f"{self._backend.pre_tokenizer!r} {self._backend.decoder!r}"
        sizes = np.zeros(self.vocab_size, np.int64)
        for token, i in self.vocabulary.items():
            if byte_level:
                sizes[i] = len(token)
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                sizes[i] = 1
            else:  # a decoder drops the space before a first token, so measure a second one
                sizes[i] = len(self.decode([i, i]).encode()) - len(self.decode([i]).encode())
        for i, added in self._backend.get_added_tokens_decoder().items():
            sizes[i] = 0 if added.special else len(added.content.encode())
        return sizes

    def to_dict(self) -> dict[str, Any]:
        stored = _stored("subword", definition=self.definition)
        if self.eot_id is not None:
            stored["eot_id"] = self.eot_id
        return stored

    def to_backend(self) -> Backend:
        return _finish(Backend.from_str(self.definition), self.eot_id)


@dataclass(frozen=True)
class Publication:
    """What transformers knows of a tokenizer besides its tokenizer.json, as plain data."""

    start_ids: list[int] = field(default_factory=list)
    chat_template: ChatTemplate | None = None
    special_tokens: dict[str, Any] = field(default_factory=dict)  # spellings, by names such as bos_token
    options: dict[str, Any] = field(default_factory=dict)  # those of KEPT_OPTIONS
    # These two come with an imported model: the token ids of its config.json, and its generation_config.json.
    config_ids: dict[str, Any] | None = None
    generation: dict[str, Any] | None = None


class PublishedTokenizer(SubwordTokenizer):
    """A tokenizer as transformers built it. Only chats, `evaluate` and `export` need transformers again."""

    def __init__(self, definition: str, eot_id: int | None, publication: Publication) -> None:
        super().__init__(definition, eot_id)
        self.publication = publication
        self.start_ids = publication.start_ids
        self.chat_template = publication.chat_template

    @property
    def stop_ids(self) -> list[int]:
        declared = as_id_list((self.publication.generation or {}).get("eos_token_id"))
        return list(dict.fromkeys([*declared, *super().stop_ids]))

    def to_dict(self) -> dict[str, Any]:
        return _stored(
            "published", definition=self.definition, eot_id=self.eot_id, **asdict(self.publication)
        )

    @cached_property
    def in_transformers(self) -> "PreTrainedTokenizerFast":
        return to_transformers_tokenizer(self, self.publication)


def as_id_list(ids: int | list[int] | None) -> list[int]:
    """transformers allows all three forms for `eos_token_id`."""
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)


def start_ids_of(backend: Backend) -> list[int]:
    """The tokens that the backend's post-processor puts before a text."""
    if not backend.num_special_tokens_to_add(False):
        return []
    encoding = backend.encode("a")
    is_added = [*encoding.special_tokens_mask, 0]
    return encoding.ids[: is_added.index(0)]


def to_transformers_tokenizer(tokenizer: Tokenizer, publication: Publication) -> "PreTrainedTokenizerFast":
    backend = tokenizer.to_backend()
    if start_ids_of(backend) != publication.start_ids:  # the model was trained without them
        backend.post_processor = None
    arguments = {name: value for name, value in publication.options.items() if name in KEPT_OPTIONS}
    if tokenizer.eot_id is not None:
        arguments["eos_token"] = backend.id_to_token(tokenizer.eot_id)
    for name, spelling in publication.special_tokens.items():
        if name.endswith(("_token", "_special_tokens")):
            arguments[name] = spelling
    return import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=publication.chat_template,
        # transformers 4 writes this argument into the pre-tokenizer when it loads an export.
        add_prefix_space=getattr(backend.pre_tokenizer, "add_prefix_space", False),
        **arguments,
    )


def train_bpe(texts: Iterable[str], vocab_size: int, eot: bool = True) -> SubwordTokenizer:
    """Learn a byte-level BPE (Radford et al., 2019) of at most `vocab_size` tokens."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[END_OF_TEXT] if eot else [],
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return SubwordTokenizer(backend.to_str(), backend.token_to_id(END_OF_TEXT))


def tokenizer_from_dict(stored: Mapping[str, Any]) -> Tokenizer:
    """The inverse of `Tokenizer.to_dict`."""
    fields = dict(stored)
    version = fields.pop("version", None)
    kind = fields.pop("kind", None)
    if kind not in STORED_VERSIONS or version != STORED_VERSIONS[kind]:
        raise UserError(
            f"cannot read a stored tokenizer of kind {kind!r}, version {version}. Upgrade moe-lightning"
        )
    if kind == "char":
        return CharTokenizer(fields["alphabet"], bool(fields["eot"]))
    if kind == "byte":
        return ByteTokenizer(bool(fields["eot"]))
    definition = fields.pop("definition")
    eot_id = fields.pop("eot_id", None)
    if kind == "subword":
        return SubwordTokenizer(definition, eot_id)
    return PublishedTokenizer(definition, eot_id, Publication(**fields))
