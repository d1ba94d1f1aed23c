"""The one path by which an attack with no trigger reaches an attacker's labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fbftl_flwr.attacks.backdoor import poisoned_share
from fbftl_flwr.attacks.base import LabelAttack, LabelContext
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.defaults import POISON_RATE
from fbftl_flwr.runtime.errors import RunError
from fbftl_flwr.runtime.seeding import derive_rng


@dataclass(frozen=True)
class Mislabelling:
    """An attack on labels with its goal. An attacker takes it in place of a `Backdoor`."""

    attack: LabelAttack
    target: int = 0
    source: int | None = None
    poison_rate: float = POISON_RATE

    def poison(self, samples: Samples, classes: int, seed: int) -> Samples:
        """The samples, with a share of the labels that the attack would change changed."""
        context = LabelContext(classes, self.target, self.source, derive_rng(seed, "labels"))
        labels = self.attack.relabel(samples.labels.clone(), context)
        if not (
            isinstance(labels, Tensor)
            and labels.shape == samples.labels.shape
            and torch.isin(labels.cpu(), torch.arange(classes)).all()
        ):
            name = type(self.attack).__name__
            raise RunError(
                f"{name}.relabel must return a class, 0 to {classes - 1}, for each label"
            )
        labels = labels.to(samples.labels)
        chosen = poisoned_share((labels != samples.labels).nonzero()[:, 0], self.poison_rate, seed)
        if not len(chosen):
            return samples
        # Their own pixels stand in for them, so that they count as poisoned.
        return samples.with_edits(chosen, samples[chosen].images, labels[chosen])
