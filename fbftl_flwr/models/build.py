"""From a model's name to a seeded `TransferModel`."""

from collections.abc import Sequence

import torch

from fbftl_flwr.models.builtin import ARCHITECTURES
from fbftl_flwr.models.external import external_backbone
from fbftl_flwr.models.spec import ModelSpec
from fbftl_flwr.models.splitting import FLAT_MAP_ADVICE
from fbftl_flwr.models.transfer import Backbone, TransferModel, mlp
from fbftl_flwr.models.weights import load_weights
from fbftl_flwr.runtime.compute import seeded_torch
from fbftl_flwr.runtime.errors import InputError, brief
from fbftl_flwr.runtime.seeding import derive_seed

EXTERNAL_HIDDEN = (256, 128, 64)
EXTERNAL_HEAD_LAYERS = 2


def build_model(
    spec: ModelSpec, image_shape: Sequence[int], classes: int, seed: int = 0
) -> TransferModel:
    """The head is always new."""
    with seeded_torch(derive_seed(seed, "initial weights")):
        if spec.builtin:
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
        else:
            backbone = external_backbone(spec, image_shape)
            hidden = EXTERNAL_HIDDEN[: (spec.head_layers or EXTERNAL_HEAD_LAYERS) - 1]
        if spec.weights not in ("none", "default"):
            load_weights(backbone.network, spec.weights)
        width = _embedding_width(spec, backbone, image_shape)
        model = TransferModel(backbone, mlp([width, *hidden, classes]))
    model.to(memory_format=torch.channels_last)
    return model.eval()


def _embedding_width(spec: ModelSpec, backbone: Backbone, image_shape: Sequence[int]) -> int:
    try:
        with torch.no_grad():
            feature_map = backbone.eval().feature_map(torch.zeros(1, *image_shape))
    except Exception as error:  # A user's model can raise anything.
        raise InputError(
            f"model.name: {spec.name} cannot take images of shape {tuple(image_shape)}; check "
            f"data.size and model.input_size ({brief(error, 160)})"
        ) from error
    if feature_map.shape[-1] * feature_map.shape[-2] == 1:
        raise InputError(f"model.name: {spec.name} {FLAT_MAP_ADVICE}")
    return backbone.pool(feature_map).shape[1]
