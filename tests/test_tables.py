"""Tables of images: CSV, Parquet, npz and the hub."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.images import CLASSES, contents, expected, pictures, write_folder

from fbftl_flwr import InputError
from fbftl_flwr.data.columns import Columns
from fbftl_flwr.data.sources import load_dataset

IMAGES, LABELS = pictures()
IS_TEST = [n % 4 == 0 for n in range(36)]
WHOLE, SPLIT = expected(IMAGES, LABELS, [False] * 36), expected(IMAGES, LABELS, IS_TEST)


def either(train, test):
    return [test if held else train for held in IS_TEST]


@pytest.fixture
def paths():
    return [str(path) for path in write_folder(Path("all"), IMAGES, either("first", "second"))]


def embedded(paths):
    return [{"bytes": Path(path).read_bytes(), "path": None} for path in paths]


def save(form, columns):
    if form == "npz":
        np.savez("t.npz", **columns)
    else:
        getattr(pd.DataFrame(columns), f"to_{form}")(f"t.{form}", index=False)
    return f"t.{form}"


@pytest.mark.parametrize("form", ["csv", "parquet", "npz"])
def test_named_columns_are_used_and_are_part_of_the_cache_key(form, paths):
    images = {"csv": paths, "parquet": embedded(paths), "npz": IMAGES}[form]
    table = {"scan": images, "character": LABELS, "label": either("x", "y")}
    table |= {
        "writer_id": ["ann", "bo"] * 18,
        "mine": either("train", "test"),
        "split": ["train"] * 36,
    }
    source = save(form, table)
    assert load_dataset(source).classes == ("x", "y")
    dataset = load_dataset(source, columns=Columns("scan", "character", "writer_id", "mine"))
    assert (contents(dataset), dataset.owner_names) == (SPLIT, ("", "ann", "bo"))
    with pytest.raises(InputError, match=r"data\.client_column .* 'writer' .* 'writer_id'"):
        load_dataset(source, columns=Columns(client="writer"))


def test_ham10000_names_its_images_without_folder_or_suffix(paths):
    ids = [Path(path).stem for path in paths]
    source = save("csv", {"lesion_id": ids[::-1], "image_id": ids, "dx": LABELS, "age": [30] * 36})
    with pytest.raises(InputError, match=r"set data\.label_column to one of .*'dx'"):
        load_dataset(source)
    assert contents(load_dataset(source, columns=Columns(label="dx"))) == WHOLE
    Image.fromarray(IMAGES[0]).save("all/7.png")
    with pytest.raises(InputError, match="line 9: '7' could be"):
        load_dataset(source, columns=Columns(label="dx"))


def test_a_column_of_row_numbers_is_not_taken_for_the_images(paths):
    table = {"id": range(35, -1, -1), "label": LABELS}
    names = [Path(path).name for path in paths]
    assert contents(load_dataset(save("csv", table | {"photo": names}))) == WHOLE
    with pytest.raises(InputError, match=r"set data\.input_column"):
        load_dataset(save("csv", table | {"photo": range(36)}))


def test_the_sources_columns_are_not_demanded_of_a_public_set(paths):
    columns = Columns("image_id", "dx")
    for source in ("all", save("csv", {"path": paths, "label": LABELS})):
        assert len(load_dataset(source, columns=columns, key="data.public").labels) == 36
        with pytest.raises(InputError, match=r"data\.input_column is set"):
            load_dataset(source, columns=columns)


@pytest.mark.parametrize("form", ["csv", "parquet", "npz"])
@pytest.mark.parametrize(
    "split",
    [
        {"Usage": either("Training", "PublicTest")},
        {"data set": either("train", "valid")},
        {"is_valid": IS_TEST},
        {"is_train": either(1, 0)},
    ],
    ids=lambda split: next(iter(split)),
)
def test_a_split_is_found_by_its_values(form, split, paths):
    source = save(form, {"x": IMAGES if form == "npz" else paths, "y": LABELS} | split)
    assert contents(load_dataset(source)) == SPLIT


def test_a_split_is_found_in_the_paths():
    paths = write_folder(Path("all"), IMAGES, either("train", "test"))
    assert contents(load_dataset(save("csv", {"path": paths, "label": LABELS}))) == SPLIT


def test_a_split_column_counts_across_files(paths):
    table = pd.DataFrame(
        {"image": embedded(paths), "label": LABELS, "split": either("train", "test")}
    )
    Path("shards").mkdir()
    for number, (_, rows) in enumerate(table.groupby("split")):
        rows.to_parquet(f"shards/{number}.parquet")
    assert contents(load_dataset("shards")) == SPLIT


def test_an_unlabelled_test_part_is_left_out(paths):
    labels = [None if held else label for label, held in zip(LABELS, IS_TEST, strict=True)]
    dataset = load_dataset(
        save("csv", {"path": paths, "y": labels, "set": either("train", "test")})
    )
    assert contents(dataset) == [row for row in SPLIT if not row[2]]
    assert "no labels" in dataset.warnings[0]


def test_the_column_that_holds_the_images_wins_over_a_likelier_name(paths):
    for form, table in (
        ("parquet", {"path": paths[::-1], "picture": embedded(paths)}),
        ("csv", {"path": ["all"] * 36, "photo": paths}),
    ):
        assert contents(load_dataset(save(form, table | {"label": LABELS}))) == WHOLE


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"image": ["all/first/1.png"] * 36}, r"set data\.input_column"),
        ({"target": either(0, 1)}, r"set data\.label_column"),
        ({"a": either("train", "test"), "b": either("test", "train")}, r"set data\.split_column"),
        ({"is_valid": either(True, False)}, "would hold out most rows"),
        ({"split": either("train", "spare")}, "'spare' .* is not train, val or test"),
        ({"class": either("red", "red\x1b[0m")}, "control character"),
        ({"class": either("red", "#N/A")}, "the label is empty, or says"),
    ],
)
@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_an_ambiguous_table_is_refused(form, extra, message, paths):
    with pytest.raises(InputError, match=message):
        load_dataset(save(form, {"path": paths, "class": LABELS} | extra))


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({3: '"red,'}, "line 5: a quote is not closed"),
        ({3: 'red,"note'}, "line 5: a quote is not closed"),
        ({3: 'red,"note', 4: 'red,note"'}, "line 5: a quote is not closed"),
        ({3: 'red,"' + "long " * 30_000}, "line 5: a quote is not closed"),
        ({3: "red, dark,note"}, "line 5 has more cells"),
        ({3: 'blue,"two lines,\nof a note"'}, None),
    ],
    ids=range(6),
)
def test_no_row_is_swallowed(edits, message, paths):
    rows = [f"{paths[n]},{edits.get(n, label)}" for n, label in enumerate(LABELS)]
    Path("t.csv").write_text("\n".join(["path,label,note", *rows]))
    if message is None:
        assert contents(load_dataset("t.csv")) == WHOLE
    else:
        with pytest.raises(InputError, match=message):
            load_dataset("t.csv")


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_changing_an_image_that_a_table_points_to_is_noticed(form, paths):
    Image.fromarray(IMAGES[1]).save(paths[0])
    source = save(form, {"path": paths, "label": LABELS})
    assert contents(load_dataset(source)) != WHOLE
    Image.fromarray(IMAGES[0]).save(paths[0])
    assert contents(load_dataset(source)) == WHOLE


def test_a_hub_data_set_follows_its_newest_commit(paths, monkeypatch):
    import datasets
    import huggingface_hub

    hub = SimpleNamespace(sha="commit1", downloaded=None, loads=0)
    for commit, labels in (("commit1", either("x", "y")), ("commit2", LABELS)):
        part = datasets.Dataset.from_dict({"image": embedded(paths), "character": labels})
        datasets.DatasetDict(train=part, extra=part).save_to_disk(commit)

    def download(name, config, revision):
        hub.downloaded, hub.loads = revision or hub.downloaded, hub.loads + 1
        return datasets.load_from_disk(hub.downloaded)

    def load():
        return load_dataset("someone/letters", columns=Columns(label="character"))

    monkeypatch.setattr(datasets, "load_dataset", download)
    with monkeypatch.context() as online:
        online.setattr(huggingface_hub, "dataset_info", lambda *_, **__: hub)
        assert (load().classes, load().classes, hub.loads) == (("x", "y"), ("x", "y"), 1)
        hub.sha = "commit2"
        assert load().classes == CLASSES
        assert load().warnings == ("data.source: The split 'extra' was left out.",)
    assert contents(load()) == WHOLE
    assert "could not be asked" in load().warnings[0]
