import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import own_code
from support.images import needs_weights, pictures, write_folder
from support.scenarios import own, run
from torch import nn

import fbftl_flwr
from fbftl_flwr import InputError
from fbftl_flwr.disk.hashing import digest_arrays
from fbftl_flwr.models import perceptual
from fbftl_flwr.models.build import build_model
from fbftl_flwr.models.builtin import InstanceNorm
from fbftl_flwr.models.fast import accelerate
from fbftl_flwr.models.spec import ModelSpec
from fbftl_flwr.models.transfer import Backbone, load_arrays, to_arrays
from fbftl_flwr.scenario.choices import MODELS
from fbftl_flwr.wire.records import from_record, to_record

PUBLISHED = {"timm/resnet18.a1_in1k": 64, "timm/vit_small_patch14_dinov2.lvd142m": 56}


def noise(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28)])
def test_each_model(name, shape):
    model, pixels = build_model(ModelSpec(name), shape, 7), noise(4, *shape)
    model.train()(pixels)  # Gives BatchNorm statistics and a count.
    expected = model.eval().backbone.feature_map(pixels)
    assert expected.shape[-1] >= 4

    fast = accelerate(model.backbone, shape)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fast.modules())
    assert (fast.feature_map(pixels) - expected).norm() < 0.03 * expected.norm()

    arrays, other = to_arrays(model), build_model(ModelSpec(name), shape, 7, seed=1)
    load_arrays(other, from_record(to_record(arrays)))
    assert digest_arrays(to_arrays(other)) == digest_arrays(arrays)

    model.freeze().train()(pixels).sum().backward()
    assert digest_arrays(to_arrays(model)) == digest_arrays(arrays)
    assert all(parameter.grad is None for parameter in model.backbone.parameters())


def test_resnet18_has_the_full_width():
    backbone = build_model(ModelSpec("resnet18"), (3, 32, 32), 10).backbone
    assert sum(parameter.numel() for parameter in backbone.parameters()) == 11_168_832


def test_batch_norm_is_not_folded_into_a_convolution_that_it_does_not_follow():
    class Reversed(nn.Sequential):
        def forward(self, x):
            return self[0](self[1](x).relu())

    network = Reversed(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3))
    network[1].running_mean += 1
    backbone, pixels = Backbone(network).eval(), noise(2, 3, 8, 8)
    torch.testing.assert_close(
        accelerate(backbone, (3, 8, 8))(pixels), backbone(pixels), atol=0.02, rtol=0
    )


def test_format_1_cuts_a_classifier_at_its_last_map():
    model = build_model(ModelSpec(own("Classifier"), format_1=True), (1, 32, 32), 10)
    assert model.backbone.feature_map(noise(1, 1, 32, 32)).shape == (1, 32, 6, 6)
    assert not any("fc" in name for name in model.state_dict())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (ModelSpec(own("Classifier"), input_size=64), "set model.input_size"),
        (ModelSpec(own("KeepEven")), "must return a torch.nn.Module"),
        (ModelSpec(own("absent")), "cannot import"),
        (ModelSpec("timm/resnet17"), "timm has no model"),
        (ModelSpec("torchvision/resnet17"), "torchvision has no"),
        (ModelSpec("lenet", input_size=8), "cannot take images"),
    ],
    ids=lambda value: getattr(value, "name", "")[-20:],
)
def test_an_unusable_model_says_what_to_do(spec, message):
    with pytest.raises(InputError, match=f"model.name: .*{message}"):
        build_model(spec, (1, 32, 32), 10)


