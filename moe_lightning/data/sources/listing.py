"""Lists the files that a source's name stands for."""

import glob
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from moe_lightning.data.sources.formats import (
    COMPRESSION_SUFFIXES,
    MAX_LFS_POINTER_BYTES,
    format_by_suffix,
    indexed_file,
    is_hidden,
    is_metadata_file,
    refuse_lfs_pointer,
    with_indexes,
)
from moe_lightning.data.sources.hub import has_data_set_card, hub_files, hub_splits
from moe_lightning.data.sources.source import BUILT_IN, Source, SourceFile
from moe_lightning.data.sources.splits import SPLIT_OF_WORD, Splits, splits_in_layout
from moe_lightning.data.sources.standard_library import standard_library_files
from moe_lightning.errors import UserError, warn

# `datasets` leaves such a copy of a saved data set beside it after each `map`.
DATASETS_CACHE_FILE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
NAMES_IN_A_WARNING = 3


def list_files(source: Source) -> list[SourceFile]:
    """The source's files, in the order in which they are read."""
    files = _files_of_part(source) or [file for name in source.paths for file in _expand(name, source)]
    files = with_indexes(files)
    files = _without_repeats_or_validation(files, source)
    files = files[: source.max_shards]
    for file in files:
        if file.size < MAX_LFS_POINTER_BYTES and not file.is_remote and os.access(file.path, os.R_OK):
            refuse_lfs_pointer(Path(file.path).read_bytes(), file.path)
    return files


def validation_split(source: Source, asks_hub: bool) -> Source | None:
    """The source's own validation part, if it has one and names no split."""
    if source.split is not None:
        return None
    loose = _loose_names(source) if "validation" in _loose_parts(source) else {}
    split_of_name = {
        name: "validation" if name in loose else _own_split(name, source, ["validation"], asks_hub)
        for name in source.paths
    }
    split = next(filter(None, split_of_name.values()), None)
    if split is None:
        return None
    paths = tuple(name for name in source.paths if split_of_name[name] == split)
    return replace(source, paths=paths, split=split, max_shards=None)


def held_out_split(paths: Sequence[str]) -> str | None:
    """The name of the validation part of these files, or else of their test part, if they have either."""
    source = Source(tuple(paths))
    parts = _loose_parts(source)
    if parts:
        return "validation" if "validation" in parts else "test"
    found = {_own_split(name, source, ["validation", "test"], asks_hub=True) for name in paths}
    return found.pop() if len(found) == 1 else None


def _own_split(name: str, source: Source, wanted: Sequence[str], asks_hub: bool) -> str | None:
    """What a folder or a data set calls the first of the wanted parts that it has."""
    path = Path(name).expanduser()
    splits: Collection[str | None] = _splits(path, source)
    if asks_hub and path.is_dir() and has_data_set_card(path):
        splits = hub_splits(str(path.resolve()), source.subset, source.revision)
    elif asks_hub and not path.exists() and _could_be_on_the_hub(name):
        splits = hub_splits(name, source.subset, source.revision)
    for part in wanted:
        for split in splits:
            if SPLIT_OF_WORD.get(split or "") == part:
                return split
    return None


def _loose_names(source: Source) -> dict[str, list[Path]]:
    """The files of each name that has no parts of its own: a file, a glob or a plain folder."""
    loose = {}
    for name in source.paths:
        path = Path(name).expanduser()
        if name == BUILT_IN:
            continue
        if path.is_file():
            loose[name] = [path]
        elif not path.exists() and (tokens := indexed_file(path)):
            loose[name] = [tokens]
        elif not path.exists() and _is_glob(name):
            loose[name] = _matching_files(path)
        elif (
            path.is_dir() and len(source.paths) > 1 and not (has_data_set_card(path) or _splits(path, source))
        ):
            loose[name] = _files_in(path)
    return {name: [file.absolute() for file in files] for name, files in loose.items()}


def _loose_parts(source: Source) -> Splits:
    """The parts that those files have together."""
    if not source.by_parts or source.subset or source.revision:
        return {}
    files = [file for found in _loose_names(source).values() for file in found]
    files = [file for file in files if not is_metadata_file(file.name)]
    if not files:
        return {}
    return splits_in_layout(files, Path(os.path.commonpath([file.parent for file in files])))


def _files_of_part(source: Source) -> list[SourceFile]:
    """The files of the part that is asked for. There are none unless a glob or a list has parts."""
    parts = _loose_parts(source)
    split = SPLIT_OF_WORD.get(source.split or "train")
    if split is None or split not in parts:
        return []
    wanted = set(parts[split])
    if split == "train":  # the user has named these, and nothing says that they are held out
        wanted.update(parts.get(None, ()))
    loose = _loose_names(source)
    files = []
    for name in source.paths:
        if loose.get(name):
            files += [_local_file(file) for file in loose[name] if file in wanted]
        else:
            files += _expand(name, source)
    return files


def _is_glob(name: str) -> bool:
    return re.search(r"[*?[]", name) is not None


def _matching_files(pattern: Path) -> list[Path]:
    return [file for file in sorted(matches(pattern)) if file.is_file()]


def matches(pattern: Path) -> Iterator[Path]:
    """What a glob matches. A folder that exists stands for itself, though its name may hold brackets."""
    folder = next((parent for parent in pattern.parents if parent.is_dir()), Path())
    rest = str(pattern).removeprefix(os.path.join(folder, ""))
    return (folder / name for name in glob.iglob(rest, root_dir=folder, recursive=True))


