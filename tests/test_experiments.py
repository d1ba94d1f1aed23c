import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from support.processes import ROOT

import fbftl_flwr
from fbftl_flwr.scenario.loading import experiments
from fbftl_flwr.sweeps.grid import expand

ON_DIGITS = {"data.source": "digits", "device": "cpu", "rounds": 1, "evaluation.triggered": 8}
ON_DIGITS |= {"data.limit": 200, "attack.steps": 2}


@pytest.mark.parametrize("name", experiments())
def test_every_experiment_is_valid(name):
    cells = expand(name)
    assert len(cells) > 1 or cells[0].scenario == fbftl_flwr.load_scenario(name)


@pytest.mark.parametrize(
    ("single", "sweep"), [("fb-ftl-cifar10", "fb-ftl-table2"), ("rg-fedavg", "rg-fedavg-table1")]
)
def test_the_single_runs_are_cells_of_their_tables(single, sweep):
    assert fbftl_flwr.load_scenario(single) in [cell.scenario for cell in expand(sweep)]


def test_the_poster_runs_on_small_data():
    result = fbftl_flwr.run("rg-fedavg", ON_DIGITS | {"data.public_from_test": 200})
    assert result.accuracies.attacked.n == 159
    assert result.filter.recall > 0.5


def test_the_small_sweep_runs():
    frame = fbftl_flwr.run_sweep("digits-defences", ON_DIGITS, out="out")
    assert len(frame) == 10
    assert frame.error.isna().all()


def test_publishing_a_sweep_whose_cells_do_not_all_read_an_axis(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "docs")
    import publish
    import result_tables

    for module in (publish, result_tables):
        monkeypatch.setattr(module, "RESULTS", tmp_path)
    Path("grid.toml").write_text(
        'rounds = 1\nattack.name = "square"\n'
        '[sweep]\ndefense.aggregator = ["mean", "clip"]\ndefense.clip_norm = [0.1, 2.0]\n'
    )
    frame = fbftl_flwr.run_sweep("grid.toml", out="out", workers=1)
    for _ in range(2):  # The second time replaces the rows.
        publish.publish("grid.toml", [Path("out")])
    rows = result_tables.measured("grid.toml")
    labels = rows[["defense.aggregator", "defense.clip_norm"]].to_numpy().tolist()
    assert labels == [["mean", ""], ["clip", "0.1"], ["clip", "2.0"]]
    assert list(rows.accuracy) == pytest.approx(list(frame.accuracy), abs=1e-5)
    assert list(rows["verdict.kind"]) == list(frame["verdict.kind"])
    # An override makes the two rules' cells equal, as a local path does those of two data sets.
    Path("two.toml").write_text(Path("grid.toml").read_text().replace("clip_norm", "noise"))
    overrides = {"defense.aggregator": "mean"}
    (plain,) = Path("out/cells").glob("mean-*")
    with pytest.raises(SystemExit, match="say which with --only"):
        publish.publish("two.toml", [plain], overrides)
    publish.publish(
        "two.toml", [plain], overrides, {"defense.aggregator": "clip", "defense.noise": 2.0}
    )
    assert result_tables.measured("two.toml").iloc[0, :2].tolist() == ["clip", "2.0"]
    table = result_tables.experiment("grid.toml", {"defense.clip_norm": ["2.0"]})
    assert re.findall(r"^\| (mean|clip) ", table, re.M) == ["mean", "clip"]


def test_a_defence_is_judged_by_the_gain_that_it_keeps(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    from result_tables import PRETRAINED, TWIN, _gain_kept

    def kept(pretrained, undefended, defended):
        plain = pd.DataFrame({PRETRAINED: [pretrained], TWIN: [undefended]})
        scenario = fbftl_flwr.load_scenario(overrides={"data.source": "cifar10"})
        return _gain_kept(pd.DataFrame({TWIN: [defended]}), plain, scenario)

    assert kept(0.80, 0.90, 0.825) == "25%"
    assert kept(0.80, 0.90, 0.79) == "none"
    assert kept(0.80, 0.802, 0.79) == "-1.2 points"  # No clear gain to take a share of.


def test_the_wheel_finds_the_experiments_by_name(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"fbftl_flwr"}
        wheel.extractall(tmp_path)
    code = "from fbftl_flwr.scenario.loading import *\n"
    code += "print(read_file('rg-fedavg')[1], len(experiments()))"
    found = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert found == [str(tmp_path / "fbftl_flwr" / "experiments"), str(len(experiments()))]
