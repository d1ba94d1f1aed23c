"""Loading a model's weights without running anything in the file."""

import pickle
import re
from collections.abc import Mapping
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fbftl_flwr.methods.plugins import HF_PREFIX
from fbftl_flwr.models.classifier import own_head_state
from fbftl_flwr.models.hub import hub_file
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.errors import InputError, brief

Weights = dict[str, Tensor]

# What DataParallel, torch.compile, Lightning and this package put in front of a name.
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|model\.|backbone\.network\.|inner\.)+")
# Classifiers, aids to training, and what this package saves beside a backbone.
NOT_BACKBONE = re.compile(
    r"(heads?|classifier|fc|(model_)?ema(_model)?|detector|trusted)[./]|aux|decoder|mask_token",
    re.IGNORECASE,
)


def load_model_weights(model: TransferModel, source: str) -> bool:
    """The file must hold exactly this backbone. True if it holds this head too; of any other head,
    the layers are loaded up to the first that does not fit."""
    stored = _unwrapped(_read(source))
    head = _unwrapped(own_head_state(model))
    ours = model.head.state_dict(prefix="head.")  # As a run's own file names them.
    if not head.keys() & stored.keys():
        head = ours
    fitting = dict(takewhile(lambda item: _holds(stored, *item), head.items()))
    whole = len(fitting) == len(head)
    _load(_unwrapped(model.backbone.own_state()) | (head if whole else {}), stored, source)
    for name, target in fitting.items():
        if not whole and name in stored:
            target.copy_(stored[name].detach())
    return whole


def _holds(stored: Mapping[str, Any], name: str, target: Tensor) -> bool:
    if name not in stored:
        return name.endswith("num_batches_tracked")
    return isinstance(stored[name], Tensor) and bool(stored[name].shape == target.shape)


def _unwrapped(named: Mapping[str, Any]) -> dict[str, Any]:
    return {WRAPPERS.sub("", str(name)): value for name, value in named.items()}


def _load(targets: Weights, stored: Mapping[str, Any], source: str) -> None:
    arrays = {name: value for name, value in stored.items() if isinstance(value, Tensor)}
    for name, target in targets.items():
        value = arrays.get(name)
        if value is None and name.endswith("num_batches_tracked"):
            continue
        if value is None or value.shape != target.shape:
            held = _summary(stored if value is None else {name: value})
            raise InputError(
                f"model.weights: {source} has no array {name} of shape {tuple(target.shape)}; it "
                f"holds {held}. Set model.name to the network that it was saved from"
            )
        if target.is_floating_point() and not (
            value.is_floating_point() and value.isfinite().all()
        ):
            raise InputError(
                f"model.weights: {name} in {source} is quantised or not finite; save float weights"
            )
        target.copy_(value.detach())
    if unused := _unused_backbone_arrays(arrays, targets):
        raise InputError(
            f"model.weights: {source} holds layers that this model lacks: {_summary(unused)}. Set "
            "model.name to the network that it was saved from, or remove them from the file"
        )


def _unused_backbone_arrays(arrays: Weights, targets: Weights) -> Weights:
    """The arrays left over that cannot be a classifier's, whose names a user chooses freely."""
    left = {
        name: value
        for name, value in arrays.items()
        if name not in targets and value.numel() > 1 and not NOT_BACKBONE.match(name)
    }
    # The backbone's layers, and its numbered blocks such as `layer1.0`.
    owners = {name.rpartition(".")[0] for name in targets} - {""}
    owners |= {name[: dot.end() - 1] for name in targets for dot in re.finditer(r"\.\d+\.", name)}
    inside = tuple(f"{owner}." for owner in owners)
    kinds = {(_unnumbered(name), value.ndim) for name, value in targets.items() if value.ndim > 1}
    widths = {size for name in arrays.keys() - targets.keys() for size in _widths(arrays[name])}

    def fits_a_classifier(name: str, value: Tensor) -> bool:
        if name.startswith(inside) or (_unnumbered(name), value.ndim) in kinds:
            return False
        return len(value) in widths if value.ndim == 1 else bool(_widths(value))

    return {name: value for name, value in left.items() if not fits_a_classifier(name, value)}


def _widths(value: Tensor) -> tuple[int, ...]:
    """A linear layer's outputs and inputs, also if it is written as a 1x1 convolution."""
    return tuple(value.shape[:2]) if value.ndim == 2 or value.shape[2:] == (1, 1) else ()


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def _summary(stored: Mapping[str, Any]) -> str:
    shown = [
        f"{name} {tuple(value.shape) if isinstance(value, Tensor) else f'({type(value).__name__})'}"
        for name, value in islice(stored.items(), 3)
    ]
    more = f" and {len(stored) - len(shown)} more" if len(stored) > len(shown) else ""
    return brief(", ".join(shown) or "nothing") + more


def _read(source: str) -> dict[str, Any]:
    try:
        from_hub = source.startswith(HF_PREFIX)
        path = (
            hub_file(source.removeprefix(HF_PREFIX), "model.safetensors")
            if from_hub
            else Path(source)
        )
        if path.suffix.lower() == ".safetensors":
            return dict(safetensors.torch.load_file(path))
        stored = torch.load(path, map_location="cpu", weights_only=True)
        nested = [stored.get(key) for key in ("state_dict", "model_state_dict", "model")]
        return dict(next((inner for inner in nested if isinstance(inner, dict)), stored))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"model.weights: {source} is not a plain state dict, and pickled code is never run; "
            "save model.state_dict() or a .safetensors file"
        ) from error
    except Exception as error:  # torch.load raises many types on damaged files.
        raise InputError(f"model.weights: cannot read {source}: {brief(error)}") from error
