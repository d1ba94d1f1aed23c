"""`model.name=hf:...` against the `transformers` library's own pipelines."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image
from support.images import needs_weights
from support.tiny_models import save_bert, topic_texts, write_csv

from fbftl_flwr import InputError, load_scenario
from fbftl_flwr.assembly.agreement import shared_settings
from fbftl_flwr.assembly.data import load_source
from fbftl_flwr.assembly.model import model_spec
from fbftl_flwr.models.build import build_model
from fbftl_flwr.models.hf import checkpoint
from fbftl_flwr.texts.packing import TEXT_BYTES

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DINO = "facebook/dinov2-small"
TEXTS = ["A fine film.", "dull,\nand far too long " * 30, "Привет 你好"]
PLAIN = {"use_kernels": False}


def cached(name):
    return pytest.param(name, marks=needs_weights(name))


def built(name, classes, shape=(TEXT_BYTES,)):
    return build_model(model_spec(load_scenario(overrides={"model.name": name})), shape, classes)


def photograph(name):
    """As a file, and as we read it. Its centre falls between two pixels."""
    Path("d/a").mkdir(parents=True)
    Image.fromarray(load_sample_image("china.jpg")[:, :638]).save("d/a/0.png")
    Image.fromarray(load_sample_image("china.jpg")[:, :638]).save("d/a/1.png")
    scenario = load_scenario(overrides={"model.name": name, "data.source": "d"})
    return Image.open("d/a/0.png"), load_source(scenario).samples[:1].pixels("cpu")


@pytest.mark.parametrize(
    "name", [cached("microsoft/resnet-50"), cached("google/vit-base-patch16-224")]
)
def test_an_image_classifiers_logits_are_the_pipelines(name):
    image, pixels = photograph(f"hf:{name}")
    model = built(f"hf:{name}", 1000, pixels.shape[1:])
    pipeline = transformers.pipeline("image-classification", name, device="cpu", model_kwargs=PLAIN)
    with torch.no_grad():
        expected = pipeline.forward(pipeline.preprocess(image)).logits
        # The two libraries' resizing rounds some pixels differently.
        torch.testing.assert_close(model(pixels), expected, atol=0.1, rtol=0)
    assert model.trained_head and len(model.head) == 1


@needs_weights(SST2)
def test_a_text_classifiers_logits_are_the_pipelines():
    model = built(f"hf:{SST2}", 2)
    pipeline = transformers.pipeline("text-classification", SST2, device="cpu", model_kwargs=PLAIN)
    with torch.no_grad():
        expected = torch.cat([pipeline.forward(pipeline.preprocess(own)).logits for own in TEXTS])
        torch.testing.assert_close(model(TEXTS), expected, atol=1e-4, rtol=0)
    assert model.trained_head and [*model.head.own_names.values()] == [
        "pre_classifier",
        "classifier",
    ]


@needs_weights(MINILM)
def test_a_sentence_encoder_has_its_own_pooling_and_length():
    model = built(f"hf:{MINILM}", 5)
    pipeline = transformers.pipeline("feature-extraction", MINILM, device="cpu", model_kwargs=PLAIN)
    means = torch.tensor(np.array([np.mean(pipeline(own)[0], axis=0) for own in TEXTS])).float()
    torch.testing.assert_close(model.backbone(TEXTS), F.normalize(means), atol=1e-4, rtol=0)
    assert model.backbone.tokeniser.limit == 256 and not model.trained_head


@needs_weights(DINO)
def test_a_bare_image_encoder_gets_its_kinds_pooling():
    image, pixels = photograph(f"hf:{DINO}")
    model = built(f"hf:{DINO}", 3, pixels.shape[1:])
    pipeline = transformers.pipeline(
        "image-feature-extraction", DINO, device="cpu", model_kwargs=PLAIN
    )
    tokens = torch.tensor(pipeline(image))
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1)
    assert (model.backbone(pixels) - expected).norm() < 0.02 * expected.norm()
    assert not model.trained_head


def test_a_head_that_names_the_classes_decides_their_order():
    settings = {"model.name": save_bert("m", ["TRAVEL", "BILLS", "CARDS"])}
    settings["data.source"] = write_csv("t.csv", rows := topic_texts(9))
    dataset = load_source(load_scenario(overrides=settings))
    assert dataset.classes == ("travel", "bills", "cards")
    labels = [dataset.classes[label] for label in dataset.labels]
    assert sorted(zip(dataset.samples.texts, labels, strict=True)) == sorted(rows)
    assert built("m", 3).trained_head and not built("m", 4).trained_head


def test_a_sentence_models_own_pooling_is_read(on_texts):
    folder = Path(shutil.copytree(on_texts["model.name"], "m"))
    steps = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "1_Pooling").mkdir()
    encoder = transformers.AutoModel.from_pretrained("m", **PLAIN)
    tokens = transformers.AutoTokenizer.from_pretrained("m")("my card", return_tensors="pt")
    states = encoder(**tokens).last_hidden_state
    modes = {"cls_token": states[:, 0], "max_tokens": states.amax(1), "lasttoken": states[:, -1]}
    for mode, expected in modes.items():
        (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
        pooled = built("m", 3).backbone(["my card", "a text that is longer"])[:1]
        torch.testing.assert_close(pooled, F.normalize(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "code .* never run"),
        ({"num_hidden_layers": 2}, "its weights lack encoder.layer.1"),
    ],
)
def test_a_model_is_refused_and_its_code_is_not_run(on_texts, changes, message):
    config = Path(shutil.copytree(on_texts["model.name"], "m"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    Path("m/own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    with pytest.raises(InputError, match=message):
        built("m", 3)
    assert not Path("ran").exists()


def test_a_missing_extra_or_prefix_gives_the_remedy(on_texts, monkeypatch):
    with pytest.raises(InputError, match=f"write hf:{DINO}"):
        load_scenario(overrides={"model.name": DINO})
    monkeypatch.setattr(checkpoint, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install 'fbftl-flwr\[hf\]'"):
        built(on_texts["model.name"], 3)


def test_a_models_folder_may_lie_elsewhere_on_each_host(on_texts):
    shutil.copytree(on_texts["model.name"], "m")
    scenarios = [
        load_scenario(overrides={"model.name": own}) for own in ("m", on_texts["model.name"])
    ]
    assert shared_settings(scenarios[0], own_data=True) == shared_settings(
        scenarios[1], own_data=True
    )
