"""How attackers judge a step from the global model, on their own images."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.attacks.updates.base import length, unit
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.training.learner import Examples, Learner

# The width of the soft count of errors, as a share of the margins' spread.
SOFTNESS = 0.5
# How many steps of honest training the harm should outlast.
RECOVERY_STEPS = 10
NUDGE = 0.01

Measure = Callable[[Tensor, Tensor], Tensor]  # Of logits and labels.


class Measured:
    """A measure of the model on some examples, as a function of the step."""

    def __init__(self, learner: Learner, arrays: Arrays, examples: Examples, of: Measure) -> None:
        self._module, self._measure = learner.module(arrays).eval(), of
        self._parameters = [own for own in self._module.parameters() if own.requires_grad]
        self._start = torch.cat([own.detach().flatten() for own in self._parameters])
        self._inputs, self._labels = examples.inputs(torch.arange(len(examples))), examples.labels

    def value(self, step: Floats) -> float:
        with torch.no_grad(), threads(1):
            return float(self._at(step).nan_to_num(torch.inf))

    def gradient(self, step: Floats) -> Floats:
        with torch.enable_grad(), threads(1):
            parts = torch.autograd.grad(self._at(step), self._parameters, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts]).nan_to_num(0, 0, 0).cpu().numpy()

    def _at(self, step: Floats) -> Tensor:
        moved = self._start + torch.as_tensor(step).to(self._start)
        nn.utils.vector_to_parameters(moved, self._parameters)
        return self._measure(self._module(self._inputs).float(), self._labels)


class BackdoorGoal:
    """A low loss on triggered images that are labelled as the target, and on clean ones."""

    def __init__(
        self, learner: Learner, arrays: Arrays, clean: Examples, triggered: Examples
    ) -> None:
        self._losses = [
            Measured(learner, arrays, own, F.cross_entropy) for own in (clean, triggered)
        ]

    def harm(self, step: Floats) -> float:
        return -sum(loss.value(step) for loss in self._losses)

    def slope(self, step: Floats) -> Floats:
        clean, triggered = (loss.gradient(step) for loss in self._losses)
        return -clean - triggered


class AccuracyGoal:
    """Many errors."""

    def __init__(self, learner: Learner, arrays: Arrays, clean: Examples) -> None:
        measured = partial(Measured, learner, arrays, clean)
        self._errors, self._loss = measured(_soft_errors), measured(F.cross_entropy)
        self._rate = learner.settings.learning_rate

    def harm(self, step: Floats) -> float:
        return self._errors.value(step)

    def slope(self, step: Floats) -> Floats:
        """Of the errors once honest clients have trained on: they soon undo the steepest way up."""
        way, honest = unit(self._errors.gradient(step)), self._loss.gradient(step)
        for _ in range(RECOVERY_STEPS):
            undone = (self._loss.gradient(step + NUDGE * way) - honest) / NUDGE
            way = unit(way - undone / max(1 / self._rate, length(undone)))
        return way


def _soft_errors(logits: Tensor, labels: Tensor) -> Tensor:
    """Unlike a loss, it cannot be raised by making the model surer of the errors that it has."""
    right = logits.gather(1, labels[:, None])[:, 0]
    margins = right - logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)
    width = SOFTNESS * margins.detach().square().mean().sqrt() + 1e-12
    return torch.sigmoid(-margins / width).mean()
