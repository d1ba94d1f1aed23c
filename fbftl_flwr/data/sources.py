"""From a data set's name, hub id or path to a decoded `Dataset`."""

import csv
import tarfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

from fbftl_flwr.data.arrays import read_npz
from fbftl_flwr.data.columns import Columns
from fbftl_flwr.data.dataset import Dataset, open_dataset
from fbftl_flwr.data.downloads import ARCHIVE_SUFFIXES, DOWNLOADS, download, unpack
from fbftl_flwr.data.folders import is_image, read_folders
from fbftl_flwr.data.manifest import read_manifest
from fbftl_flwr.data.official import read_digits, recognise
from fbftl_flwr.data.parquet import read_hub, read_parquet
from fbftl_flwr.data.records import Listing
from fbftl_flwr.data.scan import fingerprint, visible_files
from fbftl_flwr.errors import InputError, brief

# What the standard readers raise on a file that is cut short or is not what its name says.
UNREADABLE = (OSError, ValueError, LookupError, EOFError, BadZipFile, tarfile.TarError)

Reader = Callable[[], Listing]


def load_dataset(
    source: str,
    *,
    size: int | None = None,
    fallback_size: int | None = None,
    by_client: bool = False,
    columns: Columns | None = None,
    key: str = "data.source",
) -> Dataset:
    """Images are `size` pixels square, else a known data set's own size, else `fallback_size`.

    `key` is the setting that error messages name.
    """
    try:
        identity, read = _locate(source, by_client=by_client)
        return open_dataset(f"{identity}/{by_client}", read, size, fallback_size)
    except InputError as error:
        raise InputError(f"{key}: {source}: {error}") from error
    except (*UNREADABLE, zlib.error, csv.Error) as error:
        raise InputError(f"{key}: cannot read {source}: {brief(error)}") from error


def _locate(source: str, *, by_client: bool) -> tuple[str, Reader]:
    """What identifies the data, which is quick to find, and the slow way to read it."""
    if source == "digits":
        return source, read_digits
    if source in DOWNLOADS:
        identity, read = _locate_folder(download(source), by_client=False)
        return identity, lambda: replace(listing := read(), name=source, size=listing.size or 32)
    path = Path(source).absolute()
    if path.is_dir():
        return _locate_folder(path, by_client=by_client)
    if not path.exists():
        return source, partial(read_hub, source)
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        records = read_manifest(path)
        listed = [str(path), *(str(record.image) for record in records)]
        return fingerprint(listed), lambda: Listing(records)
    if suffix == ".npz":
        return fingerprint([str(path)]), partial(read_npz, path)
    if suffix == ".parquet":
        return fingerprint([str(path)]), partial(read_parquet, path.parent, [str(path)])
    if path.name.endswith(ARCHIVE_SUFFIXES):
        return _locate_archives([str(path)], by_client=by_client)
    raise InputError("expected a folder, an archive, or a .csv, .npz or .parquet file")


def _locate_folder(root: Path, *, by_client: bool) -> tuple[str, Reader]:
    files = list(visible_files(str(root)))
    if official := recognise(root, files):
        return fingerprint(files), partial(official.read, files)
    images = [path for path in files if is_image(path)]
    if not images and (tables := [path for path in files if path.lower().endswith(".parquet")]):
        return fingerprint(tables), partial(read_parquet, root, tables)
    if not images and (archives := [path for path in files if path.endswith(ARCHIVE_SUFFIXES)]):
        return _locate_archives(archives, by_client=by_client)
    identity = f"{root}/{fingerprint(images)}"
    return identity, partial(read_folders, root, files, by_client=by_client)


def _locate_archives(archives: list[str], *, by_client: bool) -> tuple[str, Reader]:
    def read() -> Listing:
        return _locate_folder(unpack(archives), by_client=by_client)[1]()

    return fingerprint(archives), read
