"""Finding a classifier's head by watching one forward pass.

The head is the chain of steps before the output that each take only the step before. Nothing is
traced symbolically, so the rest of the network may do whatever Python allows.
"""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

RESHAPES = ("view", "reshape", "flatten", "squeeze", "unsqueeze")


class Step(NamedTuple):
    layer: nn.Module | None  # None if it took more than one tensor.
    name: str  # Where the network keeps the layer, if that has weights.
    before: Tensor | None
    after: Tensor


class Call(nn.Module):
    """A function that the network called between its layers."""

    def __init__(self, function: Callable[..., Tensor], args: Sequence[Any], options: Any) -> None:
        super().__init__()
        self.function, self.args, self.options = function, args, dict(options)

    def forward(self, inputs: Tensor) -> Tensor:
        mode = {"training": self.training} if "training" in self.options else {}
        # A copy, since the function may work in place.
        return self.function(inputs.clone(), *self.args, **self.options | mode)

    def extra_repr(self) -> str:
        return f"{self.function.__name__}, {self.args}, {self.options}"


class Reshape(nn.Module):
    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.reshape(-1, *self.shape)


def main_output(output: Any) -> Any:
    """The logits of a network that returns more."""
    if isinstance(output, dict):
        return output["logits"] if "logits" in output else next(iter(output.values()))
    return output[0] if isinstance(output, tuple | list) else output


def find_head(network: nn.Module, call: Callable[[], Any]) -> list[Step]:
    """From the first of the last linear layers to the output, or else from a last convolution."""
    recorder = _Recorder(network)
    output = recorder.run(call)
    uses = Counter(step.name for step in recorder.steps)
    chain: list[Step] = []
    start = 0
    for step in reversed(recorder.steps):
        if step.after is not output:
            continue
        if step.layer is None or step.before is None or (step.name and uses[step.name] > 1):
            break
        is_flat = step.before.ndim == 2
        if not is_flat and (start or (step.name and not isinstance(step.layer, nn.Conv2d))):
            break
        chain.append(step)
        output = step.before
        if isinstance(step.layer, nn.Linear | nn.Conv2d):
            start = len(chain)
    return chain[:start][::-1]


class _Recorder(TorchFunctionMode):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.steps, self._depth = network, list[Step](), 0
        self._layers = {m: name for name, m in network.named_modules() if not [*m.children()]}

    def run(self, call: Callable[[], Any]) -> Any:
        with ExitStack() as stack, torch.no_grad():
            for layer in self._layers:
                stack.enter_context(layer.register_forward_pre_hook(self._enter))
                stack.enter_context(layer.register_forward_hook(self._leave, with_kwargs=True))
            with self:
                output = main_output(call())
        # Layers without weights may be used elsewhere too, so the head gets its own.
        self.steps = [s if s.name else s._replace(layer=_own_copy(s.layer)) for s in self.steps]
        return output

    def _enter(self, layer: nn.Module, args: Any) -> None:
        self._depth += 1

    def _leave(self, layer: nn.Module, args: Any, options: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            unary = len(args) == 1 and not options and isinstance(args[0], Tensor)
            name = self._layers[layer] if layer.state_dict() else ""
            self.steps.append(Step(layer, name, args[0] if unary else None, output))
        self._depth -= 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if not self._depth and isinstance(output, Tensor):
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            layer: nn.Module | None = None
            if len(tensors) == 1 and args and args[0] is tensors[0]:
                reshapes = func.__name__ in RESHAPES  # Their arguments may hold the batch's size.
                layer = (
                    Reshape(output.shape[1:]) if reshapes else Call(func, args[1:], kwargs or {})
                )
            self.steps.append(Step(layer, "", None if layer is None else tensors[0], output))
        return output


def _own_copy(layer: nn.Module | None) -> nn.Module | None:
    own = copy.deepcopy(layer)
    if own is not None and hasattr(own, "inplace"):
        setattr(own, "inplace", False)  # noqa: B010
    return own
