"""Fine-tuning: the server trains the final model on its clean public images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.runtime.seeding import derive_rng
from fbftl_flwr.training.learner import LocalSettings
from fbftl_flwr.training.server_context import ServerContext

MOMENTUM, DECAY = 0.9, 5e-4


@dataclass(frozen=True)
class FineTune(Method):
    about = About(
        "fine-tune",
        "Trains the final model on the public images.",
        source="The baseline of Liu et al. 2018",
        assumes="The public data is clean, and training on it overwrites the backdoor.",
        needs=("public",),
    )

    epochs: int = setting(
        10, "A repair's passes over the public images.", key="repair_epochs", ge=1, le=10_000
    )
    learning_rate: float = setting(
        0.01,
        "A repair's first learning rate, which falls along a cosine.",
        key="repair_rate",
        gt=0,
        le=10,
    )

    def repair(self, arrays: Arrays, server: ServerContext) -> Arrays:
        return self._tuned(arrays, server)

    def _tuned(self, arrays: Arrays, server: ServerContext, masks: Sequence[Tensor] = ()) -> Arrays:
        learner, rng = server.learner, derive_rng(server.seed, "repair")
        examples = learner.examples(server.public)
        for epoch in range(self.epochs):
            rate = self.learning_rate * (1 + math.cos(math.pi * epoch / self.epochs)) / 2
            settings = LocalSettings(1, learning_rate=rate, momentum=MOMENTUM, decay=DECAY)
            arrays = learner.train(arrays, examples, rng, masks=masks, settings=settings)
        return arrays
