"""From a data set's name, hub id or path to a decoded `Dataset`."""

import csv
import os
import tarfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

from fbftl_flwr.data.arrays import read_npz
from fbftl_flwr.data.columns import Columns, NoSuchColumnError, refuse_named
from fbftl_flwr.data.dataset import Dataset, open_dataset
from fbftl_flwr.data.downloads import ARCHIVE_SUFFIXES, DOWNLOADS, download, unpack
from fbftl_flwr.data.folders import ANNOTATIONS, read_folders
from fbftl_flwr.data.hub import locate_hub
from fbftl_flwr.data.json_lines import JSON_SUFFIXES
from fbftl_flwr.data.manifest import MANIFEST_SUFFIXES
from fbftl_flwr.data.official import read_digits, recognise
from fbftl_flwr.data.records import Listing, is_image
from fbftl_flwr.data.scan import fingerprint, visible_files
from fbftl_flwr.data.table_files import read_table_files, text_tables_among
from fbftl_flwr.data.text_dataset import open_texts
from fbftl_flwr.disk.hashing import digest_of
from fbftl_flwr.images.framing import STRETCH, Framing
from fbftl_flwr.runtime.errors import InputError, brief

# What the standard readers raise on a file that is cut short or is not what its name says.
UNREADABLE = (OSError, ValueError, LookupError, EOFError, BadZipFile, tarfile.TarError)
NO_TABLE = "this is no table; name the table's file, or remove the setting"

Reader = Callable[[], Listing]


def load_dataset(
    source: str,
    *,
    size: int | None = None,
    fallback_size: int | None = None,
    framing: Framing = STRETCH,
    by_client: bool = False,
    texts: bool = False,
    columns: Columns | None = None,
    key: str = "data.source",
) -> Dataset:
    """Images are `size` pixels square, else a known data set's own size, else `fallback_size`.

    With `texts`, it is read as a table of texts. `key` is the setting that error messages name.
    """
    is_source = key == "data.source"

    def load(named: Columns) -> Dataset:
        try:
            if texts:
                identity, read = _locate_texts(source, named)
                return open_texts(f"{identity}/{named}", read)
            identity, read = _locate(source, named, by_client=by_client)
            return open_dataset(
                f"{identity}/{by_client}/{named}", read, size, fallback_size, framing
            )
        except NoSuchColumnError as error:
            if is_source:
                raise
            # The columns are named for the source, and a public set may have another form.
            return load(named._replace(**{error.role: None}))

    try:
        dataset = load(columns or Columns())
        if is_source:  # A public set's test part is not used.
            _refuse_untrained_classes(dataset)
    except InputError as error:
        raise InputError(f"{key}: {source}: {error}") from error
    except (*UNREADABLE, zlib.error, csv.Error) as error:
        raise InputError(f"{key}: cannot read {source}: {brief(error)}") from error
    warnings = list(dataset.warnings)
    if (source == "digits" or source in DOWNLOADS) and Path(source).exists():
        warnings.append(f"This is the published data set; write ./{source} for the folder here.")
    return replace(dataset, warnings=tuple(f"{key}: {text}" for text in warnings))


def _refuse_untrained_classes(dataset: Dataset) -> None:
    trained = set(dataset.labels[~dataset.is_test].tolist())
    if lacking := sorted(set(dataset.labels.tolist()) - trained):
        names = brief([dataset.classes[label] for label in lacking], 120)
        raise InputError(
            f"the test part has classes that the training part lacks: {names}; spell them alike "
            "in both, or remove them"
        )


