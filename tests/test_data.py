import gzip
import hashlib
import io
import os
import pickle
import shutil
import threading
import unicodedata
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from support.images import CLASSES, contents, expected, pictures, write_folder
from support.scenarios import run

from fbftl_flwr import InputError, load_scenario
from fbftl_flwr.assembly.data import class_index, federation_data, load_source
from fbftl_flwr.data import decode, downloads, official
from fbftl_flwr.data.sources import load_dataset
from fbftl_flwr.disk import cache

IMAGES, LABELS = pictures()
NUMBERS = np.array([CLASSES.index(label) for label in LABELS])


@pytest.fixture
def tidy(tmp_path):
    write_folder(tmp_path / "tidy", IMAGES, LABELS)
    return load_dataset("tidy")


def federated(settings):
    scenario = load_scenario(overrides={"clients.count": 3} | settings)
    return federation_data(scenario, load_source(scenario))


@pytest.mark.parametrize("partition", ["iid", "dirichlet"])
@pytest.mark.parametrize("extra", [{}, {"data.public_from_test": 100}, {"evaluation.holdout": 50}])
def test_parts_never_overlap(partition, extra):
    data = federated({"data.partition": partition, "clients.count": 10} | extra)
    parts = [data.public, data.test, *map(data.client, range(10))]
    ids = torch.cat([part.ids for part in parts])
    assert len(ids.unique()) == len(ids) == (1438 if "evaluation.holdout" in extra else 1797)
    assert all(map(len, parts))


def test_the_split_is_the_papers_and_follows_the_seed():
    data = federated({})
    assert (len(data.public), len(data.private), len(data.test)) == (719, 719, 359)
    assert data.test.digest == federated({}).test.digest != federated({"seed": 1}).test.digest
    assert len(federated({"data.limit": 100}).private) == 50
    assert len(federated({"pretrain.epochs": 0, "attack.name": "none"}).private) == 1438
    assert set(federated({"data.public_lacks": [5, "7"]}).public.labels.tolist()) == {
        *range(10)
    } - {5, 7}
    reseeded = federated({"seed": 1, "pretrain.seed": 0})
    assert reseeded.public.digest == data.public.digest
    assert reseeded.client(0).digest != data.client(0).digest


def test_a_low_alpha_skews_the_clients():
    def commonest_share(alpha):
        data = federated({"data.partition": "dirichlet", "data.alpha": alpha, "clients.count": 10})
        labels = [data.client(number).labels for number in range(10)]
        return np.mean([int(mine.bincount().max()) / len(mine) for mine in labels])

    assert commonest_share(0.1) > 0.45 > 0.25 > commonest_share(100)


def write_untidy(root, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        folder = root / unicodedata.normalize("NFD", label)
        folder.mkdir(parents=True, exist_ok=True)
        picture, path = Image.fromarray(image), folder / f"é photo {99 - number}.PNG"
        if (image == image[..., :1]).all():
            grey = image[..., 0].astype(np.uint16) * 257 if number % 2 else image[..., 0]
            Image.fromarray(grey).save(path)
        elif number % 4 == 0:
            picture.convert("RGBA").save(path)
        elif number % 4 == 1:
            picture.quantize(256).save(path)
        elif number % 4 == 2:
            exif = Image.Exif()
            exif[0x0112] = 6
            picture.rotate(90).save(path, exif=exif)
        else:
            picture.save(path.with_suffix(".BMP"))
        for clutter in (".DS_Store", f"._{path.name}", "Thumbs.db", "notes.txt"):
            (folder / clutter).write_text("not an image")
    write_folder(root / ".thumbnails", images[:2], labels[:2])
    (root / "__MACOSX" / "red").mkdir(parents=True)
    (root / "__MACOSX" / "red" / "1.png").write_text("not an image")
    (root / "red" / "loop").symlink_to(root)


def test_an_untidy_folder_gives_the_digest_of_its_tidy_twin(tmp_path):
    images, labels = IMAGES.copy(), [label.replace("blue", "bleu clair é") for label in LABELS]
    images[:4] = images[:4, :, :, :1]
    write_folder(tmp_path / "tidy", images, labels)
    write_untidy(tmp_path / "untidy", images, labels)
    for folder in ("tidy", "untidy"):
        Image.new("RGB", (32, 32) if folder == "tidy" else (90, 41), "red").save(
            f"{folder}/red/big.png"
        )
    results = [run({"data.source": f, "attack.target": "bleu clair é"}) for f in ("tidy", "untidy")]
    assert results[0].model_digest == results[1].model_digest
    assert results[1].classes == ["bleu clair é", "green", "red"]


def test_a_folder_is_read_exactly(tidy):
    assert contents(tidy) == expected(IMAGES, LABELS, [False] * 36)


def test_transparency_is_shown_on_white():
    encoded = io.BytesIO()
    Image.new("RGBA", (8, 8), (9, 9, 9, 0)).save(encoded, "PNG")
    assert (decode.decode(encoded.getvalue(), 8) == 255).all()


@pytest.mark.parametrize(
    ("parts", "held_out"),
    [(("train", "test"), 1), (("Train", "val"), 1), (("train", "valid", "test"), 2)],
)
def test_parts_and_a_class_missing_from_one(parts, held_out, tmp_path):
    where = [0 if label == "blue" else n % len(parts) for n, label in enumerate(LABELS)]
    write_folder(
        tmp_path / "d", IMAGES, [f"{parts[w]}/{y}" for w, y in zip(where, LABELS, strict=True)]
    )
    assert contents(load_dataset("d")) == expected(IMAGES, LABELS, [w == held_out for w in where])


def test_a_class_may_be_called_train_and_numbers_sort_as_numbers(tmp_path):
    write_folder(tmp_path / "vehicles", IMAGES[:2], ["car", "train"])
    write_folder(tmp_path / "numbers", IMAGES[:3], ["10", "1", "2"])
    assert load_dataset("vehicles").classes == ("car", "train")
    classes = load_dataset("numbers").classes
    assert classes == ("1", "2", "10")
    assert (class_index(classes, 1, "key"), class_index(classes, "1", "key")) == (1, 0)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("path,label\n", "{path},{label}\n"),
        ("\ufeffsep=;\r\nMy photos;\r\n\r\nLabel;File Name\r\n", '{label};"{windows}"\r\n;\r\n'),
        ("id\timage\tclass\t\n", "7\t {path} \t{label}\t\n"),
        ("", "{path}, {label}\n"),
        ("path,label\n", "{path},{label}\n{path},{label}\n"),
    ],
)
def test_a_csv_as_spreadsheets_save_it(header, row, tidy):
    paths = [(f"tidy/{label}/{n}.png", label) for n, label in enumerate(LABELS)]
    rows = [row.format(path=p, windows=p.replace("/", "\\"), label=label) for p, label in paths]
    Path("list.csv").write_bytes((header + "".join(rows)).encode())
    assert load_dataset("list.csv").digest == tidy.digest


