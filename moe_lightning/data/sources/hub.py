"""The files of a Hub data set's split.

`datasets` knows the Hub's layouts, so it finds the files. Our own readers then read them, because its
readers retype cells such as `NA`, `007` and dates.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from moe_lightning.data.cache import entry_folder
from moe_lightning.data.sources.remote import outage, patiently, reason
from moe_lightning.errors import UserError

Files = dict[str, tuple[int, str]]  # each address, with the file's size and the hash of its content


def has_data_set_card(folder: Path) -> bool:
    """Whether the folder's README declares subsets or splits, as that of a clone from the Hub does."""
    card = folder / "README.md"
    header = re.match(rb"---\s.*?\n---", card.read_bytes(), re.S) if card.is_file() else None
    return bool(header and re.search(rb"^(configs|dataset_info):", header[0], re.M))


def hub_files(name: str, subset: str | None, split: str, revision: str | None) -> Files:
    """`name` is OWNER/NAME, or a folder laid out like a data set."""
    # Compute nodes are often offline. There, the saved listing lets us find a store that was built earlier.
    listing = entry_folder("listing", [name, subset, split, revision]).with_suffix(".json")
    saved = _saved(listing)
    try:
        if os.path.isdir(name):
            return _resolve(name, subset, split, revision)
        if saved and _is_current(saved, name, revision):
            return saved
        files = patiently(lambda: _resolve(name, subset, split, revision), name)
    except UserError:
        raise
    except Exception as error:  # datasets, the Hub's client and its HTTP library each have their own types
        if outage(error) and saved:
            return saved
        raise UserError(
            f"cannot open {name} as a folder or a Hub data set: {reason(error)}. "
            f"Check {'the network, and ' if outage(error) else ''}data.source, data.subset and data.revision"
        ) from error
    with suppress(OSError):  # a stream needs no cache
        listing.parent.mkdir(parents=True, exist_ok=True)
        partial = listing.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps(files), "utf-8")
        partial.replace(listing)
    return files


def _saved(listing: Path) -> Files:
    try:
        files = json.loads(listing.read_bytes())
    except (OSError, ValueError):
        return {}
    # Release 0.1.0 saved the sizes alone.
    return {address: (each, "") if isinstance(each, int) else tuple(each) for address, each in files.items()}


def _is_current(files: Files, name: str, revision: str | None) -> bool:
    """One request that is not retried, so that being offline costs little time."""
    from huggingface_hub import HfApi

    commit = HfApi().dataset_info(name, revision=revision, timeout=10).sha
    return all(f"@{commit}/" in address and stamp for address, (_, stamp) in files.items())


def _resolve(name: str, subset: str | None, split: str, revision: str | None) -> Files:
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
        raise UserError(f"{name} has no split {split!r}. Set data.split or data.val_split to one of: {names}")
    files = {}
    for address in map(str, splits[split]):
        file_system, path = fsspec.url_to_fs(address)
        details = file_system.info(path)
        files[address] = details["size"], details.get("blob_id") or ""
    return files
