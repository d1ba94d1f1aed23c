"""One of our aggregation rules around the app's strategy."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.app_audit.array_names import ArrayNames
from fbftl_flwr.app_audit.subject import Subject
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.transfer import to_arrays
from fbftl_flwr.strategies import Robust
from fbftl_flwr.training.server_context import ServerContext


@dataclass(frozen=True, eq=False)
class AppServer:
    """The server's public data and model, for arrays under the names that the app sends."""

    subject: Subject
    names: ArrayNames

    @property
    def public(self) -> Samples:
        return self.subject.public

    def logits(self, arrays: Arrays, inputs: Any = None) -> Floats:
        return self._context.logits(self._whole(arrays), inputs)

    def train(self, arrays: Arrays, images: int, examples: int, rng: np.random.Generator) -> Arrays:
        trained = self._context.train(self._whole(arrays), images, examples, rng)
        return self.names.to_sent(self.subject.model.state(trained), arrays)

    @cached_property
    def _state(self) -> Arrays:
        return to_arrays(self.subject.model.network)

    @cached_property
    def _context(self) -> ServerContext:
        subject = self.subject
        learner = subject.model.learner(self._state, subject.shared)
        return ServerContext(learner, self.public, self.public[:0], subject.scenario.seed)

    def _whole(self, arrays: Arrays) -> Arrays:
        return self.subject.model.arrays(self._state | self.names.to_own(arrays))

    def __deepcopy__(self, memo: object) -> "AppServer":
        return self


def hardened(strategy: Any, subject: Subject, names: ArrayNames) -> Robust:
    parameters = dict(subject.model.network.named_parameters(remove_duplicate=False))
    return Robust(
        strategy,
        Methods(subject.scenario).aggregator,  # A new one, so that it remembers no other run.
        buffers=[key for key, name in names.own.items() if name not in parameters],
        seed=subject.scenario.seed,
        server=AppServer(subject, names),
    )
