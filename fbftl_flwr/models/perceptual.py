"""LPIPS on VGG16 (Zhang et al. 2018), fit to be used as a loss."""

import threading
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from fbftl_flwr.models.hub import hub_file
from fbftl_flwr.runtime.compute import fast_dtype, seeded_torch
from fbftl_flwr.runtime.errors import InputError, brief

NETWORK = "vgg16"
WEIGHTS_REPOSITORY = "timm/vgg16.tv_in1k"
TAPS = (3, 8, 15, 22, 29)
LEAST_SIDE = 16  # Four pools lie before the last tap.

_loading = threading.Lock()


class Lpips(nn.Module):
    """The `lpips` package's metric, for grey or colour pixels in [0, 1] of any size.

    That package adds its epsilon outside a square root, which gives NaN gradients wherever all
    features are zero. So only its calibrated weights are used.
    """

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        """The VGG starts random; use `pretrained_lpips`."""
        from torchvision.models.vgg import cfgs, make_layers

        super().__init__()
        with seeded_torch(0):
            self.features = make_layers(cfgs["D"])[: TAPS[-1] + 1]
        package = find_spec("lpips")
        assert package is not None and package.origin is not None
        stored = Path(package.origin).parent / "weights" / "v0.1" / "vgg.pth"
        calibrated = torch.load(stored, map_location="cpu", weights_only=True)
        self.weights = nn.ParameterList(calibrated[f"lin{i}.model.1.weight"] for i in range(5))
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))
        self.eval().requires_grad_(False)

    def distance_from(self, originals: Tensor) -> Callable[[Tensor], Tensor]:
        """A function that gives each image's distance from its original."""
        fixed = self._unit_features(originals.detach())

        def distance(pixels: Tensor) -> Tensor:
            layers = zip(self._unit_features(pixels), fixed, self.weights, strict=True)
            parts = [((a - b).square() * w).sum(dim=1).mean(dim=(1, 2)) for a, b, w in layers]
            return torch.stack(parts).sum(dim=0)

        return distance

    def _unit_features(self, pixels: Tensor) -> list[Tensor]:
        if min(pixels.shape[-2:]) < LEAST_SIDE:
            pixels = F.interpolate(pixels, LEAST_SIDE, mode="bilinear")
        dtype = next(self.features.parameters()).dtype
        values = ((pixels - self.mean) / self.std).to(dtype, memory_format=torch.channels_last)
        tapped = []
        for index, layer in enumerate(self.features):
            values = layer(values)
            if index in TAPS:
                wide = values.float()
                tapped.append(wide * (wide.square().sum(dim=1, keepdim=True) + 1e-12).rsqrt())
        return tapped


def pretrained_lpips(device: torch.device) -> Lpips:
    """Downloads VGG16's ImageNet weights on first use. Without them it raises."""
    with _loading:
        return _load(device)


@cache
def _load(device: torch.device) -> Lpips:
    try:
        path = hub_file(WEIGHTS_REPOSITORY, "model.safetensors")
    except InputError as error:
        raise InputError(f"LPIPS (attack.variant, evaluation.lpips): {brief(error)}") from error
    metric = Lpips()
    with safe_open(path, framework="pt") as stored:
        names = metric.features.state_dict()
        metric.features.load_state_dict({n: stored.get_tensor(f"features.{n}") for n in names})
    metric.features.to(fast_dtype(device), memory_format=torch.channels_last)
    return metric.to(device)
