import subprocess
import sys
import zipfile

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
