"""Someone else's network as a backbone, run by its own `forward` up to where its head begins."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fbftl_flwr.models.head_finding import main_output
from fbftl_flwr.models.transfer import Backbone

MAX_PREFIX_TOKENS = 8

# Threads share a network and its hook, so each says here which call's output it wants.
_watching = threading.local()


class _HeadReachedError(Exception):
    """Carries the head's input out of the network's `forward`."""


class HeadMarker(nn.Module):
    """Stands where a layer of the head was, and ends the forward pass."""

    def __init__(self, layer: nn.Module, output_shape: Sequence[int]) -> None:
        super().__init__()
        self.output_shape = tuple(output_shape)
        # A network may read these to reshape its features.
        vars(self).update({k: v for k, v in vars(layer).items() if type(v) is int})

    def forward(self, features: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            raise _HeadReachedError(features)
        # The exporter cannot follow an exception, so the rest runs on zeros and is dropped.
        _watching.head_inputs.append(features)
        return features.new_zeros(features.shape[0], *self.output_shape)


class WholeBackbone(Backbone):
    _map_call = 0  # Which call of the hooked layer gives the map for Grad-CAM; 0 if none does.

    def run(self, pixels: Tensor) -> Any:
        """The network's own output."""
        return self.network(self.inputs(pixels))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.standardised(up_to_head(lambda: self.run(pixels)))

    def with_map(self, pixels: Tensor) -> tuple[Tensor | None, Tensor]:
        _watching.calls_left, _watching.found = self._map_call, None
        try:
            features = self(pixels)
            return _watching.found, features
        finally:
            _watching.calls_left, _watching.found = 0, None

    def find_map(self, image_shape: Sequence[int]) -> None:
        """Choose the last map that the features depend on. With a class token, the last block's
        patch tokens are not such a map, but its normalised input is."""
        seen: list[tuple[nn.Module, int, Tensor]] = []
        calls = Counter[nn.Module]()

        def note(layer: nn.Module, inputs: Any, output: Any) -> None:
            calls[layer] += 1
            is_tokens = isinstance(output, Tensor) and output.ndim == 3
            if is_map(output) and (not is_tokens or "Norm" in type(layer).__name__):
                seen.append((layer, calls[layer], output))

        generator = torch.Generator().manual_seed(0)
        pixels = torch.rand(1, *image_shape, generator=generator).to(self.mean).requires_grad_()
        with ExitStack() as stack, torch.enable_grad():
            for layer in self.network.modules():
                stack.enter_context(layer.register_forward_hook(note))
            features = self(pixels)
            score = (features * torch.randn(features.shape, generator=generator).to(features)).sum()
        gradient_of = partial(torch.autograd.grad, score, retain_graph=True, materialize_grads=True)
        for layer, call, output in reversed(seen):
            if (
                score.requires_grad
                and output.requires_grad
                and as_map(gradient_of(output)[0]).any()
            ):
                self._use_as_map(layer, call)
                return

    def _use_as_map(self, layer: nn.Module, call: int) -> None:
        layer.register_forward_hook(_hand_over)
        self._map_call = call

    def as_map(self, values: Tensor) -> Tensor:
        return as_map(values)


def up_to_head(call: Callable[[], Any]) -> Tensor:
    """What the head's first layer is fed during the call; without a head, what the call returns."""
    _watching.head_inputs = []
    try:
        output = main_output(call())
        features: Tensor = [*_watching.head_inputs, output][0]
    except _HeadReachedError as reached:
        features = reached.args[0]
    return features.flatten(1).float()


def _hand_over(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor | None:
    if not getattr(_watching, "calls_left", 0):
        return None
    _watching.calls_left -= 1
    if _watching.calls_left:
        return None
    _watching.found = output.detach().requires_grad_()
    found: Tensor = _watching.found
    return found.clone()  # The next layer may work in place.


def is_map(value: object) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    if value.ndim == 3:
        side = math.isqrt(value.shape[1])
        return side > 1 and value.shape[2] > 1 and value.shape[1] - side**2 <= MAX_PREFIX_TOKENS
    return value.ndim == 4 and min(as_map(value).shape[2:]) > 1


def as_map(values: Tensor) -> Tensor:
    """As (batch, channels, height, width). A transformer's patch tokens come last."""
    if values.ndim == 3:
        side = math.isqrt(values.shape[1])
        values = values[:, -side * side :].unflatten(1, (side, side))
    elif values.shape[1] != values.shape[2] or values.shape[2] == values.shape[3]:
        return values
    return values.permute(0, 3, 1, 2)
