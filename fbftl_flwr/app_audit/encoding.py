"""Between the tensors that an app feeds its network and 8-bit pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fbftl_flwr.images.samples import Samples, to_uint8
from fbftl_flwr.models.classifier import whole_model
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.errors import InputError

Normalisation = tuple[Sequence[float], Sequence[float]]
CHANNELS = (1, 3)


@dataclass(frozen=True)
class Encoding:
    """The app's value for a pixel p in [0, 1] is (p - mean) / std."""

    axes: str  # Of one image: "chw", "hwc" or "hw".
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    guessed: bool = False  # Whether black and white are only the darkest and brightest seen.

    @classmethod
    def infer(cls, images: Tensor, given: Normalisation | None, seen: Sequence[Any]) -> "Encoding":
        """`seen` are the app's `Normalize` transforms that ran while it loaded these images."""
        if (axes := axes_of(images)) is None:
            raise InputError(
                f"app.test: expected grey or RGB images, but got shape {tuple(images.shape[1:])}"
            )
        candidates = [given] if given else [(each.mean, each.std) for each in seen]
        for mean, std in candidates:
            if (encoding := cls(axes, _floats(mean), _floats(std))).holds(images):
                return encoding
        if given:
            raise InputError("model.mean and model.std put app.test's pixels outside 0 to 1")
        for mean, std in ((0.0, 1.0), (0.5, 0.5)):
            if (encoding := cls(axes, (mean,), (std,))).holds(images, exactly=True):
                return encoding
        values = cls(axes).pixels(images)
        low, high = values.amin(dim=(0, 2, 3)), values.amax(dim=(0, 2, 3))
        span = (high - low).clamp(min=1e-6)
        return cls(axes, _floats(-low / span), _floats(1 / span), guessed=True)

    def holds(self, images: Tensor, *, exactly: bool = False) -> bool:
        """Whether these are valid pixels, or `exactly` 8-bit ones."""
        if len(self.mean) > self.channels_first(images).shape[1]:
            return False
        pixels = self.pixels(images)
        nearest = to_uint8(pixels) / 255 if exactly else pixels.clamp(0, 1)
        return bool((pixels - nearest).abs().max() < 1e-4)

    def pixels(self, images: Tensor) -> Tensor:
        values = self.channels_first(images).detach().float().cpu()
        return values * _column(self.std) + _column(self.mean)

    def encode(self, pixels: Tensor, like: Tensor) -> Tensor:
        values = self.own_axes((pixels - _column(self.mean)) / _column(self.std))
        return (values if like.is_floating_point() else values.round()).to(like)

    def stored(self, images: Tensor) -> Tensor:
        return to_uint8(self.pixels(images))

    def as_loaded(self, samples: Samples) -> Tensor:
        pixels = samples.pixels(torch.device("cpu"))
        return self.encode(pixels, pixels)

    def value_range(self, samples: Samples) -> tuple[float, float] | None:
        return value_range(self.as_loaded(samples))

    def fits(self, images: Tensor, shape: Sequence[int]) -> bool:
        return axes_of(images) == self.axes and self.channels_first(images).shape[1] == shape[0]

    def edited(self, images: Tensor, rows: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """A copy in which those rows' stored pixels have changed so. Elsewhere the app's values
        stay as they are, which may be finer than 8 bits."""
        images, changed = images.clone(), self.own_axes(after != before).to(images.device)
        images[rows] = torch.where(changed, self.encode(after / 255, images), images[rows])
        return images

    def model(self, network: nn.Module, shape: Sequence[int]) -> TransferModel:
        if self.axes != "chw":
            network.register_forward_pre_hook(self.feed)
        return whole_model(network, shape, mean=self.mean, std=self.std)

    def taking_loaded(self, network: nn.Module) -> nn.Module:
        """The network, called with what `as_loaded` gives."""
        return network

    def notes(self) -> list[str]:
        return self.guessed * [
            "The darkest and brightest values in app.test were taken for black and white; if they "
            "are not, set model.mean and model.std."
        ]

    def channels_first(self, images: Tensor) -> Tensor:
        if self.axes == "hw":
            return images[:, None]
        return images.permute(0, 3, 1, 2) if self.axes == "hwc" else images

    def own_axes(self, images: Tensor) -> Tensor:
        if self.axes == "hw":
            return images[:, 0]
        return images.permute(0, 2, 3, 1).contiguous() if self.axes == "hwc" else images

    def feed(self, network: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """As a forward pre-hook, this lets the network take channels-first images."""
        return (self.own_axes(inputs[0]), *inputs[1:])


def value_range(images: Tensor) -> tuple[float, float]:
    return images.min().item(), images.max().item()


def axes_of(images: Tensor) -> str | None:
    if images.ndim == 4 and images.shape[1] in CHANNELS:
        return "chw"
    if images.ndim == 4:
        return "hwc" if images.shape[3] in CHANNELS else None
    return "hw" if images.ndim == 3 and min(images.shape[1:]) > 1 else None


def _floats(values: Any) -> tuple[float, ...]:
    return tuple(
        round(value, 8) for value in torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
    )


def _column(values: Sequence[float]) -> Tensor:
    return torch.tensor(values).view(1, -1, 1, 1)
