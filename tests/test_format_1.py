"""Folders that release 0.1.0 wrote, from LeNet on digits, open whole."""

import json
import tarfile
from pathlib import Path

import pytest
import torch

import fbftl_flwr
from fbftl_flwr import InputError
from fbftl_flwr.data.sources import load_dataset
from fbftl_flwr.data.split import split_dataset
from fbftl_flwr.report.page import write_report
from fbftl_flwr.report.summary import summarise, summarise_folder
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.store.run_folder import RunFolder


@pytest.fixture(autouse=True)
def runs(in_scratch_folder):
    with tarfile.open(Path(__file__).with_name("format_1") / "folders.tar.xz") as archive:
        archive.extractall(filter="data")
    return [path.parent for path in Path().rglob("result.json")]


def words(text):
    return " ".join(text.split())


def test_every_stored_value_and_model_is_read(runs):
    test = split_dataset(load_dataset("digits", size=20), seed=0).test
    assert len(runs) == 6
    for path in runs:
        stored, result = (
            json.loads((path / "result.json").read_text()),
            fbftl_flwr.load_result(path),
        )
        assert stored["format"] == 1
        assert result.model_dump(mode="json", exclude_unset=True) == stored
        assert len(RunFolder(path).read_rounds()) == 2
        predicted = fbftl_flwr.load_model(path)(test.pixels("cpu")).argmax(dim=1)
        accuracy = (predicted == test.labels).float().mean()
        assert accuracy == pytest.approx(result.accuracy, abs=0.01)


def test_the_defended_model_exports():
    model, pixels = fbftl_flwr.load_model("erased"), torch.rand(3, 1, 20, 20)
    exported = torch.export.load(fbftl_flwr.export_model("erased")).module()
    torch.testing.assert_close(exported(pixels), model(pixels), atol=1e-3, rtol=1e-3)
    assert model.detector.screen(pixels)[1].all()


def test_their_reports_get_todays_verdicts_and_their_results_stay(runs):
    before = [(path / "result.json").read_bytes() for path in runs]
    for folder in ("erased", "collapsed", "sweep", "."):
        assert "Backdoor audit" in write_report(Path(folder)).read_text()
    assert "successful attack on accuracy" in words(summarise(Path("collapsed")))
    assert "The eraser flagged 2.5% of clean" in words(summarise(Path("erased")))
    assert "a new run, which compares the models image" in words(summarise_folder(Path("sweep")))
    assert len(Path("sweep/results.csv").read_text().splitlines()) == 5
    assert before == [(path / "result.json").read_bytes() for path in runs]


def test_their_results_are_kept_and_never_mixed_with_new_ones(runs):
    with pytest.raises(InputError, match="made by an earlier version"):
        fbftl_flwr.run(out="erased", resume=True)
    (cell,) = Path("sweep/cells").glob("0-mean-*")
    old = fbftl_flwr.load_result(cell)
    written = {key: value for key, value in flatten(old.scenario).items() if key != "model.frozen"}
    fbftl_flwr.run_sweep(written, out="sweep")
    assert fbftl_flwr.load_result(next(Path("sweep/outdated").glob("*/*"))) == old
    assert [path.exists() for path in runs].count(False) <= 1
