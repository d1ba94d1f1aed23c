"""A user's classifier is audited as it is."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import networks
from support.scenarios import run
from torch import nn
from torch.utils.data import TensorDataset

import fbftl_flwr
from fbftl_flwr import InputError
from fbftl_flwr.attacks.gradcam import grad_cam
from fbftl_flwr.data.decode import decode
from fbftl_flwr.defenses import (
    CalibratedFilter,
    ConfidenceFilter,
    Guarded,
    Inputs,
    harden,
    train_detector,
)
from fbftl_flwr.models.build import build_model
from fbftl_flwr.models.classifier import own_state, whole_model
from fbftl_flwr.models.external import expected_inputs
from fbftl_flwr.models.spec import ModelSpec
from fbftl_flwr.report.summary import summarise
from fbftl_flwr.training.pretrain import Schedule

SHAPE = (1, 32, 32)
PIXELS = torch.rand(4, *SHAPE, generator=torch.Generator().manual_seed(1))


def path_of(name):
    return f"{networks.__file__}:{name}"


def accuracy(network, samples, change=lambda pixels: pixels):
    with torch.no_grad():
        predicted = network(change(samples.pixels("cpu"))).argmax(dim=1)
    return (predicted == samples.labels).float().mean().item()


def trained(plan, change=lambda pixels, labels: (pixels, labels), epochs=12):
    torch.manual_seed(0)
    samples = plan.data.private
    pixels, labels = change(samples.pixels("cpu"), samples.labels)
    return networks.fit(networks.QuickStart(), pixels, labels, epochs)


@pytest.fixture(scope="module")
def clean(plan):
    return trained(plan)


def given(network, settings=None):
    torch.save(network.state_dict(), "mine.pt")
    chosen = {"model.name": path_of("QuickStart"), "model.weights": "mine.pt"}
    return chosen | {"attack.name": "square"} | (settings or {})


@pytest.mark.parametrize(
    ("name", "linear_layers", "has_map"),
    [
        ("QuickStart", 3, True),
        ("LogProbabilities", 3, True),
        ("Probabilities", 3, True),
        ("WithFeatures", 3, True),
        ("Branching", 3, True),
        ("SkipAroundHead", 0, True),
        ("convolutional_head", 0, True),
        ("perceptron", 2, False),
        ("transformer", 1, True),
    ],
)
def test_the_split_computes_what_the_network_does(name, linear_layers, has_map):
    torch.manual_seed(0)
    network = getattr(networks, name)().eval()
    output, state = network(PIXELS), {k: v.clone() for k, v in network.state_dict().items()}
    model = whole_model(network, SHAPE)
    logits = model(PIXELS)
    expected = output[0] if name == "WithFeatures" else output
    torch.testing.assert_close(logits.softmax(1) if name == "Probabilities" else logits, expected)
    assert sum(isinstance(layer, nn.Linear) for layer in model.head) == linear_layers
    torch.testing.assert_close(own_state(model), state)
    labels = torch.arange(4)
    flat = torch.cat([grad_cam(model, PIXELS, (labels + k) % 10)[1] for k in (0, 4, 8)])
    assert bool(flat.all()) != has_map


def test_one_output_is_read_as_two_classes():
    network = nn.Sequential(networks.QuickStart(1), nn.Sigmoid()).eval()
    expected = network(PIXELS)[:, 0]
    torch.testing.assert_close(whole_model(network, SHAPE)(PIXELS).softmax(1)[:, 1], expected)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("torchvision/resnet18", 32),
        ("torchvision/mobilenet_v3_small", 64),
        ("torchvision/squeezenet1_1", 64),
        ("timm/resnet18", 64),
        ("timm/vit_tiny_patch16_224", 64),
    ],
)
def test_a_library_model_keeps_its_pooling_and_normalisation(name, size):
    import timm
    from torchvision.models import get_model

    spec, (library, short) = ModelSpec(name, input_size=size), name.split("/")
    options = {"img_size": size} if "vit" in name else {}
    network = (timm.create_model if library == "timm" else get_model)(short, **options).eval()
    model, pixels = build_model(spec, (3, size, size), 1000), torch.rand(2, 3, size, size)
    network.load_state_dict(own_state(model))
    mean, std = (torch.tensor(own).view(3, 1, 1) for own in expected_inputs(spec)[1:3])
    torch.testing.assert_close(model(pixels), network((pixels - mean) / std), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "torchvision/resnet50"])
@pytest.mark.parametrize("size", [(300, 500), (640, 333)])
def test_images_are_framed_as_the_publisher_does(name, size):
    import timm
    from torchvision.models import ResNet50_Weights

    coarse = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)
    transform = ResNet50_Weights.DEFAULT.transforms()
    if name.startswith("timm"):
        config = timm.get_pretrained_cfg(name[5:]).to_dict()
        transform = timm.data.create_transform(**timm.data.resolve_data_config(config))
    side, mean, std, framing, *_ = expected_inputs(ModelSpec(name))
    theirs = transform(image) * torch.tensor(std).view(3, 1, 1) + torch.tensor(mean).view(3, 1, 1)
    ours = decode(np.asarray(image), side, framing=framing)
    assert np.abs(ours - 255 * theirs.numpy()).max() < 2.5


def test_no_rounds_measure_the_given_model(plan, clean):
    result = run(given(clean, {"rounds": 0}), "out")
    assert result.accuracy == pytest.approx(accuracy(clean, plan.data.test), abs=0.01)
    assert result.accuracy > 0.85
    assert (result.head, result.attack_success.attacked.high < 0.15) == ("given", True)
    assert result.verdict.kind != "exposed"
    torch.testing.assert_close(fbftl_flwr.load_weights("out"), dict(clean.state_dict()))


def test_a_backdoor_in_the_given_head_is_seen(plan, learner):
    backdoor = fbftl_flwr.attacks.Backdoor(fbftl_flwr.attacks.Square(), 0, poison_rate=0.2)
    poisoned = backdoor.poison(plan.data.private, learner.reference, 0)
    network = trained(plan, lambda *_: (poisoned.pixels("cpu"), poisoned.labels), epochs=30)
    result = run(given(network, {"rounds": 0}), "out")
    victims = plan.data.test[backdoor.victims(plan.data.test)[:64]]
    stamped = backdoor.trigger(victims, learner.reference, 0).images / 255
    truth = (network(stamped).argmax(dim=1) == 0).float().mean().item()
    assert result.attack_success.attacked.rate == pytest.approx(truth, abs=0.02)
    assert (result.verdict.kind, truth > 0.5) == ("exposed", True)
    assert "obeys this trigger" in " ".join(summarise(Path("out")).split())


def test_a_runs_weights_load_into_the_users_class(plan, clean):
    result = run(given(clean), "out")
    network = networks.QuickStart()
    network.load_state_dict(load_file(fbftl_flwr.export_model("out", "mine.safetensors")))
    assert accuracy(network, plan.data.test) == pytest.approx(result.accuracy, abs=0.01)
    assert torch.equal(network.conv2.weight, clean.conv2.weight)
    assert not torch.equal(network.fc1.weight, clean.fc1.weight)


def test_a_head_for_classes_in_another_order_is_refused(plan):
    shifted = trained(plan, lambda pixels, labels: (pixels, (labels + 1) % 10))
    with pytest.raises(InputError, match="no better than guessing"):
        run(given(shifted))
    result = run(given(shifted, {"model.head_layers": 1, "pretrain.epochs": 30}), "out")
    assert (result.head, result.accuracy > 0.5) == ("new", True)
    assert "new head" in summarise(Path("out"))


def test_an_unstated_normalisation_is_refused(plan):
    def standardise(pixels):
        return (pixels - 0.5) / 0.5

    network = trained(plan, lambda pixels, labels: (standardise(pixels), labels))
    with pytest.raises(InputError, match=r"model.mean=\[0.5\] and model.std=\[0.5\]"):
        run(given(network))
    result = run(given(network, {"rounds": 0, "model.mean": [0.5], "model.std": [0.5]}))
    expected = accuracy(network, plan.data.test, standardise)
    assert result.accuracy == pytest.approx(expected, abs=0.01)


def test_other_classes_replace_the_last_layer_only():
    model = build_model(ModelSpec(path_of("five_classes")), SHAPE, 10)
    widths = [layer.out_features for layer in model.head if isinstance(layer, nn.Linear)]
    assert (widths, model.own_head) == ([60, 40, 10], False)


@pytest.mark.parametrize("frozen", [None, False])
def test_frozen_parameters_never_train(clean, frozen):
    settings = {"model.name": path_of("first_layer_frozen")}
    run(given(clean, settings | ({} if frozen is None else {"model.frozen": frozen})), "out")
    final = fbftl_flwr.load_weights("out")
    assert torch.equal(final["conv1.weight"], clean.conv1.weight)
    assert not torch.equal(final["conv2.weight"], clean.conv2.weight)
    with pytest.raises(InputError, match="requires_grad=False"):
        run(given(clean, {"model.name": path_of("all_frozen")}))


def test_defences_take_a_plain_module_and_data_set(plan, clean):
    public, test = plan.data.public, plan.data.test
    labels = public.labels.clone()
    held_out = TensorDataset(public.pixels("cpu")[:300], labels[:300])
    labels[300:400] = (labels[300:400] + 1) % 10
    mislabelled = TensorDataset(public.pixels("cpu")[300:], labels[300:])
    for sieve in (ConfidenceFilter(), CalibratedFilter.calibrate(held_out, clean)):
        kept = sieve.keep(mislabelled, clean).float()
        assert kept[100:].mean() > max(0.85, kept[:100].mean() + 0.3)

    guarded = Guarded(clean, clean, train_detector(clean, held_out, steps=10)).eval()
    assert accuracy(guarded, test) > 0.7

    network = networks.QuickStart()
    network.load_state_dict(clean.state_dict())
    harden(network, held_out, Schedule(1, 0.01, 64))
    assert not torch.equal(network.conv1.weight, clean.conv1.weight)
    assert accuracy(network, test) > 0.5

    standardised = TensorDataset(held_out.tensors[0] * 2 - 1, held_out.tensors[1])
    with pytest.raises(InputError, match="give its normalisation"):
        ConfidenceFilter().keep(standardised, clean)
    assert len(ConfidenceFilter().keep(standardised, clean, inputs=Inputs([0.5], [0.5]))) == 300
