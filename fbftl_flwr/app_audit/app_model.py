"""The app's network, in the form that our attacks and scores work on."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from fbftl_flwr.app_audit.encoding import Encoding
from fbftl_flwr.app_audit.token_encoding import TokenEncoding
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.classifier import own_state
from fbftl_flwr.models.transfer import TransferModel, load_arrays
from fbftl_flwr.runtime.compute import pick_device
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.training.learner import Learner, LocalSettings
from fbftl_flwr.training.reference import Reference


@dataclass(frozen=True, eq=False)
class AppModel:
    """A state has the network's own names; arrays have those of the `TransferModel`."""

    network: nn.Module
    encoding: Encoding | TokenEncoding
    image_shape: tuple[int, ...]
    device: str

    @cached_property
    def template(self) -> TransferModel:
        try:
            model = self.encoding.model(copy.deepcopy(self.network), self.image_shape)
        except InputError as error:
            cause = str(error).replace("; set model.input_size", "")
            raise InputError(
                f"app.model: it must classify app.test's inputs, but {cause}"
            ) from error
        return model.to(pick_device(self.device))

    @property
    def classes(self) -> int:
        return self.template.classes

    @cached_property
    def renamed(self) -> dict[str, str]:
        """The network's own name for each of the `TransferModel`'s."""
        own = {value.data_ptr(): name for name, value in own_state(self.template).items()}
        return {name: own[value.data_ptr()] for name, value in self.template.state_dict().items()}

    def arrays(self, state: Arrays) -> Arrays:
        return {name: state[own] for name, own in self.renamed.items()}

    def state(self, arrays: Arrays) -> Arrays:
        return {own: arrays[name] for name, own in self.renamed.items()}

    def learner(self, state: Arrays, public: Samples, fixed: Collection[str] = ()) -> Learner:
        """Nothing that it computes is cached, since the app's code may read anything."""
        model = copy.deepcopy(self.template)
        load_arrays(model, self.arrays(state))
        # Not those that the app froze: its server may send other values for them too.
        model.fixed = {name for name, _ in model.named_parameters() if self.renamed[name] in fixed}
        return Learner(Reference(model, public, None), LocalSettings(), frozen=False)
