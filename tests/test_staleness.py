"""Nothing made by other code or data is reused, and nothing of the user's is deleted."""

import importlib
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from support.images import pictures, write_folder
from support.processes import ROOT
from support.scenarios import SMALL, run

import fbftl_flwr
from fbftl_flwr import InputError
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.code_digest import code_digest
from fbftl_flwr.report.summary import summarise_folder
from fbftl_flwr.store.run_folder import RunFolder

LAYERS = """import torch
class Net(torch.nn.Conv2d):
    def forward(self, x):
        return torch.{}(super().forward(x))
"""
STRIPE = (
    "class Stripe:\n    def apply(self, x, y, c):\n        x[:, :, :{}] = 1\n        return x\n"
)
QUICK = {"attack.name": "square", "rounds": 1, "pretrain.epochs": 3}


@pytest.fixture
def name(monkeypatch):
    """A module name that no other test has imported."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())
    return f"own_{uuid.uuid4().hex}"


@pytest.mark.parametrize(
    "statement", ["from {0} import Net", "Net = __import__('importlib').import_module('{0}').Net"]
)
def test_editing_a_models_helper_in_a_running_process(statement, name, monkeypatch, tmp_path):
    factory = f"{statement.format(name + '_layers')}\ndef model():\n    return Net(1, 64, 9, 4)\n"
    Path(f"{name}.py").write_text(factory)
    digests, settings = [], QUICK | {"model.name": f"{name}.py:model"}
    for activation in ("relu", "tanh"):
        Path(f"{name}_layers.py").write_text(LAYERS.format(activation))
        digests.append(run(settings).model_digest)
    monkeypatch.setenv("FBFTL_CACHE", str(tmp_path / "empty"))
    assert digests[0] != digests[1] == run(settings).model_digest


def test_code_that_cannot_be_read_is_not_cached(name, empty_cache):
    Path(f"{name}.py").write_text(LAYERS.format("relu") + "model = lambda: Net(1, 64, 9, 4)")
    importlib.import_module(name)  # By the user, who may have edited it since.
    run(QUICK | {"model.name": f"{name}:model", "attack.name": "fb-ftl"})
    assert {path.parent.name for path in empty_cache.glob("*/*.safetensors")} == {
        "data",
        "received",
    }


def test_imports_inside_functions_and_packages_count(name):
    Path(name).mkdir()
    Path(name, "__init__.py").write_text("def late():\n    from .inner import deep\n")
    Path(name, "inner").mkdir()
    Path(name, "inner/__init__.py").touch()
    digests = set()
    for value in (1, 2):
        Path(name, "inner/deep.py").write_text(f"VALUE = {value}")
        importlib.invalidate_caches()
        digests.add(code_digest(name))
    assert len(digests - {None}) == 2


def test_an_edit_to_our_code_repeats_only_the_stages_that_run_it(tmp_path, empty_cache):
    shutil.copytree(ROOT / "fbftl_flwr", "fbftl_flwr")
    code = (
        f"import fbftl_flwr; fbftl_flwr.run(overrides={SMALL | QUICK | {'attack.name': 'fb-ftl'}})"
    )

    def new_entries(*edited):
        before = set(empty_cache.glob("*/*.safetensors"))
        for file in edited:
            with Path("fbftl_flwr", file).open("a") as stream:
                stream.write("\nEDITED = True\n")
        subprocess.run([sys.executable, "-c", code], check=True)
        return {path.parent.name for path in set(empty_cache.glob("*/*.safetensors")) - before}

    assert new_entries() >= {"data", "pretrained", "embeddings", "triggers", "twins"}
    assert new_entries("report/tables.py", "cli/main.py") == set()
    assert new_entries("aggregators/linalg.py", "attacks/matching.py") == {"twins", "triggers"}
    assert "pretrained" in new_entries("training/sgd.py")


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("edited", ["attack.name", "the data"])
def test_a_resume_never_mixes_versions(edited, finished, name, monkeypatch, tmp_path):
    Path(f"{name}.py").write_text(STRIPE.format(2))
    paths = write_folder(tmp_path / "images", *pictures(20))
    settings = QUICK | {"attack.name": f"{name}.py:Stripe", "data.source": "images"}
    with monkeypatch.context() as patched:
        if not finished:
            patched.setattr(RunFolder, "finish", lambda *arguments: None)
        run(settings, "out")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    if edited == "the data":
        paths[0].unlink()
    else:
        Path(f"{name}.py").write_text(STRIPE.format(3))
    with pytest.raises(InputError, match=f"out of date, as .*{edited}.* has changed"):
        fbftl_flwr.run(out="out", resume=True)
    assert before == {path: path.read_bytes() for path in Path("out").iterdir()}


def test_a_sweep_keeps_other_cells_and_sets_outdated_ones_aside(name):
    Path(f"{name}.py").write_text(STRIPE.format(2))
    grid = SMALL | QUICK | {"attack.name": f"{name}.py:Stripe", "pretrain.seed": 0}

    def sweep(**only):
        frame = fbftl_flwr.run_sweep(grid | {"sweep": {"seed": [0, 1]}}, out="out", only=only)
        return frame.set_index("seed")

    assert list(sweep(seed=1).index) == [1]
    first = sweep(seed=0)
    assert list(first.index) == [0, 1]
    Path(f"{name}.py").write_text(STRIPE.format(5))
    second = sweep(seed=0)
    assert second.model_digest[0] != first.model_digest[0]
    assert second.error[1] == "out of date, as what attack.name names has changed"
    (kept,) = Path("out/outdated").glob("*/*")
    assert fbftl_flwr.load_result(kept).model_digest == first.model_digest[0]


def test_a_report_does_not_credit_an_edit_to_a_defence(name):
    for rows, rule in ((8, "mean"), (0, "clip")):
        Path(f"{name}.py").write_text(STRIPE.format(rows + 1))
        settings = {"attack.name": f"{name}.py:Stripe", "defense.aggregator": rule}
        run(QUICK | settings, f"runs/{rule}")
    assert "No defence can be recommended" in " ".join(summarise_folder(Path("runs")).split())


def test_clearing_the_cache_leaves_the_users_files(empty_cache):
    theirs = ["data/cat/1.png", f"data/{'0' * 64}.jpg", "pretrained/best.safetensors"]
    theirs = [empty_cache / name for name in (*theirs, "downloads/svhn/train_32x32.mat")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    run(QUICK)
    ours = {path for path in empty_cache.glob("*/[!.]*") if path.is_file()} - set(theirs)
    assert os.name != "posix" or {path.stat().st_mode & 0o777 for path in ours} == {0o600}
    for kind in cache.KINDS:
        cache.clear(kind)
    assert {path for path in empty_cache.rglob("*") if path.is_file()} == set(theirs)


def test_a_sweep_or_an_export_never_replaces_a_users_file():
    run(QUICK, "out")
    for name in ("out/model.pt2", "sweep.json"):
        Path(name).write_text("{}")
    with pytest.raises(InputError, match=r"model\.pt2 exists"):
        fbftl_flwr.export_model("out")
    with pytest.raises(InputError, match=r"sweep\.json is damaged"):
        fbftl_flwr.run_sweep(SMALL, out=".")
    assert Path("out/model.pt2").read_text() == Path("sweep.json").read_text() == "{}"
    Path("out/model.pt2").unlink()
    assert fbftl_flwr.export_model("out") == fbftl_flwr.export_model("out")
