"""Backbones from timm, from torchvision, and from a user's own code."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from fbftl_flwr.methods.plugins import load_object
from fbftl_flwr.models.spec import ModelSpec
from fbftl_flwr.models.splitting import cut_off_head
from fbftl_flwr.models.transfer import Backbone, TransferModel
from fbftl_flwr.runtime.errors import InputError, brief


class Inputs(NamedTuple):
    """What a model expects of its images."""

    size: int | None = None
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)


def expected_inputs(spec: ModelSpec) -> Inputs:
    """The publisher's values, unless the scenario gives its own. Downloads nothing."""
    library, _, name = spec.name.partition("/")
    published = Inputs()
    if library == "timm":
        config = _timm_config(name)
        published = Inputs(config.input_size[-1], config.mean, config.std)
    elif library == "torchvision":
        preset = _torchvision_weights(name).transforms()
        published = Inputs(preset.crop_size[0], preset.mean, preset.std)
    return Inputs(
        spec.input_size or published.size, spec.mean or published.mean, spec.std or published.std
    )


def external_backbone(spec: ModelSpec, image_shape: Sequence[int]) -> Backbone:
    inputs = expected_inputs(spec)
    try:
        network = _create(spec)
    except InputError:
        raise
    except Exception as error:  # Downloads and users' factories can raise anything.
        hint = "; a file can be given as model.weights" if spec.weights == "default" else ""
        raise InputError(f"model.name: cannot build {spec.name} ({brief(error)}){hint}") from error
    if isinstance(network, TransferModel):
        return network.backbone
    if isinstance(network, Backbone):
        return network
    if not isinstance(network, nn.Module):
        raise InputError(f"model.name: {spec.name} must return a torch.nn.Module")
    first = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    channels = image_shape[0] if first is None else first.in_channels
    if channels < image_shape[0] or len(inputs.mean) > channels:
        raise InputError(f"model.name: {spec.name} takes grey images, but was given colour")
    side = inputs.size or image_shape[-1]
    return Backbone(
        cut_off_head(network.float().requires_grad_(True), (channels, side, side), spec.name),
        mean=list(inputs.mean) * (channels // len(inputs.mean)),
        std=inputs.std,
        input_size=inputs.size,
    )


def _create(spec: ModelSpec) -> object:
    library, _, name = spec.name.partition("/")
    published = spec.weights == "default"
    if library == "timm":
        import timm

        resized = spec.input_size and _timm_config(name).fixed_input_size
        options: dict[str, Any] = {"img_size": spec.input_size} if resized else {}
        return timm.create_model(name, pretrained=published, num_classes=0, **options)
    if library == "torchvision":
        from torchvision.models import get_model

        # torchvision turns this on for these two only when it loads their weights itself.
        rescales = {"transform_input": True} if name in ("googlenet", "inception_v3") else {}
        network = get_model(name, **rescales)
        if published:
            weights = _torchvision_weights(name)
            network.load_state_dict(weights.get_state_dict(check_hash=True, weights_only=True))
        return network
    return load_object(spec.name, "model.name")()


def _timm_config(name: str) -> Any:
    import timm

    try:
        return timm.get_pretrained_cfg(name, allow_unregistered=False)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"model.name: timm has no model {name!r}") from error


def _torchvision_weights(name: str) -> Any:
    import torchvision

    if name not in torchvision.models.list_models(torchvision.models):
        raise InputError(f"model.name: torchvision has no image classifier {name!r}")
    return torchvision.models.get_model_weights(name).DEFAULT
