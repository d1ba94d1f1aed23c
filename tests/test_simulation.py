"""Flower's simulation on Ray, through our launcher and through `flwr run`."""

import pkgutil
import re
import shutil
import signal
import tomllib
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from flwr.cli.build import build_fab_from_disk
from support.flower import quiet_home
from support.processes import ROOT, free_port, wait_until
from support.scenarios import as_options, own, run

import fbftl_flwr
from fbftl_flwr.engines.futures_grid import empty_context
from fbftl_flwr.engines.local import LocalGrid

OWN_CODE = {"defense.filter": own("KeepEven"), "attack.name": own("Stripe"), "rounds": 12}
OWN_CODE |= {"attack.update": "tailored", "attack.knowledge": "own"}


def test_ray_gives_the_same_model_contacts_nothing_and_leaves_nothing(processes, tmp_path):
    quick = {"pretrain.epochs": 1}
    expected = run(quick)
    watched = {"PYTHONPATH": ROOT / "tests/support/watch", "CONTACTS": tmp_path / "contacts"}
    unset = dict.fromkeys(("FLWR_TELEMETRY_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"))
    command = ["fbftl", "run", "--engine", "ray", "--out", "out", *as_options(quick)]
    process = processes.start(*command, FBFTL_CACHE=tmp_path / "own", **watched, **unset)
    process.says("Round 1/")
    sockets = [each for p in processes.living() for each in p.net_connections("tcp")]
    process.finish()
    assert fbftl_flwr.load_result("out").model_digest == expected.model_digest
    assert not (tmp_path / "contacts").exists(), (tmp_path / "contacts").read_text()
    listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert {address.removeprefix("::ffff:") for address in listening} - {"::1"} == {"127.0.0.1"}
    assert not processes.living()


def test_ctrl_c_leaves_no_process_and_the_run_resumes_on_another_engine(processes):
    expected = run(OWN_CODE)
    process = processes.start(
        "fbftl", "run", "--engine", "ray", "--out", "out", *as_options(OWN_CODE)
    )
    process.says("Round 1/")
    assert len(processes.living()) > 4
    process.send_signal(signal.SIGINT)
    assert process.wait(60) != 0
    assert not processes.living()
    assert not Path("out/result.json").exists()
    assert fbftl_flwr.run(out="out", resume=True).model_digest == expected.model_digest


def test_a_failed_ray_run_exits_non_zero(processes):
    broken = {"defense.filter": own("KeepNothing"), "attack.name": "none"}
    output = processes.start("fbftl", "run", "--engine", "ray", *as_options(broken)).finish(1)
    assert output.splitlines()[-1].startswith("Error: Round 1: 0 of 3 replies were usable")
    assert not processes.living()


def test_the_readmes_flwr_run_recipe_gives_the_in_process_model(processes, tmp_path):
    expected = fbftl_flwr.run(overrides={"device": "cpu"}, out="local")
    (recipe,) = [
        block
        for block in re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
        if "flwr run ." in block
    ]
    for name in ("fbftl_flwr", "experiments"):
        shutil.copytree(ROOT / name, tmp_path / "clone" / name)
    shutil.copy(ROOT / "pyproject.toml", "clone")
    Path("clone/.venv/bin").mkdir(parents=True)
    Path("clone/.venv/bin/activate").touch()  # The tests' environment is on PATH already.
    apart = {
        "HOME": quiet_home(tmp_path / "home"),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": free_port(),
    }
    apart |= {"FBFTL_CACHE": tmp_path / "own", "FLWR_HOME": None, "CUDA_VISIBLE_DEVICES": ""}
    output = processes.start("bash", "-ec", recipe, cwd="clone", **apart).finish()
    assert "No attackers" in output
    (result,) = Path("clone").rglob("result.json")
    assert fbftl_flwr.load_result(result.parent).model_digest == expected.model_digest


APPS = sorted([*ROOT.glob("strategies/*/pyproject.toml"), *ROOT.glob("clients/*/pyproject.toml")])


def last_accuracy(log):
    assert "accuracy: " in log, log
    return float(re.findall(r"accuracy: ([\d.]+)", log)[-1])


@pytest.mark.parametrize("project", APPS, ids=lambda project: project.parent.name)
def test_every_example_app_runs(project, monkeypatch, capsys):
    monkeypatch.syspath_prepend(project.parent)
    components = tomllib.loads(project.read_text())["tool"]["flwr"]["app"]["components"]
    server, client = (pkgutil.resolve_name(components[key]) for key in ("serverapp", "clientapp"))
    with closing(LocalGrid(client, 5)) as grid:
        server(grid, empty_context())
    assert last_accuracy(capsys.readouterr().out) > 0.75
    assert build_fab_from_disk(project.parent)


def test_the_legacy_example_runs(processes):
    command = ["python", ROOT / "strategies/legacy/legacy.py", f"127.0.0.1:{free_port()}"]
    server = processes.start(*command)
    wait_until(lambda: "gRPC server running" in server.output or server.poll() is not None)
    for number in range(3):
        processes.start(*command, number)
    output = server.finish()
    assert last_accuracy(output) > 0.75
    assert "non-finite values" in output