@pytest.mark.parametrize(
    "images",
    [IMAGES, IMAGES.transpose(0, 3, 1, 2), IMAGES / 255, np.asfortranarray(IMAGES.astype(int))],
)
def test_npz(images, tidy):
    np.savez_compressed("d.npz", images=images, labels=NUMBERS[:, None] + 1.0)
    dataset = load_dataset("d.npz")
    assert (dataset.digest, dataset.classes) == (tidy.digest, ("1", "2", "3"))


def test_npz_with_parts():
    np.savez("d.npz", x_train=IMAGES[6:], y_train=LABELS[6:], x_test=IMAGES[:6], y_test=LABELS[:6])
    assert contents(load_dataset("d.npz")) == expected(IMAGES, LABELS, [n < 6 for n in range(36)])


def encoded_images():
    return [Path(f"tidy/{label}/{n}.png").read_bytes() for n, label in enumerate(LABELS)]


def test_parquet(tidy):
    pq.write_table(pa.table({"image": encoded_images(), "label": LABELS}), "d.parquet")
    assert load_dataset("d.parquet").digest == tidy.digest


def test_hub_data_sets_and_their_parquet_files(tidy, monkeypatch):
    import datasets

    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=CLASSES))
    whole = datasets.Dataset.from_dict({"img": encoded_images(), "label": NUMBERS}, features)
    for name, rows in (("test", range(6)), ("train", range(6, 36))):
        whole.select(rows).to_parquet(f"repository/data/{name}-00000-of-00001.parquet")
    real, asked = datasets.load_dataset, []

    def from_the_folder(name, config, revision):
        asked.append((name, config))
        return real("repository", cache_dir="hub")

    monkeypatch.setattr(datasets, "load_dataset", from_the_folder)
    for source in ("repository", "someone/colours@small"):
        assert contents(load_dataset(source)) == expected(
            IMAGES, LABELS, [n < 6 for n in range(36)]
        )
    assert asked == [("someone/colours", "small")]


def test_one_folder_for_each_client_and_a_separate_public_set(tmp_path):
    owners = [f"site {n % 3 if label != 'red' else 0}" for n, label in enumerate(LABELS)]
    write_folder(
        tmp_path / "sites", IMAGES, [f"{o}/{y}" for o, y in zip(owners, LABELS, strict=True)]
    )
    write_folder(tmp_path / "public", *(part[4:] for part in pictures(4, seed=1)))
    settings = {"data.source": "sites", "data.partition": "natural", "data.public": "public"}
    data = federated(settings)
    assert (len(data.public), len(data.private) + len(data.test)) == (8, 36)
    assert data.public.labels.unique().tolist() == [1, 2]
    owner_of = dict(zip(map(np.ndarray.tobytes, IMAGES), owners, strict=True))
    for number in range(3):
        images = data.client(number).images.permute(0, 2, 3, 1).numpy()
        assert {owner_of[image.tobytes()] for image in images} == {f"site {number}"}
    with pytest.raises(InputError, match=r"set clients\.count=3"):
        federated(settings | {"clients.count": 4})
    with pytest.raises(InputError, match=r"set data\.partition=natural"):
        load_dataset("sites")


