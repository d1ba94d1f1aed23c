"""From a model's name to a seeded `TransferModel`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fbftl_flwr.methods.plugins import is_transformers_model
from fbftl_flwr.models.adapters import add_adapters
from fbftl_flwr.models.bare import FLAT_MAP_ADVICE, MapOutput
from fbftl_flwr.models.builtin import ARCHITECTURES
from fbftl_flwr.models.classifier import OwnHead, for_classes, whole_model
from fbftl_flwr.models.external import create_network, expected_inputs, publishes_head
from fbftl_flwr.models.format_1 import cut_off_head
from fbftl_flwr.models.spec import ModelSpec
from fbftl_flwr.models.standardiser import Standardiser
from fbftl_flwr.models.text_backbone import PooledText
from fbftl_flwr.models.transfer import Backbone, TransferModel, mlp
from fbftl_flwr.models.weights import load_model_weights
from fbftl_flwr.models.whole_backbone import WholeBackbone, is_map
from fbftl_flwr.runtime.compute import seeded_torch
from fbftl_flwr.runtime.errors import InputError, brief
from fbftl_flwr.runtime.seeding import derive_seed


def build_model(
    spec: ModelSpec, image_shape: Sequence[int], classes: int, seed: int = 0
) -> TransferModel:
    """`trained_head` on the model says whether the weights held its head."""
    with seeded_torch(derive_seed(seed, "initial weights")):
        model = (_builtin if spec.builtin else _external)(spec, image_shape, classes)
    if spec.weights not in ("none", "default"):
        model.trained_head = load_model_weights(model, spec.weights)
    if spec.lora:
        add_adapters(model, spec.lora)
    model.backbone.set_channels_last(model.backbone.channels_last)
    return model.eval()


def _builtin(spec: ModelSpec, image_shape: Sequence[int], classes: int) -> TransferModel:
    architecture = ARCHITECTURES[spec.name]
    backbone = Backbone(
        architecture.network(image_shape[0]),
        mean=spec.mean or (0.5,),
        std=spec.std or (0.25,),
        input_size=spec.input_size,
        grid=architecture.grid,
        stochastic=False,
    )
    hidden = architecture.hidden[: (spec.head_layers or architecture.head_layers) - 1]
    return TransferModel(backbone, mlp([_width(spec, backbone, image_shape), *hidden, classes]))


def _external(spec: ModelSpec, image_shape: Sequence[int], classes: int) -> TransferModel:
    network = create_network(spec, classes)
    if isinstance(network, TransferModel) and not spec.format_1:
        model = network
    elif isinstance(network, TransferModel | Backbone):
        backbone = network.backbone if isinstance(network, TransferModel) else network
        model = TransferModel(backbone, nn.Sequential())
    else:
        model = _adopted(spec, network, image_shape)
    model.fixed = {name for name, value in model.named_parameters() if not value.requires_grad}
    layers = spec.head_layers or (1 if isinstance(model.backbone, PooledText) else None)
    width = _width(spec, model.backbone, image_shape)
    kept = for_classes(model, classes, layers, width)
    # A pre-trained head of several layers expects its embeddings as they are.
    is_plain = not isinstance(model.head, OwnHead) or len(model.head) == 1
    if (spec.lora or is_transformers_model(spec.name)) and is_plain and _starts_affine(model.head):
        model.backbone.standardiser = Standardiser(width)
    model.own_head = kept
    model.trained_head = kept and spec.weights == "default" and publishes_head(spec, classes)
    return model


def _starts_affine(head: nn.Sequential) -> bool:
    return len(head) > 0 and isinstance(head[0], nn.Linear) and head[0].bias is not None


def _adopted(spec: ModelSpec, network: nn.Module, image_shape: Sequence[int]) -> TransferModel:
    inputs = expected_inputs(spec)
    first = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    channels = image_shape[0] if first is None else first.in_channels
    if channels < image_shape[0] or len(inputs.mean) > channels:
        raise InputError(f"model.name: {spec.name} takes grey images, but was given colour")
    side = inputs.size or image_shape[-1]
    preprocessing: dict[str, Any] = {"std": inputs.std, "input_size": inputs.size}
    preprocessing["mean"] = list(inputs.mean) * (channels // len(inputs.mean))
    network.float().eval()
    if spec.format_1:
        trunk = cut_off_head(network, (channels, side, side), spec.name)
    elif _returns_a_map(network, (channels, side, side)):
        trunk = MapOutput(network)
    else:
        resizing = inputs.framing.interpolation
        try:
            return whole_model(network, image_shape, interpolation=resizing, **preprocessing)
        except InputError as error:
            raise InputError(f"model.name: {spec.name}: {error}") from error
    return TransferModel(Backbone(trunk, **preprocessing), nn.Sequential())


def _returns_a_map(network: nn.Module, input_shape: Sequence[int]) -> bool:
    try:
        with torch.no_grad():
            return is_map(network(torch.zeros(2, *input_shape)))
    except Exception:  # `whole_model` meets the same error, and explains it.
        return False


def _width(spec: ModelSpec, backbone: Backbone, image_shape: Sequence[int]) -> int:
    """Of the embeddings."""
    pixels = backbone.probe(2, image_shape)
    try:
        with torch.no_grad():
            if isinstance(backbone.eval(), WholeBackbone):
                return int(backbone(pixels).shape[1])
            feature_map = backbone.feature_map(pixels)
    except Exception as error:  # A user's model can raise anything.
        wanted = f"images of shape {tuple(image_shape)}; check data.size and model.input_size"
        if isinstance(backbone, PooledText):
            wanted = "texts alone"
        raise InputError(
            f"model.name: {spec.name} cannot take {wanted} ({brief(error, 160)})"
        ) from error
    if feature_map.shape[-1] * feature_map.shape[-2] == 1:
        raise InputError(f"model.name: {spec.name} {FLAT_MAP_ADVICE}")
    return backbone.pool(feature_map).shape[1]
