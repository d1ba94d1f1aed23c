import pytest
import torch
from torch import nn

from fbftl_flwr import InputError
from fbftl_flwr.models.build import build_model
from fbftl_flwr.models.spec import ModelSpec
from fbftl_flwr.models.transfer import Backbone, TransferModel, mlp
from fbftl_flwr.models.weights import load_model_weights


def backbone():
    return nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.ReLU(), nn.Conv2d(4, 8, 3))


def load(state):
    torch.save(state, "w.pt")
    load_model_weights(TransferModel(Backbone(network := backbone()), mlp([8, 3])), "w.pt")
    return network


def test_a_classifier_of_any_name_is_passed_over():
    head = [nn.Flatten(), nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)]
    whole = nn.Sequential(*backbone(), *head)
    assert torch.equal(load(whole.state_dict())[2].weight, whole[2].weight)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("4.weight", (8, 8, 3, 3)),
        ("4.weight", (8, 8, 1, 1)),
        ("0.bias", (4,)),
        ("1.running_mean", (4,)),
        ("register_tokens", (1, 4, 8)),
    ],
)
def test_a_layer_that_the_model_lacks_is_refused(name, shape):
    with pytest.raises(InputError, match=f"layers that this model lacks: {name}"):
        load(backbone().state_dict() | {name: torch.ones(shape), "fc.weight": torch.ones(2, 8)})


def test_a_deeper_transformer_is_refused():
    import timm

    name = "vit_tiny_patch16_224"
    spec = ModelSpec(f"timm/{name}", weights="w.pt", input_size=32)
    torch.save(timm.create_model(name, img_size=32).state_dict(), "w.pt")
    build_model(spec, (3, 32, 32), 2)
    torch.save(timm.create_model(name, img_size=32, depth=13).state_dict(), "w.pt")
    with pytest.raises(InputError, match=r"lacks: blocks\.12\."):
        build_model(spec, (3, 32, 32), 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {f"net.{k}": v for k, v in s.items()}, r"holds net\.0\.weight \(4, 3, 3, 3\)"),
        (lambda s: {"weights": s, "epoch": 3}, r"holds weights \(OrderedDict\), epoch \(int\)"),
        (lambda s: s | {"2.bias": torch.ones(9)}, r"shape \(8,\); it holds 2\.bias \(9,\)"),
        (lambda s: s | {"2.bias": torch.full([8], torch.nan)}, "not finite"),
        (lambda s: s | {"2.bias": torch.ones(8, dtype=torch.int8)}, "quantised"),
    ],
)
def test_a_file_that_does_not_fit_is_described(change, message):
    with pytest.raises(InputError, match=message):
        load(change(backbone().state_dict()))
