"""Characters, bytes and subwords behind one interface, and their stored form."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, trainers

from moe_lightning.errors import UserError

STORED_VERSION = 2
CHAT_KEYS = ("chat_template", "special_tokens")  # of a stored tokenizer. Plain text does not depend on them
CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
BESIDE_THE_TOKENIZER = (CONFIG_FILE, TEMPLATE_FILE)
END_OF_TEXT = "<|endoftext|>"
USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class Tokenizer(ABC):
    """Turns text into ids and back. No text, not even the token's own spelling, encodes to end-of-text."""

    vocab_size: int
    eot_id: int | None
    chat_template: str | None = None
    special_tokens: Mapping[str, str | list[str]] = {}  # spellings by transformers' names, such as bos_token

    @property
    def special_spellings(self) -> list[str]:
        spellings = []
        for value in self.special_tokens.values():
            spellings += [value] if isinstance(value, str) else value
        return spellings

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special token added."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise unknown_character(text[error.start]) from None
        ids, _ = self.encode_batch([text])
        return ids.tolist()

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts, end to end, and how many belong to each."""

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

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self._symbols[i] for i in map(int, ids) if i < self.vocab_size)

    @cached_property
    def token_bytes(self) -> np.ndarray:
        sizes = [len(character.encode()) for character in self.alphabet]
        if self.eot_id is not None:
            sizes.append(0)
        return np.array(sizes)

    def to_dict(self) -> dict[str, Any]:
        eot = int(self.eot_id is not None)
        return {"version": STORED_VERSION, "kind": "char", "alphabet": self.alphabet, "eot": eot}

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
        return {"version": STORED_VERSION, "kind": "byte", "eot": int(self.eot_id is not None)}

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
    if eot_id is not None:
        backend.add_special_tokens([backend.id_to_token(eot_id)])
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True  # a special token's spelling in a corpus is text
    return backend


class SubwordTokenizer(Tokenizer):
    """Any tokenizer of the `tokenizers` library, given as the text of its tokenizer.json.

    `eot` is the id of its end-of-text token, or spellings of which the first that it knows is taken.
    """

    def __init__(
        self,
        definition: str,
        eot: int | Sequence[str] | None,
        chat_template: str | None = None,
        special_tokens: Mapping[str, str | list[str]] | None = None,
    ) -> None:
        self.definition = definition
        self.chat_template = chat_template
        backend = Backend.from_str(definition)
        self._vocabulary = backend.get_vocab()
        self.special_tokens = self._in_vocabulary(special_tokens or {})
        if isinstance(eot, Sequence):
            eot = next((self._vocabulary[name] for name in eot if name in self._vocabulary), None)
        self.eot_id = eot
        self.vocab_size = max(self._vocabulary.values()) + 1
        self._backend = _finish(backend, eot)

    def _in_vocabulary(self, special_tokens: Mapping[str, str | list[str]]) -> dict[str, str | list[str]]:
        known: dict[str, str | list[str]] = {}
        for name, value in special_tokens.items():
            if not isinstance(value, str):
                known[name] = [spelling for spelling in value if spelling in self._vocabulary]
            elif value in self._vocabulary:
                known[name] = value
        return known

    def __reduce__(self) -> tuple[Any, ...]:
        return tokenizer_from_dict, (self.to_dict(),)  # the library's pickle loses our settings

    @cached_property
    def unknown_id(self) -> int | None:
        model = json.loads(self.definition)["model"]
        if model.get("unk_token"):
            return self._backend.token_to_id(model["unk_token"])
        return model.get("unk_id")

    def encode(self, text: str) -> list[int]:
        ids = super().encode(text)
        if self.unknown_id in ids:
            _, offsets = self.encode_with_offsets(text)
            start, _ = offsets[ids.index(self.unknown_id)]
            raise unknown_character(text[start])
        return ids

    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        try:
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
        for token, i in self._vocabulary.items():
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
        stored: dict[str, Any] = {"version": STORED_VERSION, "kind": "subword", "definition": self.definition}
        if self.eot_id is not None:
            stored["eot_id"] = self.eot_id
        if self.chat_template or self.special_tokens:
            stored["chat_template"] = self.chat_template
            stored["special_tokens"] = self.special_tokens
        return stored

    def to_backend(self) -> Backend:
        return _finish(Backend.from_str(self.definition), self.eot_id)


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
    version = stored.get("version")
    kind = stored.get("kind")
    if version != STORED_VERSION or kind not in ("char", "byte", "subword"):
        raise UserError(
            f"cannot read a stored tokenizer of kind {kind!r}, version {version}. Upgrade moe-lightning"
        )
    if kind == "char":
        return CharTokenizer(stored["alphabet"], bool(stored["eot"]))
    if kind == "byte":
        return ByteTokenizer(bool(stored["eot"]))
    return SubwordTokenizer(
        stored["definition"], stored.get("eot_id"), stored.get("chat_template"), stored.get("special_tokens")
    )


def is_same_tokenizer(stored: Mapping[str, Any] | None, tokenizer: Tokenizer) -> bool:
    """Whether `tokenizer` is the stored one. It may add a chat template where the stored one has none."""
    if stored is None:
        return False
    current = tokenizer.to_dict()
    keys = {*stored, *current}
    if not any(stored.get(key) for key in CHAT_KEYS):
        keys.difference_update(CHAT_KEYS)
    return all(stored.get(key) == current.get(key) for key in keys)


def load_tokenizer(name_or_path: str | Path) -> Tokenizer:
    """Load a tokenizer.json, a folder that holds one, or a model's tokenizer from the Hub."""
    path = Path(name_or_path).expanduser()
    if not path.exists() and path.suffix != ".json":
        path = _download(str(name_or_path))
    file = path / "tokenizer.json" if path.is_dir() else path
    config_file = file.with_name(CONFIG_FILE)
    try:
        definition = file.read_text("utf-8-sig")
        config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
        template = _chat_template(file.with_name(TEMPLATE_FILE), config)
        special_tokens = _special_tokens(config)
        declared_end = special_tokens.get("eos_token")
        end_tokens = [declared_end] if isinstance(declared_end, str) else USUAL_END_TOKENS
        return SubwordTokenizer(definition, end_tokens, template, special_tokens)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(
            f"cannot read the tokenizer in {file}: {getattr(error, 'strerror', error)}. "
            "Set --data.tokenizer to char, byte, bpe, a Hub name or a tokenizer.json"
        ) from error


