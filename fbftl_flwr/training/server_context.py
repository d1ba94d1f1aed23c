"""What the server offers to every aggregation rule and defence."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.seeding import derive_rng
from fbftl_flwr.training.hidden import last_hidden
from fbftl_flwr.training.learner import Learner
from fbftl_flwr.training.reference import Reference


@dataclass(frozen=True, eq=False)
class ServerContext:
    learner: Learner
    public: Samples  # The images that it pre-trained on.
    calibration: Samples  # Public images that it kept aside, if a method needs them.
    seed: int = 0
    shared: dict[object, Arrays] = field(default_factory=dict)  # What several defences learn once.
    flip: bool = False  # Whether a mirrored image keeps its class, as `pretrain.flip` says.
    _noise: dict[int, Samples] = field(default_factory=dict, init=False, repr=False)

    @property
    def reference(self) -> Reference:
        """The pre-trained model, and a class-balanced sample of the public images."""
        return self.learner.reference

    def logits(self, arrays: Arrays, inputs: Samples | None = None) -> NDArray[np.float32]:
        """Of the model with these trained arrays; on the class-balanced sample by default."""
        samples = self.reference.public if inputs is None else inputs
        return self.learner.logits(self.learner.model(arrays), samples).numpy()

    def hidden(self, arrays: Arrays, inputs: Samples | None = None) -> NDArray[np.float32]:
        """What the last layer of that model is fed."""
        samples = self.reference.public if inputs is None else inputs
        model = self.learner.model(arrays)
        return last_hidden(model.head, lambda: self.learner.logits(model, samples)).numpy()

    def of_one_class(self, count: int) -> Samples:
        """From the sample's commonest class."""
        labels = self.reference.public.labels
        return self.reference.public[labels == labels.bincount().argmax()][:count]

    def noise(self, count: int) -> Samples:
        """Random images or words. They are kept, so that a frozen backbone embeds them once."""
        if count not in self._noise:
            public = self.reference.public
            stored = public.modality.noise(count, public.images, derive_rng(self.seed, "noise"))
            self._noise[count] = Samples.of(stored, torch.zeros(count))
        return self._noise[count]

    def train(self, arrays: Arrays, images: int, examples: int, rng: np.random.Generator) -> Arrays:
        """Train as a client would, on so many of the sample's images repeated to `examples`."""
        root = self.learner.examples(self.reference.public[:images])
        return self.learner.train(arrays, root.select(torch.arange(examples) % len(root)), rng)
