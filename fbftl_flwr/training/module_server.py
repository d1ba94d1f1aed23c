"""The server's side of the rules that run a model, for an app with a network of its own."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.models.head_finding import main_output
from fbftl_flwr.models.transfer import keep_frozen_statistics, to_arrays
from fbftl_flwr.runtime.compute import seeded_torch
from fbftl_flwr.runtime.errors import InputError, brief
from fbftl_flwr.training.hidden import last_hidden
from fbftl_flwr.training.local import MAX_GRADIENT_NORM, LocalSettings, shuffled_batches
from fbftl_flwr.training.sgd import Sgd

MAX_EXAMPLES = 1024
LABEL_KEYS = ("label", "labels")


class ModuleServer:
    """What `Flare`, `DeepSight` and `FLTrust` take as a strategy's `server=`.

    Args:
        network: The clients' classifier. It is copied, and the arrays that travel are loaded into
            the copy, by name or else in the order of its `state_dict`.
        data: A `Dataset` or `DataLoader` of clean examples, prepared as the clients' are. Each is
            an (input, label) pair, or a dict of a `label` and one tensor. At most 1,024 are kept.
        training: How clients train, so that FLTrust's own update is as long as theirs.
    """

    def __init__(
        self, network: nn.Module, data: Any, training: LocalSettings | None = None
    ) -> None:
        if not isinstance(network, nn.Module):
            raise InputError(f"expected a network, such as Net(), but got {network!r}")
        self.network, self.training = copy.deepcopy(network).eval(), training or LocalSettings()
        self.device = next(network.parameters(), torch.empty(0)).device
        try:
            self.inputs, self.labels = _read(data)
            self.logits({}, self.inputs[:2])
        except Exception as error:  # A user's data and network can raise anything.
            raise InputError(
                f"the server cannot run the network on its data: {brief(error)}"
            ) from error

    @property
    def public(self) -> TensorDataset:
        return TensorDataset(self.inputs, self.labels)

    def logits(self, arrays: Arrays, inputs: Tensor | None = None) -> NDArray[np.float32]:
        network = self._loaded(arrays)
        return torch.cat(
            [self._run(network, batch).cpu() for batch in self._batches(inputs)]
        ).numpy()

    def hidden(self, arrays: Arrays, inputs: Tensor | None = None) -> NDArray[np.float32]:
        network = self._loaded(arrays)

        def of(batch: Tensor) -> Tensor:
            return last_hidden(network, lambda: self._run(network, batch))

        return torch.cat([of(batch) for batch in self._batches(inputs)]).numpy()

    def of_one_class(self, count: int) -> Tensor:
        return self.inputs[self.labels == self.labels.bincount().argmax()][:count]

    def noise(self, count: int) -> Tensor:
        """Uniform over the range of the data's values."""
        low, high = self.inputs.min(), self.inputs.max()
        generator = torch.Generator().manual_seed(0)
        uniform = torch.rand(count, *self.inputs.shape[1:], generator=generator)
        return (low + (high - low) * uniform).to(self.inputs.dtype)

    def train(self, arrays: Arrays, images: int, examples: int, rng: np.random.Generator) -> Arrays:
        """Train as a client would, on so many of the examples repeated to `examples`."""
        network, settings = self._loaded(arrays).train(), self.training
        keep_frozen_statistics(network)
        optimiser = Sgd(
            network, max_norm=MAX_GRADIENT_NORM, momentum=settings.momentum, decay=settings.decay
        )
        with seeded_torch(int(rng.integers(2**63)), self.device):
            for _ in range(settings.epochs):
                for batch in shuffled_batches(examples, settings.batch_size, rng):
                    index = batch % min(images, len(self.labels))
                    logits = main_output(network(self.inputs[index].to(self.device)))
                    loss = F.cross_entropy(logits, self.labels[index].to(self.device))
                    optimiser.step(loss, settings.learning_rate)
        trained = to_arrays(network)
        return {name: trained[own] for name, own in self._own_names(arrays).items()}

    def _own_names(self, arrays: Arrays) -> dict[str, str]:
        shapes = {name: value.shape for name, value in self.network.state_dict().items()}
        if all(shapes.get(name) == array.shape for name, array in arrays.items()):
            return {name: name for name in arrays}
        if [array.shape for array in arrays.values()] == list(shapes.values()):
            return dict(zip(arrays, shapes, strict=True))
        raise InputError("the clients' arrays do not fit the server's network, by name or in order")

    def _loaded(self, arrays: Arrays) -> nn.Module:
        network = copy.deepcopy(self.network)
        state = {own: torch.tensor(arrays[name]) for name, own in self._own_names(arrays).items()}
        network.load_state_dict(state, strict=False)
        return network

    def _batches(self, inputs: Tensor | None) -> tuple[Tensor, ...]:
        return torch.split(self.inputs if inputs is None else inputs, self.training.batch_size)

    def _run(self, network: nn.Module, batch: Tensor) -> Tensor:
        with torch.no_grad():
            logits: Tensor = main_output(network(batch.to(self.device)))
        return logits.reshape(len(batch), -1).float()


def _read(data: Any) -> tuple[Tensor, Tensor]:
    """Shuffled, since data sets are often sorted by class."""
    generator = torch.Generator().manual_seed(0)
    if not isinstance(data, DataLoader):
        shuffle = not isinstance(data, IterableDataset)
        data = DataLoader(data, batch_size=64, shuffle=shuffle, generator=generator)
    inputs, labels = [], []
    for batch in data:
        own_inputs, own_labels = _pair(batch) if isinstance(batch, Mapping) else batch
        inputs.append(own_inputs)
        labels.append(own_labels.reshape(len(own_inputs)).long())
        if sum(map(len, labels)) >= MAX_EXAMPLES:
            break
    order = torch.randperm(sum(map(len, labels)), generator=generator)[:MAX_EXAMPLES]
    return torch.cat(inputs).cpu()[order], torch.cat(labels).cpu()[order]


def _pair(batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    labels = [batch[key] for key in LABEL_KEYS if key in batch]
    inputs = [value for value in batch.values() if isinstance(value, Tensor) and value.ndim > 1]
    inputs = [value for value in inputs if not any(value is own for own in labels)]
    if len(inputs) != 1 or not labels:
        raise InputError(f"expected a `label` and one input, but an example has {list(batch)}")
    return inputs[0], labels[0]
