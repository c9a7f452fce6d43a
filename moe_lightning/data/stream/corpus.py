"""A streamed corpus, and its cursor."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from moe_lightning.data.cache import fingerprint
from moe_lightning.data.corpus import Corpus, Gather, Layout
from moe_lightning.data.held_out.calibration import read_ahead
from moe_lightning.data.held_out.cutting import is_record
from moe_lightning.data.held_out.excerpts import TextDigest, TrainedText, ValidationText
from moe_lightning.data.packing import Documents, Rows
from moe_lightning.data.previews import Preview, preview_sources
from moe_lightning.data.readers.surveys import find_feature
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.sources.mix import Listings, list_sources
from moe_lightning.data.sources.source import SourceFile
from moe_lightning.data.stream.holding_out import TextInMemory, look_ahead, open_sources
from moe_lightning.data.stream.lanes import State, lane_batches
from moe_lightning.data.stream.source import Position, SourceReader, StreamedSource
from moe_lightning.data.stream.strands import Lane
from moe_lightning.data.tokenize.encoding import Encoder
from moe_lightning.data.tokenize.marks import ids_of
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.data.vocabulary import ready_tokenizer
from moe_lightning.errors import UserError

CURSOR_VERSION = 2
DEFAULT_SHUFFLE_BUFFER = 1 << 22
HEAD_BYTES = 1 << 16
COUNTED_RECORDS = 500  # of those that are read ahead, to see how many are too long
FIRST_CHARACTERS = 1 << 20  # in which a file of tokens must end a document
COMPARED_CHARACTERS = 1 << 26  # of a stream's training text, where another text is looked for in it


@dataclass(frozen=True)
class StreamCursor:
    """Where one process's lanes go on."""

    next_lane: int  # the one whose batch is due
    lanes: tuple[State, ...]
    shuffle_buffer: int  # the lanes' states hold only for the size that they began with


def is_stream_cursor(saved: dict[str, Any]) -> bool:
    return "processes" in saved


