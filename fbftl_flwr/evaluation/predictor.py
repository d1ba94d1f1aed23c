"""What the deployed model would answer, with the eraser in front of it if there is one."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fbftl_flwr.defenses.detector.network import Detector
from fbftl_flwr.defenses.detector.training import alarms
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.evaluation.rates import wilson
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.compute import map_chunks
from fbftl_flwr.runtime.cores import spans
from fbftl_flwr.store.result import Rate
from fbftl_flwr.training.learner import Learner

UNFLAGGED = -1


class Predictor:
    """Agrees with `Guarded`. No round changes a flagged image's answer, so it is found once."""

    def __init__(self, learner: Learner, detector: Detector | None = None) -> None:
        self.learner, self.detector = learner, detector
        self._answers: WeakKeyDictionary[Samples, Tensor] = WeakKeyDictionary()

    def predict(self, arrays: Arrays, *parts: Samples) -> list[Tensor]:
        pairs = zip(self.learner.predict(arrays, *parts), map(self._erased, parts), strict=True)
        return [torch.where(erased == UNFLAGGED, own, erased) for own, erased in pairs]

    def flagged(self, samples: Samples) -> Rate:
        return wilson(int((self._erased(samples) != UNFLAGGED).sum()), len(samples))

    def _erased(self, samples: Samples) -> Tensor:
        if samples in self._answers:
            return self._answers[samples]
        answers, reference = torch.full((len(samples),), UNFLAGGED), self.learner.reference
        if (detector := self.detector) is not None:
            flagged = (alarms(detector, samples) > 0).nonzero()[:, 0]

            def answer(span: slice) -> None:
                pixels = samples[flagged[span]].pixels(reference.device)
                logits = reference.fast(detector.erase(pixels, detector(pixels)))
                answers[flagged[span]] = logits.argmax(dim=1).cpu()

            size = reference.model.backbone.chunk_size(samples.shape, at_32_pixels=64)
            map_chunks(answer, spans(len(flagged), size), reference.device, "Erasing")
        self._answers[samples] = answers
        return answers