def _chat_template(file: Path, config: Mapping[str, Any]) -> str | None:
    template = file.read_text("utf-8") if file.exists() else config.get("chat_template")
    if isinstance(template, list):
        by_name = {each["name"]: each["template"] for each in template}
        template = by_name.get("default")
    return template or None


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str | list[str]]:
    """The special tokens of a tokenizer_config.json. Its extra ones are either named or in a list."""
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    named = {**config, **extra} if isinstance(extra, dict) else config
    tokens: dict[str, str | list[str]] = {}
    for name, token in named.items():
        spelling = _spelling(token)
        if name.endswith("_token") and spelling and isinstance(spelling, str):
            tokens[name] = spelling
    if extra and isinstance(extra, list):
        tokens["extra_special_tokens"] = [_spelling(token) for token in extra]
    return tokens


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _download(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        file = hf_hub_download(name, "tokenizer.json")
    except Exception as error:  # a bad name, no such model, no access or no network
        raise UserError(
            f"the tokenizer {name!r} is not char, byte, bpe or a file, and the Hub gave no "
            f"tokenizer.json for it ({type(error).__name__}). Check --data.tokenizer and the network"
        ) from error
    for other in BESIDE_THE_TOKENIZER:
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(name, other)  # it lands beside tokenizer.json
    return Path(file)
