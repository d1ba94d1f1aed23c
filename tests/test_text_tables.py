"""Tables of texts, in each format and as people save them."""

import json
from pathlib import Path

import pandas as pd
import pytest
from support.tiny_models import write_csv

from fbftl_flwr import InputError
from fbftl_flwr.data.columns import Columns
from fbftl_flwr.data.sources import load_dataset
from fbftl_flwr.texts.packing import TEXT_BYTES

ROWS = [
    ('She said "no", twice', "a"),
    ("two\nlines\tand a tab", "b"),
    ("你好，世界 🙂", "a"),  # noqa: RUF001
    ("مرحبا بالعالم", "b"),
    ("NA", "a"),
    ("see photo.png", "b"),
]
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])
WRITERS = {
    "t.csv": lambda path: FRAME.to_csv(path, index=False),
    "excel.csv": lambda path: FRAME.to_csv(
        path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "t.tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False),
    "t.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True, force_ascii=False),
    "t.json": lambda path: FRAME.to_json(path, orient="records", indent=1),
    "t.parquet": FRAME.to_parquet,
}


def read(source, **columns):
    return load_dataset(source, texts=True, columns=Columns(**columns))


def rows_of(dataset):
    labels = [dataset.classes[label] for label in dataset.labels]
    return sorted(zip(dataset.samples.texts, labels, strict=True))


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_data(name):
    WRITERS[name](name)
    assert rows_of(read(name)) == sorted(ROWS)
    assert read(name).digest == read(write_csv("reversed.csv", ROWS[::-1])).digest


def test_a_hub_data_set_is_read_alike(monkeypatch):
    import datasets

    from fbftl_flwr.data import hub

    table = datasets.Dataset.from_pandas(FRAME).class_encode_column("label")
    monkeypatch.setattr(hub, "_load", lambda *_: datasets.DatasetDict(train=table))
    assert rows_of(read("someone/texts")) == sorted(ROWS)


def test_a_folder_has_a_file_for_each_part():
    Path("d").mkdir()
    write_csv("d/train.csv", ROWS[:4], ("sentence", "category"))
    write_csv("d/test.csv", ROWS[4:], ("sentence", "category"))
    Path("d/categories.csv").write_text("a\nb\n")
    dataset = read("d")
    assert sorted(dataset.samples[dataset.is_test].texts) == ["NA", "see photo.png"]
    write_csv("d/test.csv", [("fine", "a"), ("unlabelled", "")], ("sentence", "category"))
    with pytest.raises(InputError, match=r"test\.csv, line 3: the label is empty"):
        read("d")


def test_empty_texts_are_left_out_and_long_ones_cut():
    dataset = read(write_csv("t.csv", [("one", "a"), (" ", "b"), ("", "a"), ("я" * 9000, "b")]))
    assert rows_of(dataset) == [("one", "a"), ("я" * (TEXT_BYTES // 2), "b")]
    assert "no text were left out: 2, from line 3 on" in dataset.warnings[0]
    assert "cut to their first 4,096 bytes: 1" in dataset.warnings[1]


def test_tabs_without_quoting_keep_their_quotes():
    lines = ['"Great" it is not\t0', '" a fine film\t1', 'or so he said "\t0']
    Path("t.tsv").write_text("\n".join(["sentence\tlabel", *lines]))
    assert rows_of(read("t.tsv")) == sorted(tuple(line.split("\t")) for line in lines)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", 'text,label\nfine,a\n"open,b\nlost,a\n', "line 3: a quote is not closed"),
        ("t.csv", "text,label\nfine,a\nwell, then,b\n", "line 3 has more cells"),
        ("t.csv", f"text,label\nfine,a\n{'x' * 200_000},b\n", "line 3: .* limit of 131,072"),
        ("t.csv", "question,sentence,label\nwho is it,it is me,a\n", "could each be the input"),
        ("t.jsonl", json.dumps({"text": "a", "label": 1}) + "\n{", "line 2 is not a JSON object"),
        ("t.jsonl", json.dumps({"id": 7, "label": 1}), "no `text` column"),
    ],
    ids=range(6),
)
def test_a_doubtful_table_is_refused(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(name)


def test_the_text_column_is_found_by_its_content_or_named():
    write_csv("t.csv", [(1, "what a fine day", "x", "a")], ("id", "remark", "code", "label"))
    assert read("t.csv").samples.texts == ["what a fine day"]
    assert read("t.csv", input="code").samples.texts == ["x"]


def test_the_wrong_kind_of_data_names_the_model():
    with pytest.raises(InputError, match="holds texts, but this model takes images"):
        load_dataset(write_csv("t.csv", [("what a fine day", "a")]))
    with pytest.raises(InputError, match="holds images, but this model takes texts"):
        read("digits")
