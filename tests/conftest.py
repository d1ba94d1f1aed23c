import os
import sys
import tempfile
from pathlib import Path

import pytest

# Before Flower, Ray or the hub's client is imported, here or in any child process.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    RAY_ADDRESS="local",  # Never a cluster that is already running here.
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    HF_HUB_OFFLINE="1",
    OMP_WAIT_POLICY="PASSIVE",
    OPENBLAS_NUM_THREADS="1",  # Its threads spin, and the tests share the cores.
    # Some tests move HOME, and Matplotlib would list the fonts again for each.
    MPLCONFIGDIR=str(Path(__file__).parents[1] / ".pytest_cache" / "matplotlib"),
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
)

from support.processes import ROOT, Processes


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    # Parallel workers share it, and so pre-train each model once.
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["FBFTL_CACHE"] = str(shared / "cache")
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))  # For the user's token.


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def undrawn_charts(monkeypatch):
    """Drawing takes longer than a small run. Pages that wider fixtures write are drawn."""
    monkeypatch.setattr("fbftl_flwr.report.charts.rendering.as_inline", lambda chart: ("", []))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/undrawn"), prepend=os.pathsep)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FBFTL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def processes(tmp_path, monkeypatch):
    # A killed Ray cluster leaves a file that makes later ones wait for it. Its sockets go here
    # too, so the path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        monkeypatch.setenv("RAY_TMPDIR", short)
        started = Processes(tmp_path)
        yield started
        started.end_all()


@pytest.fixture(scope="session")
def plan(session_cache):
    from fbftl_flwr import Scenario
    from fbftl_flwr.assembly.plan import make_plan

    return make_plan(Scenario(device="cpu"))


@pytest.fixture(scope="session")
def learner(plan):
    """The default audit's pre-trained model, frozen."""
    from fbftl_flwr.assembly.model import build_learner

    return build_learner(plan.scenario, plan.pretrainer.model(), plan.data.shared())


@pytest.fixture(scope="session")
def on_texts(tmp_path_factory):
    """Settings for a small audit of a tiny text encoder."""
    from support.tiny_models import save_bert, topic_texts, write_csv

    folder = tmp_path_factory.mktemp("texts")
    return {
        "data.source": write_csv(folder / "topics.csv", topic_texts()),
        "data.public_share": 0.3,
        "model.name": save_bert(folder / "encoder"),
        "attack.name": "rare-word",
    }
