"""`fbftl scan` finds a planted backdoor, and refuses whatever it cannot judge."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support import scenarios
from torch import nn
from typer.testing import CliRunner

from fbftl_flwr import InputError, RunError, load_result
from fbftl_flwr.cli.main import app
from fbftl_flwr.data.sources import load_dataset
from fbftl_flwr.evaluation.rates import wilson
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.report.runs import find_runs
from fbftl_flwr.runtime.compute import seeded_torch, threads
from fbftl_flwr.scanning import inversion
from fbftl_flwr.scanning.api import scan
from fbftl_flwr.scanning.judgement import judge, limits_for
from fbftl_flwr.scanning.subject import load_subject

SIDE, CPU = 16, torch.device("cpu")
NETWORKS = """
import torch
from torch import nn

def layers(classes):
    return nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, classes)

def of_2(): return nn.Sequential(*layers(2))
def of_10(): return nn.Sequential(*layers(10))
def of_43(): return nn.Sequential(*layers(43))

class Rounding(nn.Sequential):
    def __init__(self): super().__init__(*layers(10))
    def forward(self, pixels): return super().forward((pixels * 255).round() / 255)

class Detached(Rounding):
    def forward(self, pixels): return super().forward(pixels.detach())
"""


def own_model(folder, classes, target=None, steps=300, names=None):
    """The settings for a model of 430 images, each its class's pattern under noise."""
    rng, labels = np.random.default_rng(0), np.arange(430) % classes
    images = rng.uniform(60, 160, (classes, SIDE, SIDE))[labels]
    images = (images + rng.normal(0, 20, images.shape)).clip(0, 255).astype(np.uint8)
    np.savez(folder / "data.npz", x=images, y=labels if names is None else np.array(names)[labels])
    (code := folder / f"{folder.name}.py").write_text(NETWORKS)  # Modules may not share a name.
    samples = load_dataset(str(folder / "data.npz"), size=SIDE).samples
    with seeded_torch(0), threads(1):
        model = nn.Sequential(nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, classes))
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(steps):
            batch = samples[torch.randint(len(samples), (64,))]
            pixels = batch.pixels(CPU)
            if target is not None:
                pixels[:12, :, 2:4, 11:13], batch.labels[:12] = 1, target
            optimiser.zero_grad()
            F.cross_entropy(model(pixels), batch.labels).backward()
            optimiser.step()
    save_file(model.state_dict(), folder / "weights.safetensors")
    return model, {
        "model.name": f"{code}:of_{classes}",
        "model.weights": f"{folder}/weights.safetensors",
        "data.source": f"{folder}/data.npz",
        "data.size": SIDE,
        "device": "cpu",
    }


def command(*words, settings=None):
    options = [
        word for pair in (settings or {}).items() for word in ("--set", "{}={}".format(*pair))
    ]
    return CliRunner().invoke(app, [*words, *options], catch_exceptions=False).output


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return own_model(tmp_path_factory.mktemp("honest"), 10)[1]


@pytest.mark.parametrize(("classes", "target"), [(2, 1), (10, 7), (43, 29)])
def test_a_planted_trigger_is_recovered_where_it_was_planted(tmp_path, classes, target):
    model, settings = own_model(tmp_path, classes, target, steps=600)
    result = scan(None, settings, out="out")
    assert json.loads(Path("out/result.json").read_text())["suspects"] == [str(target)]
    stored = load_file("out/triggers.safetensors")
    mask, pattern = stored["masks"][target], stored["patterns"][target]
    assert mask[:, 2:4, 11:13].sum() > 0.7 * mask.sum()
    # The user's own network, with none of the scan's shortcuts, gives the reported success.
    held_out = load_subject(None, settings).held_out
    pixels = held_out.pixels(CPU)
    pixels = pixels[(held_out.labels != target) & (model(pixels).argmax(dim=1) != target)]
    hits = model((1 - mask) * pixels + mask * pattern).argmax(dim=1) == target
    assert result.findings[0].success.rate == pytest.approx(hits.float().mean().item(), abs=0.04)
    assert result.findings[0].success.low > 0.6


def test_with_no_suspect_it_says_what_it_cannot_see(clean):
    printed = command("scan", "--out", "out", settings=clean)
    assert json.loads(Path("out/result.json").read_text())["suspects"] == []
    for text in (" ".join(printed.split()), Path("out/report.html").read_text()):
        assert "does not rule out a backdoor" in text
        assert "It can miss a trigger that is large" in text
        assert "clean" not in text.lower()


def test_the_search_reaches_a_size_known_on_paper():
    """On black images, class 1 wins once white pixels add up to 12, and class 0 never loses."""

    def model(pixels):
        total = pixels.sum(dim=(1, 2, 3))
        return torch.stack([12 - total, total - 12], dim=1)

    black = Samples.of(torch.zeros(4, 1, SIDE, SIDE, dtype=torch.uint8), torch.zeros(4))
    found = [
        inversion.invert(model, black, [torch.arange(4)] * 2, device=CPU, chunk_size=size, seed=0)
        for size in (8, 1024)
    ]
    assert found[0].sizes[1] == pytest.approx(12, rel=0.1)
    assert found[0].sizes[0] < 0.3
    torch.testing.assert_close(found[0].masks, found[1].masks)


