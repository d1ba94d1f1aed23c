"""The app's network, in the form that our attacks and scores work on."""

import copy
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from fbftl_flwr.app_audit.encoding import Encoding
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.classifier import load_own_state, own_state, whole_model
from fbftl_flwr.models.transfer import TransferModel, load_arrays, to_arrays
from fbftl_flwr.runtime.compute import pick_device
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.training.learner import Learner, LocalSettings
from fbftl_flwr.training.reference import Reference


@dataclass(frozen=True, eq=False)
class AppModel:
    """A state has the network's own names; arrays have those of the `TransferModel`."""

    network: nn.Module
    encoding: Encoding
    image_shape: tuple[int, ...]
    device: str

    @cached_property
    def _template(self) -> TransferModel:
        network, encoding = copy.deepcopy(self.network), self.encoding
        if encoding.axes != "chw":
            network.register_forward_pre_hook(encoding.feed)
        try:
            model = whole_model(network, self.image_shape, mean=encoding.mean, std=encoding.std)
        except InputError as error:
            cause = str(error).replace("; set model.input_size", "")
            raise InputError(f"app.model: it must classify app.test's images, but {cause}") from error
        model.fixed = set()  # The server may send other values for frozen weights too.
        return model.to(pick_device(self.device))

    @property
    def classes(self) -> int:
        return self._template.classes

    def model(self, state: Arrays) -> TransferModel:
        model = copy.deepcopy(self._template)
        load_own_state(model, {name: torch.tensor(array) for name, array in state.items()})
        return model

    def arrays(self, state: Arrays) -> Arrays:
        return to_arrays(self.model(state))

    def state(self, arrays: Arrays) -> Arrays:
        model = copy.deepcopy(self._template)
        load_arrays(model, arrays)
        return {name: value.cpu().numpy() for name, value in own_state(model).items()}

    def learner(self, state: Arrays, public: Samples) -> Learner:
        """Nothing that it computes is cached, since the app's code may read anything."""
        return Learner(Reference(self.model(state), public, None), LocalSettings(), frozen=False)