def _without_repeats_or_validation(files: list[SourceFile], source: Source) -> list[SourceFile]:
    validated = set()
    if source.without is not None:
        validated = {_real_path(file) for file in list_files(source.without)}
    kept: dict[str, SourceFile] = {}
    for file in files:
        path = _real_path(file)
        if path not in validated:
            kept.setdefault(path, file)
    if not kept:
        raise UserError(
            f"every file of {source.name} is validated on too. Name other files in data.val_source or "
            "data.val_split, or set them to null to hold out a part of the source"
        )
    return list(kept.values())


def _real_path(file: SourceFile) -> str:
    return file.path if file.is_remote else os.path.realpath(file.path)


def _splits(folder: Path, source: Source) -> Splits:
    """The files of each split of a folder. It is empty for a folder whose splits `datasets` is to find."""
    if source.subset or source.revision or not folder.is_dir() or has_data_set_card(folder):
        return {}
    files = [file for file in _files_in(folder) if not is_metadata_file(file.name)]
    splits = splits_in_layout(files, folder)
    if (folder / "dataset_dict.json").is_file():  # `save_to_disk` has a subfolder for each split, of any name
        for name, group in groupby(files, lambda file: file.relative_to(folder).parts[0]):
            splits[name] = list(group)
    return splits


def _expand(name: str, source: Source) -> list[SourceFile]:
    """The files of one name: the built-in corpus, a folder, a file, a glob or a data set on the Hub."""
    path = Path(name).expanduser()
    hub_settings = [key for key in ("subset", "split", "revision") if getattr(source, key) is not None]
    if name == BUILT_IN:
        files = standard_library_files()
    elif path.is_dir():
        files = _files_of_split(path, name, source)
        if files:
            return [_local_file(file) for file in files]
        if hub_settings or has_data_set_card(path):
            return _data_set_files(str(path.resolve()), source)
        files = _corpus_files_in(path)
    elif path.exists():  # this comes before globbing, since a file's name may hold brackets
        files = [path]
    elif tokens := indexed_file(path):
        files = [tokens]
    elif _is_glob(name):
        files = _matching_files(path)
    elif _could_be_on_the_hub(name):
        return _data_set_files(name, source)
    else:
        raise UserError(
            f"there is no file or folder {name}. Check the path in data.source or data.val_source; "
            "a Hub data set is named as OWNER/NAME"
        )
    if not files:
        raise UserError(f"no files were found in {name}. Check the path in data.source or data.val_source")
    if hub_settings:
        raise UserError(
            f"{name} is not a Hub data set, so it has no {hub_settings[0]}. "
            "Set data.subset, data.split, data.val_split and data.revision to null"
        )
    return [_local_file(file) for file in files]


def _files_of_split(folder: Path, name: str, source: Source) -> list[Path]:
    """The files of the split that the source asks for. There are none if the folder has no such split."""
    splits = _splits(folder, source)
    split = source.split or "train"
    files = splits.get(split) or splits.get(SPLIT_OF_WORD.get(split, split), [])
    if files and source.split is None and None in splits:
        names = _first_names(splits[None], folder)
        warn(f"training reads the train part of {name}, and not {names}. To read those too, name '{name}/**'")
    return files


def _could_be_on_the_hub(name: str) -> bool:
    """Hub names are OWNER/NAME. One that ends like a file, or starts with a folder, is a mistyped path."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return False
    if format_by_suffix(name) != "text":
        return False
    if name.lower().endswith((".txt", ".md", ".zip", *COMPRESSION_SUFFIXES)):
        return False
    return not Path(name).parent.is_dir()


def _data_set_files(name: str, source: Source) -> list[SourceFile]:
    files = hub_files(name, source.subset, source.split or "train", source.revision)
    return [
        file if file.is_remote else replace(_local_file(Path(file.path)), card=file.card) for file in files
    ]


def _local_file(path: Path) -> SourceFile:
    if not path.is_file():
        raise UserError(
            f"{path} is not a regular file, and a corpus is read more than once. Save it to a file"
        )
    status = path.stat()
    return SourceFile(os.path.abspath(path), status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")


def _files_in(folder: Path) -> list[Path]:
    files = []
    for name in glob.glob("**", root_dir=folder, recursive=True):
        file = folder / name
        if not (is_hidden(name) or file.is_dir() or DATASETS_CACHE_FILE.fullmatch(file.name)):
            files.append(file)
    return sorted(files)


def _corpus_files_in(folder: Path) -> list[Path]:
    """A README or a licence is left out beside records, but among plain texts it is one more text."""
    files = _files_in(folder)
    corpus = [file for file in files if not is_metadata_file(file.name)]
    metadata = sorted({file.name for file in files if is_metadata_file(file.name)})
    has_plain_text = any(format_by_suffix(file.name) == "text" for file in corpus)
    if has_plain_text or not corpus or not metadata:
        return files
    warn(f"left out {', '.join(metadata)} in {folder}, as not part of the corpus")
    return corpus


def _first_names(files: list[Path], folder: Path) -> str:
    names = ", ".join(str(file.relative_to(folder)) for file in files[:NAMES_IN_A_WARNING])
    if len(files) > NAMES_IN_A_WARNING:
        names += f" and {len(files) - NAMES_IN_A_WARNING:,} more"
    return names