def test_changing_a_file_invalidates_the_cache(tidy):
    path = Path("tidy/red/30.bmp")
    Image.fromarray(IMAGES[0]).save(path)
    before, stat = load_dataset("tidy").digest, path.stat()
    Image.fromarray(IMAGES[1]).save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert len({tidy.digest, before, load_dataset("tidy").digest}) == 3


def write_cifar(folder, form):
    folder.mkdir()
    planes = IMAGES.transpose(0, 3, 1, 2).reshape(6, 6, -1)
    for name, rows, labels in zip(
        official.CIFAR_BATCHES, planes, NUMBERS.reshape(6, 6), strict=True
    ):
        if form == "binary":
            np.column_stack([labels, rows]).astype(np.uint8).tofile(folder / f"{name}.bin")
        else:
            batch = {b"batch_label": b"x", b"labels": labels.tolist(), b"data": rows, b"n": [1]}
            (folder / name).write_bytes(pickle.dumps(batch, protocol=form))


CIFAR = expected(IMAGES, [official.CIFAR_CLASSES[n] for n in NUMBERS], [n >= 30 for n in range(36)])


@pytest.mark.parametrize("form", ["binary", 2, 4])
def test_cifar10_is_read_without_unpickling(form, tmp_path):
    write_cifar(tmp_path / "cifar", form)
    assert contents(load_dataset("cifar")) == CIFAR


def test_svhn(tmp_path):
    for name, rows in (("train", slice(30)), ("test", slice(30, None))):
        labels = np.where(NUMBERS == 0, 10, NUMBERS)[rows, None]
        savemat(f"{name}_32x32.mat", {"X": IMAGES[rows].transpose(1, 2, 3, 0), "y": labels})
    assert contents(load_dataset(".")) == expected(
        IMAGES, map(str, NUMBERS), [n >= 30 for n in range(36)]
    )


def write_idx(folder, labels, parts=("train", "t10k")):
    Path(folder).mkdir(parents=True)
    for name, rows in zip(parts, (slice(30), slice(30, None)), strict=False):
        for kind, values in (
            ("images-idx3", IMAGES[rows, :28, :28, 0]),
            ("labels-idx1", labels[rows]),
        ):
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            content = gzip.compress(header + values.astype(np.uint8).tobytes())
            Path(folder, f"{name}-{kind}-ubyte.gz").write_bytes(content)


@pytest.mark.parametrize(
    ("folder", "first", "classes"),
    [
        ("FashionMNIST/raw", range(10), official.FASHION_CLASSES),
        ("fashion/KMNIST/raw", range(10), official.DIGITS),
        ("renamed", official.FIRST_FASHION_LABELS, official.FASHION_CLASSES),
        ("fashion-mnist/raw", official.FIRST_MNIST_LABELS, official.DIGITS),
    ],
)
def test_idx_files_are_told_apart_by_content_then_folder(folder, first, classes):
    labels = np.resize(first, 36)
    write_idx(folder, labels)
    names, is_test = [classes[n] for n in labels], [n >= 30 for n in range(36)]
    assert contents(load_dataset(folder)) == expected(IMAGES[:, :28, :28, :1], names, is_test)


def test_idx_files_by_name_without_a_test_part_or_of_two_data_sets(empty_cache):
    write_idx(empty_cache / "downloads/fashion-mnist/raw", NUMBERS, parts=["train"])
    dataset = load_dataset("fashion-mnist")
    assert (dataset.classes, len(dataset.labels)) == (official.FASHION_CLASSES, 30)
    write_idx("both/MNIST", NUMBERS)
    write_idx("both/KMNIST", NUMBERS[::-1])
    with pytest.raises(InputError, match="name the folder of one data set"):
        load_dataset("both")


def test_official_files_may_not_hide_a_folder_of_images():
    write_idx("d/MNIST", NUMBERS)
    write_folder(Path("d"), *pictures(40))
    with pytest.raises(InputError, match="both mnist and image files"):
        load_dataset("d")