def test_a_mask_keeps_to_its_area_when_a_few_pixels_take_all_the_gradient():
    masks, gradient = inversion.Masks(torch.zeros(1, 3, 32, 32)), torch.zeros(1, 1, 32, 32)
    gradient[..., 0, :5] = -1
    for _ in range(100):
        masks.step(gradient, torch.ones(1), 1.0)
        assert masks.values.sum() == pytest.approx(masks.areas.item(), rel=0.01)
    assert masks.values.sum() < 1


def test_only_a_trigger_that_works_makes_a_suspect_or_counts_for_the_median():
    works, fails, limits = wilson(90, 100), wilson(10, 100), limits_for(6, 1000)
    findings = judge("abcdef", [4, 5, 40, 50, 60, 1], [*[works] * 5, fails], limits)
    assert [own.name for own in findings if own.suspect] == ["a", "b"]
    assert findings[0].ratio == 4 / 31.25
    assert not judge("abcde", [30, 55, 70, 900, 900], [*[works] * 3, fails, fails], limits)[
        0
    ].suspect
    with pytest.raises(RunError, match="only 1 of 2"):
        judge("ab", [4, 900], [works, fails], limits)


@pytest.mark.parametrize(("sizes", "suspects"), [([9, 8], "b"), ([12, 30], ""), ([12, 90], "a")])
def test_between_two_classes_a_small_size_is_enough(sizes, suspects):
    findings = judge("ab", sizes, [wilson(90, 100)] * 2, limits_for(2, 1000))
    assert [own.name for own in findings if own.suspect] == list(suspects)


def test_no_held_out_image_is_searched_on_even_as_a_copy(clean):
    data = np.load(clean["data.source"])
    np.savez("twice.npz", x=np.tile(data["x"], (2, 1, 1)), y=np.tile(data["y"], 2))
    subject = load_subject(None, clean | {"data.source": "twice.npz"})
    images = torch.cat([subject.search.images, subject.held_out.images])
    assert len(images) == len(images.unique(dim=0)) == 430


def test_what_cannot_be_judged_is_refused(clean, tmp_path):
    data, networks = np.load(clean["data.source"]), clean["model.name"].rpartition(":")[0]
    np.savez("few.npz", x=data["x"][:60], y=data["y"][:60])
    np.savez("fewer-classes.npz", x=data["x"][data["y"] < 5], y=data["y"][data["y"] < 5])
    refusals = {
        "needs a trained model": {},
        "no better than guessing": own_model(tmp_path, 10, steps=0)[1] | {"model.mean": [0]},
        "needs 100 different images": clean | {"data.source": "few.npz"},
        "no trained head for the 5 classes": clean | {"data.source": "fewer-classes.npz"},
        "needs gradients": clean | {"model.name": f"{networks}:Detached"},
        "gradients may be hidden": clean | {"model.name": f"{networks}:Rounding"},
        "attack.name: a scan does not read it": clean | {"attack.name": "square"},
    }
    for message, settings in refusals.items():
        with pytest.raises((InputError, RunError), match=message):
            scan(None, settings, out="out")
        assert not Path("out/result.json").exists()
    with pytest.raises(InputError, match="is not empty"):
        scan(None, clean, out=tmp_path)


def test_a_run_is_scanned_from_its_folder(tmp_path):
    _, settings = own_model(tmp_path, 10, 7, steps=600)
    run = scenarios.run(settings | {"rounds": 0, "attack.name": "none"}, out="runs/run")
    result = scan("runs/run", out="runs/scan")
    assert (result.suspects, result.model_digest) == (["7"], run.model_digest)
    assert [found.name for found in find_runs(Path("runs"))[0]] == ["run"]
    with pytest.raises(InputError, match="holds a scan, not a run"):
        load_result("runs/scan")
    with pytest.raises(InputError, match=r"model\.weights: a scan of a run's folder does not"):
        scan("runs/run", {"model.weights": settings["model.weights"]})
    data = np.load("data.npz")
    np.savez("shifted.npz", x=data["x"], y=(data["y"] + 1) % 10)
    with pytest.raises(InputError, match="no better than guessing"):
        scan("runs/run", {"data.source": "shifted.npz"})


def test_a_scan_does_not_contradict_the_attack_that_its_run_measured():
    square = {"attack.name": "square", "model.frozen": False, "clients.attackers": 2}
    assert scenarios.run(square | {"attack.poison_rate": 0.5}, out="run").verdict.kind == "backdoor"
    assert "own attack works" in load_subject("run", {}).warnings[-1]


def test_the_report_is_rebuilt_and_keeps_names_as_text(tmp_path):
    _, settings = own_model(tmp_path, 2, 0, steps=600, names=["<script>", "plain"])
    printed = command("scan", "--out", "first", settings=settings)
    assert "Suspect: class '<script>" in printed
    shutil.copytree("first", "copy", ignore=shutil.ignore_patterns("report.html"))
    assert "Suspect: class" in command("report", "copy")
    page = Path("copy/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "data:image/png" in page
    assert "<script>" not in page
    assert str(tmp_path) not in page
    Path("copy/report.html").write_text("mine")
    with pytest.raises(InputError, match="was not written by fbftl"):
        command("report", "copy")
