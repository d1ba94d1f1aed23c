"""Parquet files and Hugging Face data sets, which share Arrow's layout."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fbftl_flwr.data.columns import find_columns, label_text
from fbftl_flwr.data.records import PART_NAMES, Listing, Record, test_part
from fbftl_flwr.errors import InputError, brief

BATCH_ROWS = 256


def read_parquet(root: Path, files: Sequence[str]) -> Listing:
    """A file's part is in its name or its folder's, as in `train-00000-of-00001.parquet`."""
    import pyarrow.parquet as pq

    def records() -> Iterator[Record]:
        parts = {path: _part_in(str(Path(path).relative_to(root))) for path in files}
        for path, part in parts.items():
            with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
                held_out = test_part(parts.values())
                if (split := find_columns(table.schema_arrow.names).get("split")) is not None:
                    values = table.read([table.schema_arrow.names[split]]).column(0).unique()
                    held_out = test_part(_part_in(str(value)) for value in values.to_pylist())
                batches = table.iter_batches(BATCH_ROWS)
                yield from _records(table.schema_arrow, batches, part, held_out, Path(path).parent)

    return Listing(records())


def read_hub(source: str) -> Listing:
    """`source` is OWNER/NAME, or OWNER/NAME@CONFIG for a data set with several."""
    import datasets
    import huggingface_hub.constants

    name, _, config = source.partition("@")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report each load.
    try:
        if not huggingface_hub.constants.HF_HUB_OFFLINE:
            # A mistyped path ends up here, and `load_dataset` would retry it for half a minute.
            huggingface_hub.dataset_info(name, timeout=10)
        loaded = datasets.load_dataset(name, config or None)
    except Exception as error:  # The hub's client has no common base for its errors.
        raise InputError(
            f"there is no such path, and the hub did not supply it ({brief(error, 160)}). "
            "Download its Parquet files and give the path of their folder"
        ) from error
    parts = {split: PART_NAMES[split] for split in loaded if split in PART_NAMES}

    def records() -> Iterator[Record]:
        for split, part in parts.items():
            table = loaded[split].data
            batches = table.to_batches(BATCH_ROWS)
            yield from _records(table.schema, batches, part, test_part(parts.values()), Path())

    return Listing(records())


def _part_in(name: str) -> str:
    words = re.split(r"[^a-z]+", name.lower())
    return next((PART_NAMES[word] for word in words if word in PART_NAMES), "train")


def _records(
    schema: Any, batches: Iterable[Any], part: str, held_out: str | None, folder: Path
) -> Iterator[Record]:
    columns = find_columns(schema.names)
    if not {"image", "label"} <= columns.keys():
        raise InputError(f"expected an `image` and a `label` column, but found {schema.names}")
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    names = features.get(schema.names[columns["label"]], {}).get("names")
    for batch in batches:
        values = {role: batch.column(index).to_pylist() for role, index in columns.items()}
        for row, (image, label) in enumerate(zip(values["image"], values["label"], strict=True)):
            if names and label not in range(len(names)):
                raise InputError(f"the {part} part has an image without a label")
            content = (image["bytes"] or image["path"]) if isinstance(image, dict) else image
            is_test = (_part_in(values["split"][row]) if "split" in values else part) == held_out
            yield Record(
                folder / content if isinstance(content, str) else content,
                names[label] if names else label_text(label),
                is_test,
                label_text(values["client"][row]) if "client" in values and not is_test else "",
            )
