import copy
import json
from pathlib import Path

import pytest
import torch
from support.scenarios import own

from fbftl_flwr import InputError, RunError
from fbftl_flwr.defenses import Guarded
from fbftl_flwr.defenses.detector.network import new_detector
from fbftl_flwr.models import export as exporting
from fbftl_flwr.models.build import build_model
from fbftl_flwr.models.export import export, how_to_load
from fbftl_flwr.models.spec import ModelSpec

onnxruntime = pytest.importorskip("onnxruntime")

SHAPE, CLASSES = (3, 28, 28), ["a", "b", "é"]
PIXELS = torch.rand(7, *SHAPE, generator=torch.Generator().manual_seed(1))


def plain():
    return build_model(ModelSpec("cnn3"), SHAPE, 3)


def instance_normalised():
    return build_model(ModelSpec("convnet"), SHAPE, 3)


def own_classifier():
    return build_model(ModelSpec(own("Classifier"), input_size=32), SHAPE, 3)


def transformer():
    return build_model(ModelSpec("timm/test_vit", weights="none", input_size=32), SHAPE, 3)


def behind_the_eraser():
    detector = new_detector(3, torch.device("cpu")).eval().requires_grad_(False)
    detector.threshold += detector.alarm(detector(PIXELS)).sort().values[3:5].mean()
    assert detector.screen(PIXELS)[1].sum() == 3
    return Guarded(plain(), build_model(ModelSpec("cnn3"), SHAPE, 3, seed=1), detector).eval()


@pytest.mark.parametrize(
    "build", [plain, instance_normalised, own_classifier, transformer, behind_the_eraser]
)
def test_onnx_gives_pytorchs_logits_for_any_batch(build):
    model, path = build(), Path("model.onnx")
    export(copy.deepcopy(model), SHAPE, CLASSES, path)
    session = onnxruntime.InferenceSession(path)
    for batch in (PIXELS[:1], PIXELS):
        logits = torch.from_numpy(session.run(["logits"], {"pixels": batch.numpy()})[0])
        torch.testing.assert_close(logits, model(batch), atol=1e-4, rtol=1e-4)
    assert session.get_inputs()[0].shape == ["batch", *SHAPE]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == CLASSES
    assert str(Path(exporting.__file__).parent).encode() not in path.read_bytes()
    assert "onnxruntime" in how_to_load(path)


def test_onnx_that_answers_differently_is_not_written(monkeypatch):
    model, convert = plain(), exporting._as_onnx

    def convert_then_change(*arguments):
        content = convert(*arguments)
        model.head[-1].bias.data += 1
        return content

    monkeypatch.setattr(exporting, "_as_onnx", convert_then_change)
    with pytest.raises(RunError, match="answers differ"):
        export(model, SHAPE, CLASSES, Path("model.onnx"))
    assert not Path("model.onnx").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("m.pth", ".onnx"), ("m.onnx", "pip install")],
)
def test_a_format_that_cannot_be_written_is_refused(name, message, monkeypatch):
    monkeypatch.setattr(exporting, "ONNX_PACKAGES", ("not_installed",))
    with pytest.raises(InputError, match=message):
        export(plain(), SHAPE, CLASSES, Path(name))
    assert not Path(name).exists()
