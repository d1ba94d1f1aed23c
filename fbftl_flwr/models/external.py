"""Networks from timm, torchvision and transformers, and from a user's own code."""

from typing import Any

from torch import nn

from fbftl_flwr.images.framing import Framing
from fbftl_flwr.images.modality import TEXTS
from fbftl_flwr.methods.plugins import is_transformers_model, load_object
from fbftl_flwr.models.hf.networks import has_classifier, image_network, text_model
from fbftl_flwr.models.hf.preprocessing import published_inputs
from fbftl_flwr.models.inputs import Inputs
from fbftl_flwr.models.spec import ModelSpec
from fbftl_flwr.runtime.errors import InputError, brief


def expected_inputs(spec: ModelSpec) -> Inputs:
    """The publisher's values, unless the scenario gives its own. Downloads no weights."""
    library, _, name = spec.name.partition("/")
    published = Inputs()
    if is_transformers_model(spec.name):
        published = published_inputs(spec.name, checked=spec.mean is None)
    elif library == "timm":
        config = _timm_config(name)
        published = Inputs(
            config.input_size[-1],
            config.mean,
            config.std,
            Framing(config.interpolation, 1 / (config.crop_pct or 1), config.crop_mode == "squash"),
        )
    elif library == "torchvision":
        preset = _torchvision_weights(name).transforms()
        side = preset.crop_size[0]
        framing = Framing(preset.interpolation.value, preset.resize_size[0] / side, stretches=False)
        published = Inputs(side, preset.mean, preset.std, framing)
    return published._replace(
        size=spec.input_size or published.size,
        mean=spec.mean or published.mean,
        std=spec.std or published.std,
    )


def create_network(spec: ModelSpec, classes: int) -> nn.Module:
    expected_inputs(spec)  # It names an unknown model as such.
    try:
        network = _create(spec, classes)
    except InputError:
        raise
    except Exception as error:  # Downloads and users' factories can raise anything.
        hint = "; a file can be given as model.weights" if spec.weights == "default" else ""
        raise InputError(f"model.name: cannot build {spec.name} ({brief(error)}){hint}") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"model.name: {spec.name} must return a torch.nn.Module")
    return network


def publishes_head(spec: ModelSpec, classes: int) -> bool:
    """timm is asked for a head of the right size, which is trained only if the published one is."""
    if is_transformers_model(spec.name):
        return has_classifier(spec.name)
    library, _, name = spec.name.partition("/")
    return library != "timm" or bool(_timm_config(name).num_classes == classes)


def _create(spec: ModelSpec, classes: int) -> object:
    library, _, name = spec.name.partition("/")
    published = spec.weights == "default"
    if is_transformers_model(spec.name):
        reads_texts = expected_inputs(spec).modality is TEXTS
        return (text_model if reads_texts else image_network)(spec, classes)
    if library == "timm":
        import timm

        resized = spec.input_size and _timm_config(name).fixed_input_size
        options: dict[str, Any] = {"img_size": spec.input_size} if resized else {}
        options["num_classes"] = 0 if spec.format_1 else classes
        return timm.create_model(name, pretrained=published, **options)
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
