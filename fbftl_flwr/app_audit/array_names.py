"""Which of the network's arrays travel between the app's server and its clients."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.errors import InputError, brief


@dataclass(frozen=True)
class ArrayNames:
    own: dict[str, str]  # The network's name for each array that is sent.
    shapes: dict[str, tuple[int, ...]]  # By the network's names.

    @classmethod
    def match(cls, sent: Arrays, network: nn.Module) -> "ArrayNames":
        shapes = {name: tuple(value.shape) for name, value in network.state_dict().items()}
        # Some of Flower's conversions give a scalar one dimension.
        wanted = [array.shape or (1,) for array in sent.values()]

        def fitting(candidates: Iterator[list[str]]) -> list[list[str]]:
            return [
                list(names)
                for names in dict.fromkeys(map(tuple, candidates))
                if [shapes[n] or (1,) if n in shapes else None for n in names] == wanted
            ]

        ways = [_whole_orders(network), _part_orders(network, len(sent))]
        if not all(key.isdecimal() for key in sent):
            ways = [iter([list(sent)]), _renamed(list(sent), network)]
        found = fitting(ways[0])[:1] or fitting(ways[1])
        if len(found) == 1:
            return cls(dict(zip(sent, found[0], strict=True)), shapes)
        problem = "fit several parts" if found else "fit no part"
        raise InputError(
            f"app.model: the {len(sent)} arrays that the strategy sends {problem} of "
            f"{type(network).__name__}. They begin {_start(sent)}; the network's begin "
            f"{_start(network.state_dict())}"
        )

    @property
    def unsent(self) -> list[str]:
        return [name for name in self.shapes if name not in set(self.own.values())]

    def to_own(self, arrays: Arrays) -> Arrays:
        try:
            return {own: arrays[key].reshape(self.shapes[own]) for key, own in self.own.items()}
        except (KeyError, ValueError) as error:
            raise InputError(
                f"The app's arrays changed their names or shapes during the run ({brief(error)})"
            ) from error

    def to_sent(self, state: Arrays, like: Arrays) -> Arrays:
        return {
            key: state[self.own[key]].reshape(array.shape).astype(array.dtype)
            for key, array in like.items()
        }


def _whole_orders(network: nn.Module) -> Iterator[list[str]]:
    """The orders in which apps list a network's arrays, the commonest first."""
    state, parameters = list(network.state_dict()), dict(network.named_parameters())
    yield state
    yield list(parameters)
    yield [name for name, value in parameters.items() if value.requires_grad]
    yield sorted(state)
    yield list(_peft_names(network).values())


def _part_orders(network: nn.Module, count: int) -> Iterator[list[str]]:
    state = list(network.state_dict())
    for prefix, part in network.named_modules():
        for names in (part.state_dict(), dict(part.named_parameters())):
            yield [f"{prefix}.{name}" for name in names]
    yield from (state[:count], state[-count:])
    yield [name for name in state if not name.endswith("num_batches_tracked")]
    norms = {n for n, part in network.named_modules() if "BatchNorm" in type(part).__name__}
    yield [name for name in state if name.rpartition(".")[0] not in norms]  # As FedBN does.


def _renamed(keys: list[str], network: nn.Module) -> Iterator[list[str]]:
    """The state of one of its parts, or of a wrapper such as `DataParallel`."""
    for prefix, _ in network.named_modules():
        yield [f"{prefix}.{key}" for key in keys]
    yield [key.partition(".")[2] for key in keys]
    adapted = _peft_names(network)
    yield [adapted.get(key, key) for key in keys]


def _peft_names(network: nn.Module) -> dict[str, str]:
    """The network's names for those of `get_peft_model_state_dict`, which name no adapter."""
    trained = [name for name in network.state_dict() if ".default." in name]
    return {re.sub(r"(\.modules_to_save)?\.default\.", ".", name): name for name in trained}


def _start(arrays: Mapping[str, Any]) -> str:
    return brief(", ".join(f"{k} {tuple(v.shape)}" for k, v in list(arrays.items())[:3]), 150)