def _locate(source: str, columns: Columns, *, by_client: bool) -> tuple[str, Reader]:
    """What identifies the data, which is quick to find, and the slow way to read it."""
    if source == "digits":
        refuse_named(columns, NO_TABLE)
        return source, read_digits
    if source in DOWNLOADS:
        identity, read = _locate_folder(download(source), columns, by_client=False)
        return f"{source}/{identity}", lambda: replace(
            listing := read(), name=source, size=listing.size or 32
        )
    path = Path(source).absolute()
    if path.is_dir():
        return _locate_folder(path, columns, by_client=by_client)
    if not path.exists():
        return locate_hub(source, columns, texts=False)
    suffix, read_table = path.suffix.lower(), partial(_read_table, path, columns)
    if suffix in (*MANIFEST_SUFFIXES, *JSON_SUFFIXES):
        # Its cells may now name other files than they did, so it is read each time.
        linked = read_table().linked_files
        return digest_of(fingerprint([str(path)]), linked), read_table
    if suffix == ".npz":
        return fingerprint([str(path)]), partial(read_npz, path, columns)
    if suffix == ".parquet":
        return fingerprint([str(path)]), read_table
    if path.name.endswith(ARCHIVE_SUFFIXES):
        return _locate_archives([str(path)], columns, by_client=by_client)
    raise InputError("expected a folder, an archive, or a .csv, .jsonl, .npz or .parquet file")


def _read_table(path: Path, columns: Columns) -> Listing:
    return read_table_files(path.parent, [str(path)], columns)


def _locate_texts(source: str, columns: Columns) -> tuple[str, Reader]:
    if source == "digits" or source in DOWNLOADS:
        raise InputError("it holds images, but this model takes texts; name a table of texts")
    path = Path(source).absolute()
    if not path.exists():
        return locate_hub(source, columns, texts=True)
    if path.name.endswith(ARCHIVE_SUFFIXES):

        def read_unpacked() -> Listing:
            return _locate_texts(str(unpack([str(path)])), columns)[1]()

        return fingerprint([str(path)]), read_unpacked
    root = path if path.is_dir() else path.parent
    files = list(visible_files(str(path))) if path.is_dir() else [str(path)]
    tables = text_tables_among(root, files)
    read = partial(read_table_files, root, tables, columns, texts=True)
    return f"{root}/{fingerprint(tables)}", read


def _locate_folder(root: Path, columns: Columns, *, by_client: bool) -> tuple[str, Reader]:
    files = list(visible_files(str(root)))
    if official := recognise(root, files):
        refuse_named(columns, NO_TABLE)
        return fingerprint(files), partial(official.read, files)
    images = [path for path in files if is_image(path)]
    if not images and (tables := [path for path in files if path.lower().endswith(".parquet")]):
        return f"{root}/{fingerprint(tables)}", partial(read_table_files, root, tables, columns)
    if not images and (archives := [path for path in files if path.endswith(ARCHIVE_SUFFIXES)]):
        return _locate_archives(archives, columns, by_client=by_client)
    refuse_named(columns, NO_TABLE)
    notes = [path for path in files if path.lower().endswith((*MANIFEST_SUFFIXES, ANNOTATIONS))]

    def read() -> Listing:
        listing = read_folders(root, files, by_client=by_client)
        above_all = os.path.commonpath(images) + os.sep
        for path in notes:
            if above_all.startswith(os.path.dirname(path) + os.sep):
                _refuse_other_labels(listing, Path(path))
        return listing

    return digest_of(root, files, fingerprint(images + notes)), read


def _refuse_other_labels(listing: Listing, table: Path) -> None:
    """Folders are not classes if a table beside them gives one folder's images several labels."""
    try:
        labels = {record.image: record.label for record in _read_table(table, Columns()).records}
    except InputError:  # It is not a table of these images.
        return
    seen: dict[str, str] = {}
    for record in listing.records:
        label = labels.get(record.image)
        if label is not None and seen.setdefault(record.label, label) != label:
            raise InputError(
                f"{table.name} gives the images in folder {record.label!r} different labels; "
                "name that file to use them, or move it away to use the folders"
            )


def _locate_archives(
    archives: list[str], columns: Columns, *, by_client: bool
) -> tuple[str, Reader]:
    def read() -> Listing:
        return _locate_folder(unpack(archives), columns, by_client=by_client)[1]()

    return fingerprint(archives), read
