"""Accuracy on the test images, and attack success on triggered ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from fbftl_flwr.defenses.deployment import Deployment
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.evaluation.predictor import Predictor
from fbftl_flwr.evaluation.rates import share_of
from fbftl_flwr.evaluation.triggered import TriggeredTestSet
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.store.outcomes import Answers, Outcomes
from fbftl_flwr.store.result import EraserScores, Rate
from fbftl_flwr.training.learner import Learner

Probe = TriggeredTestSet  # The name under which apps built on release 0.1.0 import it.


class Scores(NamedTuple):
    """`success` and `triggered` are None without an attack."""

    accuracy: Rate
    success: Rate | None
    test: Tensor  # The predicted classes.
    triggered: Tensor | None


class Scorer:
    def __init__(
        self,
        learner: Learner,
        test: Samples,
        triggered_set: TriggeredTestSet | None,
        deployment: Deployment | None = None,
    ) -> None:
        self.learner, self.test, self.triggered_set = learner, test, triggered_set
        self.predictor = Predictor(learner, deployment or Deployment())

    def score(self, arrays: Arrays, *, final: bool = False) -> tuple[Rate, Rate | None]:
        """Accuracy, and attack success if there is an attack."""
        return self.measure(arrays, final=final)[:2]

    def measure(self, arrays: Arrays, *, final: bool = False, repaired: bool = False) -> Scores:
        """On the `final` model, an attacker who knows the defences retries its failed images. On a
        `repaired` one, so does an attacker who learned its trigger during the rounds."""
        triggered = [self.triggered_set.samples] if self.triggered_set else []
        clean, *others = self.predictor.predict(arrays, self.test, *triggered)
        accuracy = share_of(clean == self.test.labels)
        if self.triggered_set is None:
            return Scores(accuracy, None, clean, None)
        (predicted,) = others
        if final:
            predicted = self.triggered_set.retried(
                self.predictor, arrays, predicted, relearn=repaired
            )
        return Scores(accuracy, self.triggered_set.success(predicted), clean, predicted)

    def outcomes(self, attacked: Scores, twin: Scores, pretrained: Scores) -> Outcomes:
        def answers(part: str, samples: Samples, wanted: Tensor) -> Answers:
            given = [getattr(scores, part) for scores in (attacked, twin, pretrained)]
            return Answers(*(column.int().numpy() for column in (samples.ids, wanted, *given)))

        test = answers("test", self.test, self.test.labels)
        if (triggered_set := self.triggered_set) is None:
            return Outcomes(test, None)
        targets = torch.full_like(triggered_set.originals.labels, triggered_set.backdoor.target)
        return Outcomes(test, answers("triggered", triggered_set.originals, targets))

    def flagged(self) -> EraserScores | None:
        if (clean := self.predictor.flagged(self.test)) is None:
            return None
        stamped = self.triggered_set
        triggered = None if stamped is None else self.predictor.flagged(stamped.samples)
        return EraserScores(clean_flagged=clean, triggered_flagged=triggered)