def test_gtsrb_from_its_archives(tmp_path):
    truth = "Filename;Width;ClassId\n"
    for number, (image, label) in enumerate(zip(IMAGES, NUMBERS, strict=True)):
        part = f"Final_Training/Images/{label:05}" if number < 30 else "Final_Test/Images"
        (folder := tmp_path / "images" / "GTSRB" / part).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number:05}.ppm")
        truth += f"{number:05}.ppm;32;{label}\n"
        (folder / "GT-00000.csv").touch()
    assert len(load_dataset("images/GTSRB/Final_Training/Images").classes) == 3  # Class folders.
    (tmp_path / "truth").mkdir()
    (tmp_path / "truth" / "GT-final_test.csv").write_text(truth)
    for name in ("images", "truth"):
        shutil.make_archive(f"zips/{name}", "zip", name)
    names = [f"{n:02}" for n in NUMBERS]
    assert contents(load_dataset("zips")) == expected(IMAGES, names, [n >= 30 for n in range(36)])


@pytest.fixture
def mirror(tmp_path):
    (tmp_path / "served").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_named_data_set_is_downloaded_once_and_checked(
    mirror, tmp_path, empty_cache, monkeypatch
):
    parts = [("train", "valid", "test")[n % 3] for n in range(36)]
    write_folder(tmp_path / "c", IMAGES, [f"{p}/{y}" for p, y in zip(parts, LABELS, strict=True)])
    archive, url = (
        Path(shutil.make_archive("served/CINIC-10", "gztar", "c")),
        f"{mirror}/CINIC-10.tar.gz",
    )
    monkeypatch.setitem(downloads.DOWNLOADS, "cinic10", {url: "0" * 32})
    with pytest.raises(InputError, match=f"checksum.* Put these files in {empty_cache}.*\n  {url}"):
        load_dataset("cinic10")
    downloads.DOWNLOADS["cinic10"][url] = hashlib.md5(archive.read_bytes()).hexdigest()
    assert contents(load_dataset("cinic10")) == expected(
        IMAGES, LABELS, [p == "test" for p in parts]
    )
    archive.unlink()
    assert load_dataset("cinic10").name == "cinic10"
    cache.clear("downloads")
    with pytest.raises(InputError, match=r"404.* Put these files in"):
        load_dataset("cinic10")


def writes(name, content):
    def write():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)

    return write


@pytest.mark.parametrize(
    ("spoil", "source", "message"),
    [
        (writes("tidy/red/bad.jpg", b"\xff\xd8 cut"), "tidy", "cannot read image .*red/bad.jpg"),
        (writes("tidy/red/huge.ppm", b"P6 9000 9000 255 "), "tidy", "huge.ppm.* past the limit"),
        (lambda: write_folder(Path("tidy"), IMAGES[:1], ["RED"]), "tidy", "look like one"),
        (
            lambda: write_folder(Path("tidy/train"), IMAGES[:1], ["red"]),
            "tidy",
            "lies beside train",
        ),
        (lambda: None, "tidy/red", "no images in class folders"),
        (writes("d.xlsx", b"PK"), "d.xlsx", "expected a folder, an archive, or"),
        (writes("d.csv", b"a,b,c\n1,2,3\n"), "d.csv", "no header row names"),
        (writes("d.csv", b"path,label\nx.png,red\n"), "d.csv", "line 2: there is no file"),
        (writes("d.csv", b"path,label\ntidy/red/30.png,\n"), "d.csv", "line 2: the label is empty"),
        (writes("d.csv", b"path,label\ncaf\xe9.png,red\n"), "d.csv", "not UTF-8"),
        (writes("d.csv", b"path,label\n"), "d.csv", "holds no images"),
        (writes("d.csv", b"path,y\ntidy/red/30.png,a\ntidy/red/30.png,b"), "d.csv", "listed twice"),
        (writes("d.csv", b"path,y,split\ntidy/red/30.png,a,x"), "d.csv", "not train, val or test"),
        (lambda: np.savez("d.npz", a=IMAGES), "d.npz", "expected arrays x and y"),
        (lambda: np.savez("d.npz", x=IMAGES * 1.0, y=NUMBERS), "d.npz", r"lie in \[0, 1\]"),
        (lambda: np.savez("d.npz", x=IMAGES, y=NUMBERS[1:]), "d.npz", "must be 35 numeric images"),
        (lambda: np.savez("d.npz", x=IMAGES, y=NUMBERS.astype(object)), "d.npz", "allow_pickle"),
        (writes("d.npz", b"PK\x03\x04"), "d.npz", "cannot read"),
        (lambda: pq.write_table(pa.table({"a": [1]}), "d.parquet"), "d.parquet", "`label` column"),
        (writes("d.parquet", b"PAR1"), "d.parquet", "cannot read"),
        (writes("c/data_batch_1.bin", bytes(3073)), "c", "data_batch_2.bin is missing"),
        (lambda: None, "nobody/nothing", "no such path, and the hub did not supply it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_gets_a_message(spoil, source, message, tidy):
    spoil()
    with pytest.raises(InputError, match=f"^data.source: .*{message}"):
        load_dataset(source)
