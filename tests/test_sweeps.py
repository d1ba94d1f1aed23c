import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.flower import quiet_home
from support.processes import free_port, wait_until
from support.scenarios import SMALL, as_options, own, run

import fbftl_flwr
from fbftl_flwr import InputError
from fbftl_flwr.disk import cache
from fbftl_flwr.sweeps.grid import expand

GRID = """
pretrain.seed = 0
[sweep]
seed = [0, 1]
"defense.aggregator" = ["mean", "foolsgold"]
"""


def digests(out):
    cells = json.loads(Path(out, "sweep.json").read_text())["cells"]
    return [fbftl_flwr.load_result(Path(out, cell["folder"])).model_digest for cell in cells]


def expected_digests(settings):
    base = {"pretrain.seed": 0} | settings
    grid = [{"seed": s, "defense.aggregator": a} for s in (0, 1) for a in ("mean", "foolsgold")]
    return [run(base | cell).model_digest for cell in grid]


def test_axes_of_values_and_of_tables():
    cases = [{"label": "big", "clients.count": 20}, {"label": "small", "clients": {"count": 4}}]
    grid = {"rounds": 3, "sweep": {"attack": {"tau": [0.5, 0.7, 0.5]}, "size": cases}}
    cells = expand(grid)
    pairs = [(cell.scenario.attack.tau, cell.scenario.clients.count) for cell in cells]
    assert pairs == [(0.5, 20), (0.5, 4), (0.7, 20), (0.7, 4)]
    (only,) = expand(grid, {"attack.tau": 0.9}, only={"size": "small"})
    assert (only.labels, only.scenario.attack.tau) == ({"size": "small"}, 0.9)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"attack.tau": [0.5, 7]}, "attack.tau: must be less than 1.*\n.*attack.tau=7"),
        ({"attack.target": [0, "cat"]}, "no class 'cat'"),
        ({"attack.tua": [0.5]}, "did you mean attack.tau"),
        ({"seed": 3}, "sweep.seed: expected a list"),
        ({"seed": range(1000), "rounds": range(1, 1001)}, "1,000,000 cells are past the limit"),
    ],
)
def test_the_whole_grid_is_checked_before_any_cell_runs(axes, message):
    with pytest.raises(InputError, match=message):
        fbftl_flwr.run_sweep({"sweep": axes}, out="out")
    assert not Path("out").exists()


def test_a_killed_sweep_goes_on_to_the_same_models(processes, tmp_path):
    settings = {"rounds": 15, "pretrain.epochs": 1, "attack.steps": 1}
    expected = expected_digests(settings)
    Path("grid.toml").write_text(GRID)
    command = ["fbftl", "sweep", "grid.toml", "--out", "out", *as_options(settings)]

    def start(*options):
        return processes.start(*command, *options, FBFTL_CACHE=tmp_path / "own")

    first = start()
    (finished, *_) = wait_until(lambda: list(Path("out").glob("cells/*/result.json")))
    first.kill()
    wait_until(lambda: not processes.living(), 30)
    written, listing = finished.stat().st_mtime_ns, start("--dry-run").finish()
    assert "finished" in listing
    assert "pre-trained model" in listing
    assert "not cached" not in listing
    assert "With no defence" in start().finish()
    assert digests("out") == expected
    assert finished.stat().st_mtime_ns == written
    assert len(list(tmp_path.glob("own/pretrained/*.safetensors"))) == 1


def test_failed_cells_are_reported_and_the_rest_go_on(processes):
    axis = '"defense.aggregator_options.fault" = ["die", "raise", "none"]'
    Path("grid.toml").write_text(f"defense.aggregator = '{own('Last')}'\n[sweep]\n{axis}")
    command = ["fbftl", "sweep", "grid.toml", "--out", "out", "--workers", 1, *as_options({})]
    assert "2 of 3 cells failed" in processes.start(*command).finish(1)
    assert "the rule is broken" in Path("out/report.html").read_text()
    only = {"defense.aggregator_options.fault": ["raise", "none"]}
    frame = fbftl_flwr.run_sweep("grid.toml", SMALL, out="out", only=only)
    rows = frame.set_index("defense.aggregator_options.fault")
    assert rows.accuracy["none"] > 0.9
    assert rows.error["raise"] == "RuntimeError: the rule is broken"


@pytest.mark.skipif(
    any(stats.isup for name, stats in psutil.net_if_stats().items() if name != "lo"),
    reason="a Ray cluster listens on every interface, so this needs a loopback-only namespace",
)
def test_a_two_node_cluster_with_no_shared_cache_shares_artefacts(processes, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")
    monkeypatch.delenv("RAY_ADDRESS")
    settings = {"rounds": 1, "pretrain.epochs": 1, "attack.steps": 1}
    expected, port = expected_digests(settings), free_port()
    Path("grid.toml").write_text(GRID)
    address, home = f"127.0.0.1:{port}", quiet_home(tmp_path / "home")
    node = [
        "ray",
        "start",
        "--block",
        "--num-cpus=1",
        "--num-gpus=0",
        "--object-store-memory=100000000",
    ]
    node += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    head = ["--head", f"--port={port}", "--include-dashboard=false", "--disable-usage-stats"]
    for name, options in (("head", head), ("other", [f"--address={address}"])):
        started = processes.start(
            *node, *options, FBFTL_CACHE=tmp_path / name, HOME=home, PYTHONUNBUFFERED=1
        )
        started.says("Ray runtime started")
    command = [
        "fbftl",
        "sweep",
        "grid.toml",
        "--out",
        "out",
        "--ray-address",
        address,
        *as_options(settings),
    ]
    processes.start(*command, FBFTL_CACHE=tmp_path / "driver").finish()
    assert digests("out") == expected
    for name in ("head", "other", "driver"):
        assert len(list(tmp_path.glob(f"{name}/pretrained/*.safetensors"))) == 1


def test_the_clusters_exchange_lets_one_cell_make_each_entry(empty_cache):
    from fbftl_flwr.sweeps.cluster import Exchange

    exchange = Exchange(str(empty_cache))
    assert [exchange.claim("triggers", "key", cell) for cell in (0, 1)] == [True, False]
    exchange.release(0)  # Its worker died.
    assert [exchange.claim("triggers", "key", cell) for cell in (1, 2)] == [True, False]
    exchange.hand_in("triggers", "key", {"x": np.ones(1)})
    assert exchange.claim("triggers", "key", 2) == {"x": 1}


def test_callers_that_want_one_entry_compute_it_once(empty_cache):
    calls = []

    def compute():
        calls.append(time.sleep(0.2))
        return {"x": np.ones(1)}

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: cache.fetch("triggers", "key", compute), range(4)))
    assert (len(calls), results) == (1, [{"x": 1}] * 4)
