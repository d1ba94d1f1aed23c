"""Folders as they are downloaded."""

import shutil
from pathlib import Path

import pytest
from support.images import CLASSES, contents, expected, pictures, write_folder

from fbftl_flwr import InputError
from fbftl_flwr.data.sources import load_dataset

IMAGES, LABELS = pictures()
IS_TEST = [n % 4 == 0 for n in range(36)]
OTHERS = pictures(4, seed=1)[0]


def write(train, test=None, others=(), labels=LABELS):
    """`train` and `test` are patterns for a class's folder; `others` hold unrelated images."""
    folders = [
        (test if test and t else train).format(y) for y, t in zip(labels, IS_TEST, strict=True)
    ]
    for other in others:
        write_folder(Path("d"), OTHERS[:3], [other] * 3)
    return write_folder(Path("d"), IMAGES, folders)


def touch(*names):
    for name in names:
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text("not an image")


@pytest.mark.parametrize(
    ("train", "test", "others", "warning"),
    [
        ("archive/photos/{}", None, [], None),
        ("archive/train/{}", None, [], None),
        ("seg_train/seg_train/{}", None, [], None),
        ("imagenette2/train/{}", "imagenette2/val/{}", [], None),
        ("train/train/{}", "test/test/{}", [], None),
        ("train/images/{}", "test/images/{}", [], None),
        ("{}/train", "{}/test", [], None),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", ["seg_pred/seg_pred"], "seg_pred"),
        ("train/{}", "val/{}", ["test"], "'test' has no class folders"),
        ("train/{}/images", None, ["test/images"], "'test' has no class folders"),
        ("c/101_Objects/{}", None, ["c/101_Objects/BACKGROUND_Google"], "BACKGROUND_Google"),
        ("photos/{}", None, ["."], "no class folder were left out: 3"),
    ],
)
def test_a_layout_is_read_as_meant(train, test, others, warning):
    write(train, test, others)
    for _ in ("decoded", "cached"):
        dataset = load_dataset("d")
        assert contents(dataset) == expected(IMAGES, LABELS, [t and bool(test) for t in IS_TEST])
        assert [warning in text for text in dataset.warnings] == ([True] if warning else [])


def test_classes_may_mention_parts_and_have_subfolders():
    names = ["car", "test_tube", "train"]
    write("{}", labels=[names[CLASSES.index(label)] for label in LABELS], others=["test_tube/old"])
    assert load_dataset("d").classes == tuple(names)


@pytest.mark.parametrize(
    ("train", "test"),
    [("all/one/{}", "all/two/{}"), ("all/train/one/{}", "all/train/two/{}")],
)
def test_clients_inside_a_wrapper(train, test):
    write(train, test)
    dataset = load_dataset("d", by_client=True)
    assert (dataset.classes, dataset.owner_names) == (CLASSES, ("one", "two"))


def test_tiny_imagenet():
    paths = write("tiny/train/{}/images", "tiny/val/images", ["tiny/test/images"])
    rows = [f"{path.name}\t{label}\t0\t0\n" for path, label in zip(paths, LABELS, strict=True)]
    (notes := Path("d/tiny/val/val_annotations.txt")).write_text("".join(rows[::4]))
    assert contents(load_dataset("d")) == expected(IMAGES, LABELS, IS_TEST)
    notes.write_text("".join(rows[::4]).replace("red", "blue"))
    edited = load_dataset("d")
    assert set(edited.labels[edited.is_test].tolist()) == {0, 1}


@pytest.mark.parametrize("form", ["torchvision", "training only", "kaggle"])
def test_gtsrb(form):
    numbers = [CLASSES.index(label) for label in LABELS]
    if form == "kaggle":
        paths = write("Train/{}", "Test", ["Meta"], numbers)
        for name, wanted in (("Train", False), ("Test", True), ("Meta", None)):
            rows = zip(paths, numbers, IS_TEST, strict=True)
            lines = [f"{n},{path.relative_to('d')}" for path, n, t in rows if t is wanted]
            Path(f"d/{name}.csv").write_text("\n".join(["ClassId,Path", *lines]))
    elif form == "torchvision":
        paths = write("GTSRB/Training/{:05}", "GTSRB/Final_Test/Images", labels=numbers)
        with pytest.raises(InputError, match=r"GT-final_test\.csv, which labels"):
            load_dataset("d")
        lines = [f"{path.name};{n}" for path, n in zip(paths, numbers, strict=True)]
        Path("d/GT-final_test.csv").write_text("\n".join(["Filename;ClassId", *lines]))
    else:
        write("GTSRB/Final_Training/Images/{:05}", labels=numbers)
    dataset, whole = load_dataset("d"), form != "training only"
    is_test = [t and whole for t in IS_TEST]
    assert contents(dataset) == expected(IMAGES, [f"{n:02}" for n in numbers], is_test)
    assert (dataset.name, not dataset.warnings) == ("gtsrb", whole)


def test_an_archive_for_each_part():
    write("a/{}", "b/{}")
    shutil.make_archive("zips/train", "zip", "d/a")
    shutil.make_archive("zips/test", "zip", "d/b")
    assert contents(load_dataset("zips")) == expected(IMAGES, LABELS, IS_TEST)


@pytest.mark.parametrize(
    ("train", "test", "others", "message"),
    [
        ("images", "masks", [], "'images' does not look like a class"),
        ("HAM10000_images_part_1", "HAM10000_images_part_2", [], "does not look like a class"),
        ("train_images", "test_images", [], "in no class folder"),
        ("train", "test", ["extra"], "lies beside train"),
        ("{}", "copy/{}", [], "'copy' seems to hold a data set of its own"),
        ("photos/{}", None, ["plots"], "'photos' seems to hold a data set of its own"),
        ("one/{}", "two/{}", ["plots"], "share subfolder names"),
        ("one/photos/{}", "two/photos/{}", [], "share subfolder names"),
        ("train/{}", "test/{}", ["train_masks/red"], "several train folders"),
        ("train/{}", "test/{}", ["test/pink"], r"training part lacks: \['pink'\]"),
        ("{}", ".", [], "9 images are in no class folder"),
    ],
)
def test_an_ambiguous_layout_is_refused(train, test, others, message):
    write(train, test, others)
    with pytest.raises(InputError, match=message):
        load_dataset("d")


def test_folders_that_a_table_contradicts_are_not_classes():
    paths = write("monday", "tuesday")
    assert load_dataset("d").classes == ("monday", "tuesday")
    rows = [f"{path.stem},{label}" for path, label in zip(paths, LABELS, strict=True)]
    Path("d/truth.csv").write_text("\n".join(["id,label", *rows]))
    with pytest.raises(InputError, match=r"truth\.csv gives .* different labels"):
        load_dataset("d")


@pytest.mark.parametrize("name", ["phone/1.heic", "red/phone.HEIC", "scans/1.xyz", "scans/IM0001"])
def test_images_that_cannot_be_read_are_refused_even_after_a_clean_run(name):
    write("{}")
    load_dataset("d")
    touch(name)
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        load_dataset("d")


def test_harmless_files_are_counted_without_a_path():
    write("c/{}")
    touch("Annotations/red/1.mat", "c/red/30.heic", "c/red/notes.txt", "c/tools/run.py", "LICENSE")
    assert load_dataset("d").warnings == (
        "data.source: Files that are not images were left out: 1 with .heic, 1 with .mat.",
    )
