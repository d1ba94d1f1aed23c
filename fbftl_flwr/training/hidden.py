"""Reading a network's last hidden layer."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor, nn


def last_hidden(network: nn.Module, run: Callable[[], object]) -> Tensor:
    """What the last linear or convolutional layer that `run` calls is fed, one row an input.

    If there is none, what the network itself is fed.
    """
    fed: dict[str, Tensor] = {}
    layers = [own for own in network.modules() if isinstance(own, nn.Linear | nn.Conv2d)]

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs:  # A network may take only keywords.
            fed["last"] = inputs[0]

    with ExitStack() as hooks:
        for layer in (network, *layers):
            hooks.enter_context(layer.register_forward_pre_hook(note))
        run()
    return fed["last"].flatten(1).float().cpu()
