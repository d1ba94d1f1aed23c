"""Where the named data sets come from."""

import hashlib
import logging
import shutil
import tempfile
import urllib.request
from collections.abc import Mapping, Sequence
from http.client import HTTPException
from pathlib import Path

from fbftl_flwr.data.records import is_image, part_in
from fbftl_flwr.data.scan import fingerprint
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.files import atomic_writer
from fbftl_flwr.disk.hashing import digest_of
from fbftl_flwr.runtime.errors import InputError, brief

log = logging.getLogger(__name__)

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")

_GTSRB = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/GTSRB_Final"
_FASHION = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
_SVHN = "http://ufldl.stanford.edu/housenumbers"

# Each address with the MD5 sum that its publisher gives.
DOWNLOADS: Mapping[str, Mapping[str, str]] = {
    "cifar10": {
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz": (
            "c32a1d4ab5d03f1284b67883e8d87530"
        )
    },
    "cinic10": {
        "https://datashare.ed.ac.uk/bitstream/handle/10283/3192/CINIC-10.tar.gz": (
            "6ee4d0c996905fe93221de577967a372"
        )
    },
    "svhn": {
        f"{_SVHN}/train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
        f"{_SVHN}/test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
    },
    "gtsrb": {
        f"{_GTSRB}_Training_Images.zip": "f33fd80ac59bff73c82d25ab499e03a3",
        f"{_GTSRB}_Test_Images.zip": "c7e4e6327067d32654124b0fe9e82185",
        f"{_GTSRB}_Test_GT.zip": "fe31e9c9270bbcd7b84b7f21a9d9d9e5",
    },
    "fashion-mnist": {
        f"{_FASHION}/train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        f"{_FASHION}/train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
        f"{_FASHION}/t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
        f"{_FASHION}/t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
    },
}


def download(name: str) -> Path:
    """The folder that holds a named data set's files, fetching those that are missing."""
    folder = cache.folder("downloads") / name
    folder.mkdir(exist_ok=True)
    if any(path.is_dir() for path in folder.iterdir()):  # Someone has unpacked it there.
        return folder
    with cache.locked("downloads", digest_of(name)):
        for url, checksum in DOWNLOADS[name].items():
            path = folder / url.rpartition("/")[2]
            if path.exists():
                continue
            log.info("Downloading %s", url)
            try:
                _fetch(url, checksum, path)
                cache.mark_downloaded(path)
            except (OSError, HTTPException) as error:
                addresses = "".join(f"\n  {address}" for address in DOWNLOADS[name])
                raise InputError(
                    f"the download failed ({brief(error, 120)}). Put these files in {folder}, "
                    f"or give the path of a folder that holds them:{addresses}"
                ) from error
    return folder


def _fetch(url: str, checksum: str, path: Path) -> None:
    hasher = hashlib.md5(usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=30) as response, atomic_writer(path) as stream:
        while block := response.read(2**20):
            hasher.update(block)
            stream.write(block)
        if hasher.hexdigest() != checksum:
            raise OSError("the file does not have the published checksum")


def unpack(archives: Sequence[str]) -> Path:
    """Unpack archives into one cached folder, and return the top of what they hold."""
    # train.zip and test.zip may hold the same class folders, which must not be merged.
    parts = [part_in(Path(archive).name) or "" for archive in archives]
    folders = parts if len(set(parts) - {""}) > 1 else [""] * len(archives)
    key = digest_of(fingerprint(archives), folders)
    with cache.locked("data", key):
        target = cache.folder("data") / f"{key}.unpacked"
        if not target.exists():
            with tempfile.TemporaryDirectory(
                prefix=f"{key}.unpacking-", dir=target.parent
            ) as scratch:
                Path(scratch, "all").mkdir(mode=0o700)
                for number, (archive, folder) in enumerate(zip(archives, folders, strict=True)):
                    _unpack_one(archive, Path(scratch, str(number)), Path(scratch, "all", folder))
                Path(scratch, "all").rename(target)
    tops = [top for top in target.iterdir() if not top.name.startswith((".", "__"))]
    return tops[0] if len(tops) == 1 and tops[0].is_dir() else target


def _unpack_one(archive: str, scratch: Path, target: Path) -> None:
    log.info("Unpacking %s", archive)
    scratch.mkdir()
    safely = None if archive.endswith(".zip") else "data"
    shutil.unpack_archive(archive, scratch, filter=safely)  # type: ignore[arg-type]
    for path in [path for path in scratch.rglob("*") if path.is_symlink() or path.is_file()]:
        name = path.relative_to(scratch)
        moved = target / name
        if is_image(path.name) and moved.exists() and moved.read_bytes() != path.read_bytes():
            raise InputError(f"two archives hold different images named {name}; unpack them apart")
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.replace(moved)
