"""Looks for validation text in a stream's training files. A stream is not read ahead, so it goes by files."""

from collections.abc import Sequence

from moe_lightning.data.held_out import describe_few_files, warn_if_unrepresentative, warn_of_leak
from moe_lightning.data.sources.mix import Listings, WeightedSource
from moe_lightning.data.sources.source import SourceFile
from moe_lightning.data.stream.source import StreamedSource

COMPARED_BYTES = 1 << 16  # at the start of files that have one size


def check_held_out(
    mix: Sequence[WeightedSource], listings: Listings, streams: Sequence[StreamedSource]
) -> str | None:
    """Warns of validation text that is unlike the rest, or is trained on. Returns the leak, if any."""
    train: list[SourceFile] = []
    validation: list[SourceFile] = []
    held_out: list[SourceFile] = []
    for entry, stream in zip(mix, streams, strict=True):
        train += stream.files[stream.start.file :]
        if entry.validation is not None:
            validation += listings[entry.validation]
        else:
            first_files = stream.files[: stream.start.file + 1]
            held_out += first_files
            finding = describe_few_files(entry.source, stream.files, first_files)
            warn_if_unrepresentative(entry.name, finding, "Set --data.val_source, or mix the files by weight")
    leak = _describe_copy(train, validation, held_out)
    warn_of_leak(leak)
    return leak


def _describe_copy(
    train: Sequence[SourceFile], validation: Sequence[SourceFile], held_out: Sequence[SourceFile]
) -> str | None:
    """`held_out` are the files of a training source whose start is validated on."""
    scored = [*validation, *held_out]
    sizes = {file.size for file in scored if file.size}
    trained: dict[int, list[SourceFile]] = {}
    for file in train:
        if file.size in sizes:
            trained.setdefault(_content_hash(file), []).append(file)
    for file in scored:
        for copy in trained.get(_content_hash(file), []):
            # Training goes on in the file whose start is held out, and that is no leak.
            if copy != file or file in validation:
                return f"validation reads {file.path}, and training the same text in {copy.path}"
    return None


def _content_hash(file: SourceFile) -> int:
    if file.is_remote:
        return hash((file.size, file.stamp or file.path))
    with open(file.path, "rb") as content:
        return hash((file.size, content.read(COMPARED_BYTES)))
