"""How attackers judge a step: on their own images or, lacking those, by its direction."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.training.learner import Examples, Learner

# The width of the soft count of errors, as a share of the margins' spread.
SOFTNESS = 0.5


@dataclass(frozen=True)
class Pull:
    """The further along `direction`, the better."""

    direction: Floats

    def harm(self, step: Floats) -> float:
        return float(np.einsum("i,i", step, self.direction, dtype=float))

    def slope(self, step: Floats) -> Floats:
        return self.direction


class ModelGoal:
    """More errors on `clean`; or, given `triggered`, a lower loss on both sets."""

    def __init__(
        self, learner: Learner, arrays: Arrays, clean: Examples, triggered: Examples | None
    ) -> None:
        self._module = learner.module(arrays).eval()
        self._parameters = [own for own in self._module.parameters() if own.requires_grad]
        self._start = torch.cat([own.detach().flatten() for own in self._parameters])
        self._sets = [
            (own.inputs(torch.arange(len(own))), own.labels) for own in (clean, triggered) if own
        ]

    def harm(self, step: Floats) -> float:
        with torch.no_grad(), threads(1):
            return float(self._harm(step).nan_to_num(-torch.inf))

    def slope(self, step: Floats) -> Floats:
        with torch.enable_grad(), threads(1):
            parts = torch.autograd.grad(self._harm(step), self._parameters, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts]).nan_to_num(0, 0, 0).cpu().numpy()

    def _harm(self, step: Floats) -> Tensor:
        moved = self._start + torch.as_tensor(step).to(self._start)
        nn.utils.vector_to_parameters(moved, self._parameters)
        results = [(self._module(inputs).float(), labels) for inputs, labels in self._sets]
        if len(results) == 1:
            return _soft_errors(*results[0])
        return -torch.stack([F.cross_entropy(*result) for result in results]).sum()


def _soft_errors(logits: Tensor, labels: Tensor) -> Tensor:
    """Unlike a loss, it cannot be raised by making the model surer of the errors that it has."""
    right = logits.gather(1, labels[:, None])[:, 0]
    margins = right - logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)
    return torch.sigmoid(-margins / (SOFTNESS * margins.square().mean().sqrt() + 1e-12)).mean()
