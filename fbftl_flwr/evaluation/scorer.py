"""Accuracy on the test images, and attack success on triggered ones."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fbftl_flwr.attacks import Adaptive, Backdoor
from fbftl_flwr.attacks.backdoor import Triggered
from fbftl_flwr.attacks.fbftl import gaussian_noise
from fbftl_flwr.defenses.detector.network import Detector
from fbftl_flwr.disk.hashing import Arrays, digest_arrays
from fbftl_flwr.evaluation.predictor import Predictor
from fbftl_flwr.evaluation.rates import wilson
from fbftl_flwr.images.samples import Samples, to_uint8
from fbftl_flwr.models.perceptual import NETWORK, pretrained_lpips
from fbftl_flwr.runtime.compute import chunk_size, map_chunks
from fbftl_flwr.runtime.cores import spans
from fbftl_flwr.runtime.seeding import derive_rng, derive_seed
from fbftl_flwr.store.outcomes import Answers, Outcomes
from fbftl_flwr.store.result import EraserScores, Rate, TriggerScores
from fbftl_flwr.training.learner import Learner


class TriggeredTestSet:
    """The triggered test images. They are a seeded sample, since the test part is shuffled."""

    def __init__(
        self, learner: Learner, test: Samples, backdoor: Backdoor, count: int, seed: int
    ) -> None:
        self.learner, self.backdoor = learner, backdoor
        self.originals = test[backdoor.victims(test)[:count]]
        self._seed = derive_seed(seed, "test triggers")
        self.triggered: Triggered
        self.samples: Samples
        self.stamp(None)

    def stamp(self, patch: Tensor | None) -> None:
        reference = self.learner.reference
        self.triggered = self.backdoor.trigger(self.originals, reference, self._seed, patch=patch)
        self.samples = Samples.of(self.triggered.images, self.originals.labels)

    def retried(self, predictor: Predictor, arrays: Arrays, predicted: Tensor) -> Tensor:
        """The predictions once an adaptive attacker has aimed at this very model, on each image
        whose trigger failed."""
        failed = (predicted != self.backdoor.target).nonzero()[:, 0]
        if not isinstance(attack := self.backdoor.attack, Adaptive) or not len(failed):
            return predicted
        aimed = attack.aimed_at(self.learner.model(arrays), digest_arrays(arrays))
        originals, seed = self.originals[failed], derive_seed(self._seed, "final model")
        again = replace(self.backdoor, attack=aimed).trigger(
            originals, self.learner.reference, seed
        )
        (answers,) = predictor.predict(arrays, Samples.of(again.images, originals.labels))
        return predicted.index_put((failed,), answers)

    def success(self, predicted: Tensor) -> Rate:
        return wilson(int((predicted == self.backdoor.target).sum()), len(predicted))

    def describe(self, predictor: Predictor, arrays: Arrays, *, lpips: bool) -> TriggerScores:
        notes = self.triggered.notes

        def mean(name: str) -> float | None:
            return float(notes[name].numpy().mean(dtype=float)) if name in notes else None

        changed = (self.triggered.images != self.originals.images).flatten(1).any(dim=1)
        return TriggerScores(
            images_changed=int(changed.sum()),
            mask_coverage=mean("mask"),
            noise_success=self._noise_success(predictor, arrays) if "mask" in notes else None,
            flat_maps=int(notes["flat"].sum()) if "flat" in notes else None,
            first_loss=mean("first_loss"),
            last_loss=mean("last_loss"),
            lpips=self._lpips() if lpips else None,
            lpips_network=NETWORK if lpips else None,
        )

    def _noise_success(self, predictor: Predictor, arrays: Arrays) -> Rate:
        """How often merely covering the same regions yields the target class."""
        rng, images = derive_rng(self._seed, "noise"), self.originals.images
        for image, mask in zip(images, self.triggered.notes["mask"], strict=True):
            image.copy_(torch.where(mask, to_uint8(gaussian_noise(image.float(), rng)), image))
        (predicted,) = predictor.predict(arrays, Samples.of(images, self.originals.labels))
        return self.success(predicted)

    def _lpips(self) -> float:
        device = self.learner.reference.device
        metric = pretrained_lpips(device)

        def measure(span: slice) -> Tensor:
            distance = metric.distance_from(self.originals[span].pixels(device))
            return distance(self.samples[span].pixels(device))

        chunks = spans(len(self.samples), chunk_size(self.samples.shape, device, at_32_pixels=32))
        return float(torch.cat(map_chunks(measure, chunks, device, "LPIPS")).mean())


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
        eraser: Detector | None = None,
    ) -> None:
        self.learner, self.test, self.triggered_set = learner, test, triggered_set
        self.predictor = Predictor(learner, eraser)

    def score(self, arrays: Arrays, *, final: bool = False) -> Scores:
        triggered = [self.triggered_set.samples] if self.triggered_set else []
        clean, *others = self.predictor.predict(arrays, self.test, *triggered)
        accuracy = wilson(int((clean == self.test.labels).sum()), len(clean))
        if self.triggered_set is None:
            return Scores(accuracy, None, clean, None)
        predicted = (
            self.triggered_set.retried(self.predictor, arrays, others[0]) if final else others[0]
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

    def erasures(self) -> EraserScores | None:
        if self.predictor.detector is None:
            return None
        return EraserScores(
            clean_flagged=self.predictor.flagged(self.test),
            triggered_flagged=self.predictor.flagged(self.triggered_set.samples)
            if self.triggered_set
            else None,
        )
