"""How runs in format 1 cut a classifier after its last map, which their stored models need."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fbftl_flwr.models.bare import FLAT_MAP_ADVICE, MapOutput
from fbftl_flwr.models.whole_backbone import is_map
from fbftl_flwr.runtime.errors import InputError, brief


def cut_off_head(network: nn.Module, input_shape: Sequence[int], name: str) -> nn.Module:
    probe = torch.zeros(1, *input_shape)
    try:
        with torch.no_grad():
            output = getattr(network.eval(), "forward_features", network)(probe)
    except Exception as error:
        raise InputError(
            f"model.name: {name} cannot take inputs of shape {tuple(input_shape)}; set "
            f"model.input_size ({brief(error, 160)})"
        ) from error
    if isinstance(output, Tensor) and (output.ndim == 4 or _is_map(output)):
        return MapOutput(network)
    try:
        trunk = _up_to_last_map(network, probe)
    except Exception as error:  # Tracing fails in many ways, all with the same remedy.
        raise InputError(
            f"model.name: {name} cannot be split into a backbone and a head. Name a function "
            "that returns the backbone alone: a module whose output is a (batch, channels, height, "
            f"width) map ({brief(error, 100)})"
        ) from error
    if any("aux" not in lost.lower() for lost in _spatial_layers(network) - _spatial_layers(trunk)):
        raise InputError(f"model.name: {name} {FLAT_MAP_ADVICE}")
    return MapOutput(trunk)


def _up_to_last_map(network: nn.Module, probe: Tensor) -> nn.Module:
    from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        nodes = get_graph_node_names(network)[1]
        outputs = create_feature_extractor(network, nodes).eval()(probe)
        maps = [node for node in nodes[1:] if _is_map(outputs[node])]
        if not maps:
            raise InputError("it makes no feature map")
        trunk: nn.Module = create_feature_extractor(network, {maps[-1]: "map"})
    if not list(trunk.parameters()):
        raise InputError("it learns no feature map")
    return trunk.eval()


def _is_map(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    if value.ndim == 3:
        return is_map(value)
    return value.ndim == 4 and value.shape[2] == value.shape[3] > 1


def _spatial_layers(network: nn.Module) -> set[str]:
    layers = network.named_modules()
    return {name for name, m in layers if isinstance(m, nn.Conv2d) and max(m.kernel_size) > 1}