class StreamedCorpus(Corpus[StreamCursor]):
    sources: Sequence[StreamedSource]

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: DataSettings,
        sources: list[StreamedSource],
        previews: list[Preview],
        listings: Listings,
    ) -> None:
        self._new_encoder = partial(Encoder, tokenizer, settings.separator_text, settings.markers)
        super().__init__(tokenizer, sources, previews, listings)
        # A stream has no hash of its text. But a cursor is surely wrong in files of other sizes, or in a
        # source that starts with other bytes.
        self.sizes_hash = fingerprint([[file.size for file in source.files] for source in sources])
        self.heads = [_hash_of_head(source.files[0]) for source in sources]

    def trained_text(self) -> list[TrainedText] | None:
        """A large stream would take too long to read."""
        trained: list[TrainedText] = []
        for source in self.sources:
            if sum(file.size for file in source.files) > COMPARED_CHARACTERS:
                return None
            read = (piece for position, piece in source.reader.pieces(source.start) if position.token == 0)
            pieces, is_all = read_ahead(read, COMPARED_CHARACTERS)
            if not is_all:
                return None
            trained.append(TextInMemory(pieces))
        return trained

    def held_out_text(self, source: int) -> Sequence[ValidationText]:
        return self.sources[source].held_out

    def _text_sha256(self, source: int) -> str:
        return str(TextDigest(self.sources[source].held_out))

    def _bytes_per_token(self, source: int) -> float:
        """An estimate, from the held-out text."""
        tokens = np.concatenate([text.tokens for text in self.sources[source].held_out])
        return float(self.tokenizer.token_bytes[ids_of(tokens)].mean())

    def _first_piece(self, source: int) -> np.ndarray:
        return self._first_tokens(source, characters=1)

    def _first_tokens(self, source: int, characters: int = FIRST_CHARACTERS) -> np.ndarray:
        streamed = self.sources[source]
        whole = SourceReader(streamed.reader.source, streamed.files)
        pieces, _ = read_ahead((piece for _, piece in whole.pieces(Position())), characters)
        tokens, _ = self._new_encoder().encode(pieces)
        return tokens

    def _pack_training(self, source: int, context_length: int) -> Rows | None:
        """These rows are not trained on. They tell how many records of the stream are too long."""
        streamed = self.sources[source]
        if not streamed.is_packed:
            return None
        ahead, _ = look_ahead(streamed.reader.source, streamed.files)
        spread = ahead[:: math.ceil(len(ahead) / COUNTED_RECORDS)]
        tokens, lengths = self._new_encoder().encode(spread)
        documents = Documents(lengths.cumsum(), np.array([is_record(piece) for piece in spread]))
        return Rows(tokens, documents, context_length)

    def check_length(self, context_length: int) -> None:
        encoder = self._new_encoder()
        for source in self.sources:
            source.check_length(encoder, context_length)

    def check_loaders(self, layout: Layout) -> None:
        for source in self.sources:
            source.check_lanes(layout.world_size * layout.loaders_per_process)

    def first_cursor(self, layout: Layout) -> StreamCursor:
        lanes: list[State] = [{} for _ in range(layout.loaders_per_process)]
        shuffle_buffer = DEFAULT_SHUFFLE_BUFFER if layout.shuffle_buffer is None else layout.shuffle_buffer
        return StreamCursor(next_lane=0, lanes=tuple(lanes), shuffle_buffer=shuffle_buffer)

    def batches(self, cursor: StreamCursor, layout: Layout, worker: int) -> Iterator[tuple[np.ndarray, str]]:
        loaders = layout.loaders_per_process
        own = (worker + cursor.next_lane) % loaders  # the loader starts with worker 0, whichever lane is due
        lane = Lane(
            number=layout.rank * loaders + own,
            lanes=layout.world_size * loaders,
            encoder=self._new_encoder(),
            context_length=layout.context_length,
            seed=layout.seed,
            shuffle_buffer=cursor.shuffle_buffer,
        )
        for windows, state in lane_batches(self.sources, lane, layout.batch_size, cursor.lanes[own]):
            yield windows, json.dumps([own, state])  # as text, so that nothing on the way walks through it

    def advance(self, cursor: StreamCursor, layout: Layout, update: str | None) -> StreamCursor:
        if update is None:  # the batch came from a subclass's own loader
            return cursor
        lane, state = json.loads(update)
        lanes = list(cursor.lanes)
        lanes[lane] = state
        return replace(cursor, next_lane=(lane + 1) % len(lanes), lanes=tuple(lanes))

    def save_cursor(self, cursor: StreamCursor, layout: Layout, gather: Gather) -> dict[str, Any]:
        return {
            "version": CURSOR_VERSION,
            "num_workers": layout.num_workers,
            "shuffle_buffer": cursor.shuffle_buffer,
            "files": self.sizes_hash,
            "heads": self.heads,
            "processes": gather({"next_lane": cursor.next_lane, "lanes": list(cursor.lanes)}),
        }

    def check_saved(self, saved: dict[str, Any], layout: Layout) -> None:
        if saved.get("version") != CURSOR_VERSION:
            raise UserError(
                f"cannot read a stream's cursor of version {saved.get('version')}. Upgrade moe-lightning"
            )
        for name in ("num_workers", "shuffle_buffer"):
            value = getattr(layout, name)
            if value is not None and value != saved[name]:
                raise UserError(
                    f"this run streamed its data with data.{name}={saved[name]}, and cannot "
                    f"continue with {value}. Set it as it was"
                )
        has_other_heads = saved["heads"] is not None and saved["heads"] != self.heads  # None is unknown
        if saved["files"] != self.sizes_hash or has_other_heads:
            raise UserError(
                "the files of data.source have changed since this run streamed them. "
                "Restore them, or start a new run"
            )
        if saved.get("ignored_features"):
            self._refuse_features()

    def _refuse_features(self) -> None:
        for source in self.sources:
            found = find_feature(source.reader.source, source.files)
            if found is not None:
                file, feature = found
                raise UserError(
                    f"{file.path} is now read with {feature}, so it gives other text than this run streamed"
                )

    def load_cursor(self, saved: dict[str, Any], layout: Layout) -> StreamCursor:
        processes = saved["processes"]
        if len(processes) != layout.world_size:
            raise UserError(
                f"this run streamed its data to {len(processes)} process(es), and cannot continue with "
                f"{layout.world_size}. Set trainer.devices and trainer.num_nodes as they were"
            )
        own = deepcopy(processes[layout.rank])
        return StreamCursor(own["next_lane"], tuple(own["lanes"]), saved["shuffle_buffer"])


def _hash_of_head(file: SourceFile) -> str | None:
    if file.is_remote:
        return None
    with open(file.path, "rb") as content:
        return hashlib.sha256(content.read(HEAD_BYTES)).hexdigest()


def open_stream(settings: DataSettings, tokenizer: Tokenizer | None = None) -> StreamedCorpus:
    """Lists the files and reads the validation text. A given tokenizer overrides the one in the settings."""
    tokenizer = tokenizer or ready_tokenizer(settings)
    mix = settings.weighted_sources()
    listings = list_sources(mix)
    previews = preview_sources(listings, use_cache=False)
    sources = open_sources(mix, listings, settings, tokenizer)
    own_previews = [previews[entry.source] for entry in mix]
    return StreamedCorpus(tokenizer, settings, sources, own_previews, listings)
