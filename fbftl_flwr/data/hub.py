"""Data sets on the Hugging Face hub."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fbftl_flwr.data.columns import Columns
from fbftl_flwr.data.parquet import BATCH_ROWS, arrow_table
from fbftl_flwr.data.records import PART_NAMES, Listing
from fbftl_flwr.data.scan import fingerprint
from fbftl_flwr.data.tables import read_tables
from fbftl_flwr.runtime.errors import InputError, brief

UNCHECKED = "The hub could not be asked for a newer version, so the downloaded copy was used."


def locate_hub(source: str, columns: Columns, *, texts: bool) -> tuple[str, Callable[[], Listing]]:
    """`source` is OWNER/NAME, or OWNER/NAME@CONFIG for a data set with several.

    Its identity is its newest commit, or without a connection the files downloaded last.
    """
    import huggingface_hub

    try:
        commit = huggingface_hub.dataset_info(source.partition("@")[0], timeout=10).sha
    except Exception as error:  # The hub's client has no common base for its errors.
        loaded = _load(source, None, error)
        files = [entry["filename"] for part in loaded.values() for entry in part.cache_files]
        return f"{source}/{fingerprint(files)}", partial(
            _listing, loaded, columns, texts, UNCHECKED
        )
    return f"{source}/{commit}", lambda: _listing(_load(source, commit), columns, texts)


def _load(source: str, commit: str | None, hub_error: Exception | None = None) -> Any:
    import datasets

    name, _, config = source.partition("@")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report each load.
    was_offline = datasets.config.HF_HUB_OFFLINE
    # A mistyped path ends up here, and `load_dataset` would retry it for half a minute.
    datasets.config.HF_HUB_OFFLINE = hub_error is not None
    try:
        loaded = datasets.load_dataset(name, config or None, revision=commit)
    except Exception as error:
        raise InputError(
            f"there is no such path, and the hub did not supply it "
            f"({brief(hub_error or error, 160)}). "
            "Download its Parquet files and give the path of their folder"
        ) from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
    # If the connection breaks, `load_dataset` returns an older download, from a folder that is
    # not named after the commit.
    files = [entry["filename"] for part in loaded.values() for entry in part.cache_files]
    if commit and not all(commit in path for path in files):
        raise InputError("the hub has a newer version, which could not be downloaded; try again")
    return loaded


def _listing(loaded: Any, columns: Columns, texts: bool, *warnings: str) -> Listing:
    parts = {split: PART_NAMES[split] for split in loaded if split in PART_NAMES}
    if len(loaded) == 1:
        parts = dict.fromkeys(loaded, "train")
    if "train" not in parts.values() and len(parts) < len(loaded):
        raise InputError(
            f"none of its splits, {list(loaded)}, is called train; download the Parquet files "
            "that you want, name them train and test, and give the path of their folder"
        )

    def read_column(split: str, name: str) -> list[Any]:
        return [batch[name] for batch in loaded[split].data.to_batches(BATCH_ROWS)]

    tables = [
        arrow_table(loaded[split].data.schema, partial(read_column, split), Path(), split, part)
        for split, part in parts.items()
    ]
    listing = read_tables(tables, columns, texts=texts)
    skipped = [f"The split {split!r} was left out." for split in loaded if split not in parts]
    return replace(listing, warnings=[*warnings, *skipped, *listing.warnings])
