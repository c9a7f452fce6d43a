"""The files of a Hub data set's split.

`datasets` knows the Hub's layouts, so it finds the files. Our own readers then read them, because its
readers retype cells such as `NA`, `007` and dates.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from moe_lightning.data.cache import entry_folder
from moe_lightning.data.sources.cards import card_settings
from moe_lightning.data.sources.retries import first_line, outage_kind, with_retries
from moe_lightning.data.sources.source import SourceFile
from moe_lightning.errors import UserError


def has_data_set_card(folder: Path) -> bool:
    """Whether the folder's README declares subsets or splits, as that of a clone from the Hub does."""
    card = folder / "README.md"
    if not card.is_file():
        return False
    header = re.match(rb"---\s.*?\n---", card.read_bytes(), re.S)
    if header is None:
        return False
    return re.search(rb"^(configs|dataset_info):", header[0], re.M) is not None


class Listing(NamedTuple):
    files: list[SourceFile]  # of one split
    splits: list[str]  # the names of all


def hub_files(name: str, subset: str | None, split: str, revision: str | None) -> list[SourceFile]:
    return _listing(name, subset, split, revision).files


def hub_splits(name: str, subset: str | None, revision: str | None) -> list[str]:
    """The names of a data set's splits. If it has no train split, they are not needed, and none are given."""
    try:
        return _listing(name, subset, "train", revision).splits
    except NoSuchSplit:
        return []


class NoSuchSplit(UserError):
    pass


def _listing(name: str, subset: str | None, split: str, revision: str | None) -> Listing:
    """`name` is OWNER/NAME, or a folder laid out like a data set."""
    # Compute nodes are often offline. There, the saved listing lets us find a store that was built earlier.
    listing = entry_folder("listing", [name, subset, split, revision]).with_suffix(".json")
    saved = _read_listing(listing)
    try:
        if os.path.isdir(name):
            return _find_files(name, subset, split, revision)
        if saved and _is_current(saved.files, name, revision):
            return saved
        found = with_retries(lambda: _find_files(name, subset, split, revision), name)
    except UserError:
        raise
    except Exception as error:  # datasets, the Hub's client and its HTTP library each have their own types
        to_check = "data.source, data.subset and data.revision"
        if outage_kind(error):
            if saved:
                return saved
            to_check = f"the network, and {to_check}"
        raise UserError(
            f"cannot open {name} as a folder or a Hub data set: {first_line(error)}. Check {to_check}"
        ) from error
    _save_listing(listing, found)
    return found


def _read_listing(listing: Path) -> Listing | None:
    try:
        files, splits = json.loads(listing.read_bytes())
        return Listing([SourceFile(**file) for file in files], splits)
    except (OSError, ValueError, TypeError):
        return None


def _save_listing(listing: Path, found: Listing) -> None:
    with suppress(OSError):  # a stream must work without a writable cache
        listing.parent.mkdir(parents=True, exist_ok=True)
        partial = listing.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps(found, default=vars), "utf-8")
        partial.replace(listing)


def _is_current(files: list[SourceFile], name: str, revision: str | None) -> bool:
    """This makes one request and does not retry it, so that being offline costs little time."""
    from huggingface_hub import HfApi

    commit = HfApi().dataset_info(name, revision=revision, timeout=10).sha
    return all(f"@{commit}/" in file.path for file in files)


def _find_files(name: str, subset: str | None, split: str, revision: str | None) -> Listing:
    import datasets
    import fsspec

    datasets.disable_progress_bars()
    try:
        builder = datasets.load_dataset_builder(name, subset, revision=revision)
    except ValueError as error:
        if "Config name is missing" not in str(error):
            raise
        subsets = ", ".join(datasets.get_dataset_config_names(name, revision=revision))
        raise UserError(f"{name} has several subsets. Set --data.subset to one of: {subsets}") from error
    splits = builder.config.data_files
    if not splits:  # offline, datasets falls back on a copy in its own cache, which lists no files
        raise ConnectionError("the Hub cannot be reached")
    if split not in splits:
        names = ", ".join(map(str, splits))
        raise NoSuchSplit(
            f"{name} has no split {split!r}. Set data.split or data.val_split to one of: {names}"
        )
    card = card_settings(builder.config, name)
    files = []
    for address in dict.fromkeys(map(str, splits[split])):
        file_system, path = fsspec.url_to_fs(address)
        details = file_system.info(path)
        files.append(SourceFile(address, details["size"], details.get("blob_id") or "", card))
    return Listing(files, list(map(str, splits)))
