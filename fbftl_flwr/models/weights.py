"""Loading a backbone's weights without running anything in the file."""

import pickle
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fbftl_flwr.errors import InputError, brief
from fbftl_flwr.models.hub import hub_file

# What DataParallel, torch.compile, Lightning and this package put in front of a name.
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|model\.|backbone\.network\.|inner\.)+")


def load_weights(network: nn.Module, source: str) -> None:
    """Every array of the backbone must be in the file; a classifier's are passed over."""
    stored = {WRAPPERS.sub("", name): value for name, value in _read(source).items()}
    for full_name, target in network.state_dict().items():
        name = WRAPPERS.sub("", full_name)
        value = stored.get(name)
        if value is None and name.endswith("num_batches_tracked"):
            continue
        if not isinstance(value, Tensor) or value.shape != target.shape:
            shape = tuple(target.shape)
            raise InputError(f"model.weights: {source} has no array {name} of shape {shape}")
        target.copy_(value.detach())


def _read(source: str) -> dict[str, Any]:
    try:
        from_hub = source.startswith("hf:")
        path = hub_file(source[3:], "model.safetensors") if from_hub else Path(source)
        if path.suffix == ".safetensors":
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