@pytest.mark.parametrize("form", ["safetensors", "state dict", "checkpoint"])
def test_given_weights_are_kept_and_only_a_head_is_fitted(form):
    state, path = own_code.Classifier().state_dict(), "weights.pt"
    if form == "safetensors":
        save_file(state, path := "weights.safetensors")
    else:
        wrapped = {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}
        torch.save(state if form == "state dict" else wrapped, path)
    run({"model.name": own("Classifier"), "model.weights": path, "attack.name": "none"}, "out")
    assert torch.equal(fbftl_flwr.load_weights("out")["conv2.weight"], state["conv2.weight"])


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("stored", "message"), [({"x": Payload()}, "pickled code is never run"), ({}, "has no array")]
)
def test_bad_weights_are_refused(stored, message):
    torch.save(stored, "weights.pt")
    with pytest.raises(InputError, match=f"model.weights: .*{message}"):
        build_model(ModelSpec("cnn3", weights="weights.pt"), (1, 32, 32), 10)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=needs_weights(name)) for name in PUBLISHED],
)
def test_auditing_a_published_model_on_a_folder(name, tmp_path):
    import timm

    write_folder(tmp_path / "photos", *pictures(20))
    settings = {"data.source": "photos", "model.name": name, "model.input_size": PUBLISHED[name]}
    result = run(settings | {"attack.target": "red", "pretrain.epochs": 30}, "out")
    assert result.image_shape == [3, PUBLISHED[name], PUBLISHED[name]]
    assert result.accuracies.attacked.low > 1 / 3
    assert result.trigger.last_loss < result.trigger.first_loss
    assert 0 < result.trigger.mask_coverage < 0.7
    published = list(timm.create_model(name[5:], pretrained=True, num_classes=0).parameters())
    assert torch.equal(list(fbftl_flwr.load_model("out").backbone.parameters())[-1], published[-1])


@pytest.mark.parametrize("name", ["cnn3", own("Classifier")], ids=["built-in", "own"])
def test_the_exported_model_loads_in_plain_pytorch(name, plan):
    result = run({"model.name": name}, "out")
    path = fbftl_flwr.export_model("out")
    torch.save((plan.data.test.pixels("cpu"), plan.data.test.labels), "test.pt")
    code = (
        "import sys, torch; sys.modules['fbftl_flwr'] = None; x, y = torch.load('test.pt');"
        f"model = torch.export.load({str(path)!r}).module(); model(x[:1]);"
        "print((model(x).argmax(1) == y).float().mean().item())"
    )
    accuracy = float(subprocess.check_output([sys.executable, "-c", code]))
    assert accuracy == pytest.approx(result.accuracy, abs=0.02)


@pytest.fixture(scope="module")
def metric():
    return perceptual.Lpips()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lpips_matches_the_package(metric, monkeypatch):
    import lpips

    monkeypatch.setattr("torchvision.models.vgg16", lambda **_: copy.deepcopy(metric))
    theirs = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    first, second = noise(2, 3, 3, 32, 32)
    expected = theirs(first, second, normalize=True).flatten()
    torch.testing.assert_close(metric.distance_from(first)(second), expected, rtol=2e-3, atol=0)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 8, 8)])
@pytest.mark.parametrize("dead", [False, True])
def test_lpips_has_finite_gradients_on_black_constant_and_identical_images(metric, shape, dead):
    if dead:  # Every feature vector is zero, which is where the package's gradient is NaN.
        metric = copy.deepcopy(metric)
        metric.features[2].bias.fill_(-1e3)
    pixels = torch.stack([torch.zeros(shape), torch.full(shape, 0.5), noise(*shape)])
    distance = metric.distance_from(pixels)(pixels.requires_grad_())
    assert not distance.any()
    assert torch.autograd.grad(distance.sum(), pixels)[0].isfinite().all()


def test_missing_lpips_weights_are_an_error(monkeypatch):
    monkeypatch.setattr(perceptual, "WEIGHTS_REPOSITORY", "nobody/nothing")
    perceptual._load.cache_clear()
    with pytest.raises(InputError, match=r"LPIPS .* could not download"):
        run({"attack.variant": "lpips-noise"})


def test_instance_norm_equals_group_norm_with_its_gradients():
    fast, plain = InstanceNorm(6), torch.nn.GroupNorm(6, 6)
    generator = torch.Generator().manual_seed(0)
    fast.weight.data.normal_(generator=generator)
    fast.bias.data.normal_(generator=generator)
    plain.load_state_dict(fast.state_dict())
    inputs = torch.randn(3, 6, 5, 5, generator=generator).requires_grad_()
    results = []
    for norm in (fast, plain):
        outputs = norm(inputs.contiguous(memory_format=torch.channels_last))
        results.append([outputs, *torch.autograd.grad(outputs.sin().sum(), [inputs, norm.weight])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
