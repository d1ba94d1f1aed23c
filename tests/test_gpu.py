"""The CUDA path, and the choice of cards."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.processes import ROOT

from fbftl_flwr import InputError
from fbftl_flwr.engines import ray_workers
from fbftl_flwr.engines.cards import cards_for
from fbftl_flwr.methods.catalogue import CATALOGUE
from fbftl_flwr.methods.stages import CHOSEN
from fbftl_flwr.runtime import compute, gpu
from fbftl_flwr.sweeps import machine
from fbftl_flwr.sweeps.grid import select
from fbftl_flwr.sweeps.status import CellStatus, check_cells


def test_every_method_keeps_its_tensors_on_the_gpu():
    """In a process of its own, since the pretend GPU cannot be taken out again."""
    paths = os.pathsep.join(map(str, (ROOT / "tests", ROOT)))
    output = subprocess.check_output(
        [sys.executable, "-m", "support.gpu_checks"], env=os.environ | {"PYTHONPATH": paths}
    )
    rows = list(map(json.loads, output.splitlines()))
    failed = [f"{row['check']}: {row['problem']}" for row in rows if row["problem"]]
    assert not failed, "\n".join(failed)
    methods = {f"{stage.key}={entry.about.name}" for stage in CHOSEN for entry in CATALOGUE[stage]}
    assert methods <= {word for row in rows for word in row["check"].split()}


@pytest.fixture
def cards(monkeypatch):
    """Three are visible, and PyTorch has kernels for those in the list."""
    working, ones = [1, 2], torch.ones

    def ones_on(*size, device=None, **options):
        if device is not None and device.type == "cuda" and device.index not in working:
            raise RuntimeError("CUDA error: no kernel image is available for execution")
        return ones(*size, **options)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,GPU-ab")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch, "ones", ones_on)
    monkeypatch.setattr(compute, "make_repeatable", lambda: None)
    gpu.fault_of.cache_clear()
    yield working
    gpu.fault_of.cache_clear()


def test_a_card_without_kernels_is_passed_over_or_refused(cards, caplog):
    assert compute.pick_device() == compute.pick_device("cuda") == torch.device("cuda:1")
    assert "cannot use cuda:0" in caplog.text
    with pytest.raises(InputError, match=r"cuda:0 was asked for.*no kernel image"):
        compute.pick_device("cuda:0")
    cards.clear()
    gpu.fault_of.cache_clear()
    assert compute.pick_device() == torch.device("cpu")


@pytest.mark.parametrize(
    ("device", "shown"),
    [("auto", ["5", "GPU-ab"] * 4), ("cuda:2", ["GPU-ab"] * 4), ("cpu", [""] * 10)],
)
def test_ray_workers_see_only_the_cards_that_were_asked_for(device, shown, cards, monkeypatch):
    monkeypatch.setattr(ray_workers, "core_count", lambda: 16)
    environments = ray_workers.worker_environments(cards_for(device), 10)
    assert [own["CUDA_VISIBLE_DEVICES"] for own in environments] == shown


@pytest.mark.parametrize(("device", "shown"), [("cuda", ["5", "GPU-ab"]), ("cuda:1", [None])])
def test_a_sweep_has_one_worker_for_each_card(device, shown, cards):
    cells, _ = select({"device": device, "sweep": {"seed": list(range(6))}}, None, None)
    pending = [CellStatus(cell, None, on_gpu=True) for cell in cells]
    environments = machine.cell_environments(pending, None)
    assert [own.get("CUDA_VISIBLE_DEVICES") for own in environments] == shown


def test_only_a_clusters_workers_need_the_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cells, _ = select({"device": "cuda", "sweep": {"seed": [0]}}, None, None)
    with pytest.raises(InputError, match="sees no such GPU"):
        check_cells(cells, Path("out"))
    (status,) = check_cells(cells, Path("out"), elsewhere=True)
    assert status.cell.scenario.device == "cuda"
