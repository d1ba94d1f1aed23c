"""A backbone with a head on it."""

import copy
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.modality import modality_of
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.standardiser import Standardiser
from fbftl_flwr.runtime.compute import chunk_size

BACKBONE_PREFIX = "backbone."
STANDARDISER = f"{BACKBONE_PREFIX}standardiser"
# From this side on, a few images cost more to embed than a cache entry does to write.
LARGE_SIDE = 96

Module = TypeVar("Module", bound=nn.Module)


class Backbone(nn.Module):
    """Pixels in [0, 1] to a feature map, and that map to an embedding."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        *,
        mean: Sequence[float] = (0.5,),
        std: Sequence[float] = (0.25,),
        input_size: int | None = None,
        grid: int = 1,
        stochastic: bool = True,
        interpolation: str = "bilinear",
    ) -> None:
        """`network` returns a (batch, channels, height, width) map, pooled to `grid` squared.

        `stochastic` says that it may draw random numbers in training, as dropout does.
        """
        super().__init__()
        self.network = network
        self.input_size = input_size
        self.grid = grid
        self.stochastic = stochastic
        self.interpolation = interpolation if interpolation == "bicubic" else "bilinear"
        self.channels_last = True
        self.standardiser: Standardiser | None = None
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1), persistent=False)

    def inputs(self, pixels: Tensor) -> Tensor:
        """What the network is fed."""
        if self.input_size is not None and pixels.shape[-1] != self.input_size:
            pixels = F.interpolate(pixels, self.input_size, mode=self.interpolation)
        # Broadcasting also turns grey images into the three channels of an ImageNet model.
        inputs = (pixels - self.mean) / self.std
        dtype = next(self.network.parameters(), inputs).dtype
        if self.channels_last:
            return inputs.to(dtype, memory_format=torch.channels_last)
        return inputs.to(dtype).contiguous()

    def feature_map(self, pixels: Tensor) -> Tensor:
        feature_map: Tensor = self.network(self.inputs(pixels))
        return feature_map.float()

    def with_map(self, pixels: Tensor) -> tuple[Tensor | None, Tensor]:
        """The layer for Grad-CAM, if there is one, and embeddings that have gradients in it."""
        with torch.no_grad():
            maps = self.feature_map(pixels)
        return maps.requires_grad_(), self.pool(maps)

    def as_map(self, values: Tensor) -> Tensor:
        """That layer's values or gradients, as (batch, channels, height, width)."""
        return values

    def set_channels_last(self, chosen: bool) -> None:
        self.channels_last = chosen
        layout = torch.channels_last if chosen else torch.contiguous_format
        for weight in self.network.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=layout)

    def own_state(self) -> dict[str, Tensor]:
        """The arrays, not copied, under the names that the network gave them."""
        state: dict[str, Tensor] = self.network.state_dict()
        if getattr(self.network, "wraps_inner", False):
            return {name.removeprefix("inner."): value for name, value in state.items()}
        return dict(state)

    def chunk_size(self, image_shape: Sequence[int], at_32_pixels: int) -> int:
        side = self.input_size or image_shape[-1]
        return chunk_size((side, side), at_32_pixels)

    def is_slow(self, image_shape: Sequence[int]) -> bool:
        return (self.input_size or image_shape[-1]) >= LARGE_SIDE

    def probe(self, count: int, shape: Sequence[int]) -> Tensor:
        return modality_of(shape).probe(count, shape).to(self.mean.device)

    def chunks(self, samples: Samples) -> Sequence[Tensor]:
        """The positions of the samples that `embed_chunk` takes together."""
        return list(
            torch.arange(len(samples)).split(self.chunk_size(samples.shape, at_32_pixels=64))
        )

    def embed_chunk(self, inputs: Tensor) -> Tensor:
        """Padded to one size, so that a sample's embedding is the same in any company."""
        lacking = -len(inputs) % self.chunk_size(inputs.shape[1:], at_32_pixels=64)
        features: Tensor = self(F.pad(inputs, (0, 0, 0, 0, 0, 0, 0, lacking)))
        return features[: len(inputs)]

    def pieces(self, inputs: Tensor) -> Sequence[Tensor]:
        """Positions in a training batch, in groups whose activations take little memory."""
        return list(
            torch.arange(len(inputs)).split(self.chunk_size(inputs.shape[1:], at_32_pixels=128))
        )

    def fit_scale(self, features: Tensor) -> Tensor:
        """Fit the standardiser, if there is one, and return these embeddings as they now are."""
        return features if self.standardiser is None else self.standardiser.fit(features)

    def standardised(self, features: Tensor) -> Tensor:
        return features if self.standardiser is None else self.standardiser.forward(features)

    def pool(self, feature_map: Tensor) -> Tensor:
        if feature_map.shape[-1] > self.grid:
            feature_map = F.adaptive_avg_pool2d(feature_map, self.grid)
        return self.standardised(feature_map.flatten(1))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.pool(self.feature_map(pixels))


class TransferModel(nn.Module):
    """Takes pixels in [0, 1], or texts, and returns logits."""

    def __init__(self, backbone: Backbone, head: nn.Sequential) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.frozen = False
        self.fixed: set[str] = set()  # The parameters that its author froze, which nothing trains.
        self.own_head = True  # False if we replaced the head, or gave a bare backbone one.
        self.trained_head = False  # Whether the head came with the weights.
        self.has_adapters = False  # If so, they and the head are all that trains.

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbone(pixels))
        return logits

    def freeze(self) -> Self:
        """Fix the backbone's parameters, and BatchNorm's statistics with them."""
        self.frozen = True
        self.backbone.requires_grad_(False).eval()
        return self

    def unfreeze(self) -> Self:
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name not in self.fixed)
        return self

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        keep_frozen_statistics(self)
        if self.frozen or self.has_adapters:
            self.backbone.eval()
        return self

    @property
    def device(self) -> torch.device:
        return self.backbone.mean.device

    @property
    def classes(self) -> int:
        """0 if it has no head yet."""
        widths = [0, *(layer.out_features for layer in self.head if isinstance(layer, nn.Linear))]
        return getattr(self.head, "classes", widths[-1])


def keep_frozen_statistics(module: nn.Module) -> None:
    """A BatchNorm whose weights are frozen would otherwise still learn its statistics."""
    for layer in module.modules():
        if getattr(layer, "track_running_stats", False) and (own := list(layer.parameters())):
            layer.training &= any(parameter.requires_grad for parameter in own)


def mlp(widths: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def copy_sharing(module: Module, shared: Collection[str], prefix: str = "") -> Module:
    """A copy that holds the very same parameters under the names in `shared`."""
    named = module.named_parameters() if shared else ()
    return copy.deepcopy(module, {id(own): own for name, own in named if prefix + name in shared})


def to_arrays(module: nn.Module, prefix: str = "", *, without: Collection[str] = ()) -> Arrays:
    """A copy of the module's state, scalars and integer counters included."""
    return {
        name: np.array(value.cpu().numpy(), order="C")
        for name, value in module.state_dict(prefix=prefix).items()
        if name not in without
    }


def load_arrays(
    module: nn.Module,
    arrays: Mapping[str, NDArray[Any]],
    prefix: str = "",
    *,
    without: Collection[str] = (),
) -> None:
    for name, value in module.state_dict(prefix=prefix).items():
        if name in without:
            continue
        if name not in arrays or arrays[name].shape != value.shape:
            raise ValueError(f"the weights do not fit this model at {name}")
        value.copy_(torch.tensor(arrays[name]))
