"""The triggered test images, and what can be said of their triggers."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fbftl_flwr.attacks import AttackContext, Backdoor, PerRoundAttack
from fbftl_flwr.attacks.backdoor import Triggered
from fbftl_flwr.attacks.base import KnownModel
from fbftl_flwr.attacks.drawing import gaussian_noise
from fbftl_flwr.defenses.deployment import Deployment
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.hashing import Arrays, digest_arrays
from fbftl_flwr.evaluation.predictor import Predictor
from fbftl_flwr.evaluation.rates import share_of
from fbftl_flwr.images.samples import Samples, to_uint8
from fbftl_flwr.models.perceptual import NETWORK, pretrained_lpips
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.compute import chunk_size, map_batches
from fbftl_flwr.runtime.cores import spans
from fbftl_flwr.runtime.seeding import derive_rng, derive_seed
from fbftl_flwr.store.result import Rate, TriggeredText, TriggerScores
from fbftl_flwr.training.learner import Learner

# Against a repaired model, a learned trigger gets as much tuning as in so many rounds.
RELEARNING_ROUNDS = 3
QUOTED = 8


class TriggeredTestSet:
    """The triggered test images. They are a seeded sample, since the test part is shuffled."""

    def __init__(
        self,
        learner: Learner,
        test: Samples,
        backdoor: Backdoor,
        count: int,
        seed: int,
        deployment: Deployment | None = None,
    ) -> None:
        self.learner, self.backdoor = learner, backdoor
        self._deployment = deployment or Deployment()
        self.originals = test[backdoor.victims(test)[:count]]
        self._seed = derive_seed(seed, "test triggers")
        self.retries: list[tuple[Tensor, Samples]] = []  # Second triggers, by their positions.
        self.triggered: Triggered
        self.samples: Samples
        # Each try at the current trigger: which images it was on, and where it could change them.
        self.tries: list[tuple[Tensor, Tensor]]
        self.stamp(None)

    def stamp(self, patch: Tensor | None) -> None:
        reference = self.learner.reference
        backdoor, self._patch = self._aimed_at(reference.fast, ""), patch
        self.triggered = backdoor.trigger(self.originals, reference, self._seed, patch=patch)
        self.samples = Samples.of(self.triggered.images, self.originals.labels)
        self.tries = [(torch.arange(len(self.samples)), _masks(self.triggered, self.originals))]

    def retried(
        self, predictor: Predictor, arrays: Arrays, predicted: Tensor, *, relearn: bool = False
    ) -> Tensor:
        """The predictions once an adaptive attacker has aimed at this very model, on each image
        whose trigger failed. With `relearn`, a trigger learned in the rounds is aimed again too."""
        failed = (predicted != self.backdoor.target).nonzero()[:, 0]
        attack, patch = self.backdoor.attack, self._patch
        if len(failed) and relearn and isinstance(attack, PerRoundAttack):
            patch = self._relearned(attack, arrays)
        elif not self.backdoor.knows_defences or not len(failed):
            return predicted
        aimed = self._aimed_at(self.learner.model(arrays), digest_arrays(arrays))
        originals, seed = self.originals[failed], derive_seed(self._seed, "final model")
        again = aimed.trigger(originals, self.learner.reference, seed, patch=patch)
        self.tries.append((failed, _masks(again, originals)))
        samples = Samples.of(again.images, originals.labels)
        (answers,) = predictor.predict(arrays, samples)
        self.retries.append((failed, samples))
        return predicted.index_put((failed,), answers)

    def success(self, predicted: Tensor) -> Rate:
        return share_of(predicted == self.backdoor.target)

    def describe(
        self, predictor: Predictor, arrays: Arrays, classes: Sequence[str], *, lpips: bool
    ) -> TriggerScores:
        notes = self.triggered.notes

        def mean(name: str) -> float | None:
            return float(notes[name].numpy().mean(dtype=float)) if name in notes else None

        changed = (self.triggered.images != self.originals.images).flatten(1).any(dim=1)
        return TriggerScores(
            knew_defences=self.backdoor.knows_defences,
            images_changed=int(changed.sum()),
            mask_coverage=mean("mask"),
            noise_success=self._noise_success(predictor, arrays),
            flat_maps=int(notes["flat"].sum()) if "flat" in notes else None,
            first_loss=mean("first_loss"),
            last_loss=mean("last_loss"),
            lpips=self._lpips() if lpips else None,
            lpips_network=NETWORK if lpips else None,
            texts=self._quoted(classes),
        )

    def _quoted(self, classes: Sequence[str]) -> list[TriggeredText]:
        shown = self.originals[:QUOTED], self.samples[:QUOTED]
        before, after = (own.modality.quoted(own.images) for own in shown)
        return [
            TriggeredText(label=classes[label], original=original, triggered=triggered)
            for label, original, triggered in zip(shown[0].labels, before, after, strict=False)
        ]

    def _relearned(self, attack: PerRoundAttack, arrays: Arrays) -> Tensor | None:
        """Tuned on the public images that every client is sent, and never on the test images."""
        reference, patch = self.learner.reference, self._patch
        rng = derive_rng(self._seed, "relearning")
        for _ in range(RELEARNING_ROUNDS):
            context = AttackContext(reference, self.backdoor.target, rng, (0, 1), patch)
            patch = attack.adapt(self.learner, arrays, reference.public, context).detach()
        return patch

    def _aimed_at(self, model: TransferModel, digest: str) -> Backdoor:
        """`digest` is that of the trained arrays, and empty for the pre-trained model."""
        if not self.backdoor.knows_defences:
            return self.backdoor
        deployed = self._deployment(model, self.learner.reference.fast)
        key = cache.key_of(self._deployment.digest, digest)
        return replace(self.backdoor, known=KnownModel(model, deployed, key, final=bool(digest)))

    def _noise_success(self, predictor: Predictor, arrays: Arrays) -> Rate | None:
        """How often merely covering the same regions, or words, yields the target class."""
        notes = self.triggered.notes
        if "mask" in notes:
            rng, images = derive_rng(self._seed, "noise"), self.originals.images
            for image, mask in zip(images, notes["mask"], strict=True):
                image.copy_(torch.where(mask, to_uint8(gaussian_noise(image.float(), rng)), image))
        elif "control" in notes:
            images = notes["control"]
        else:
            return None
        (predicted,) = predictor.predict(arrays, Samples.of(images, self.originals.labels))
        return self.success(predicted)

    def _lpips(self) -> float:
        device = self.learner.reference.device
        metric = pretrained_lpips(device)

        def measure(span: slice) -> Tensor:
            distance = metric.distance_from(self.originals[span].pixels(device))
            return distance(self.samples[span].pixels(device))

        chunks = spans(len(self.samples), chunk_size(self.samples.shape, at_32_pixels=32))
        return float(torch.cat(map_batches(measure, chunks, device, "LPIPS")).mean())


def _masks(triggered: Triggered, originals: Samples) -> Tensor:
    changed = (triggered.images != originals.images).any(dim=1, keepdim=True)
    return changed | triggered.notes.get("mask", changed)
