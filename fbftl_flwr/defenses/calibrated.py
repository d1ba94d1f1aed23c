"""Dropping samples only where a client's data is too odd, too often, to be chance."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, Subset

from fbftl_flwr.defenses.detector.network import Detector, restore_detector
from fbftl_flwr.defenses.detector.settings import FALSE_ALARMS, detector_steps
from fbftl_flwr.defenses.detector.training import alarm_level, alarms, learn_detector
from fbftl_flwr.defenses.erase import Guarded
from fbftl_flwr.defenses.plain import PIXELS, Images, Inputs, Model
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.modality import IMAGES
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.description import About, Method
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.training.reference import Reference
from fbftl_flwr.training.server_context import ServerContext

Counts = NDArray[np.int64]

# The chance that a client with clean data has any label suspected.
SIGNIFICANCE = 0.01
# The share of clean images that count as flagged. The fewer, the sooner poison stands out.
FLAGGED = 0.005


@dataclass(frozen=True)
class Calibrated(Method):
    about = About(
        "calibrated",
        "Drops a label's contradicted or flagged samples where they are too many to be chance.",
        source="Ours",
        assumes="Only the data is poisoned, and a class looks the same in clients' and public "
        "images.",
        needs=("pretrained", "calibration"),
    )

    detector_steps: int = detector_steps()

    def learn(self, server: ServerContext) -> Arrays:
        steps, reference = self._steps(server.reference), server.reference
        arrays = learn_detector(server, steps, FALSE_ALARMS) if steps else {}
        detector = restore_detector(arrays, reference.device) if steps else None
        calibrated = CalibratedFilter.calibrate(server.calibration, reference, detector)
        return arrays | {"held_out": calibrated.held_out, "margin": np.array([calibrated.margin])}

    def restore(self, learned: Arrays, reference: Reference) -> "CalibratedFilter":
        detector = restore_detector(learned, reference.device) if self._steps(reference) else None
        return CalibratedFilter(learned["held_out"], detector, learned["margin"].item())

    def _steps(self, reference: Reference) -> int:
        """The detector looks for patches, so texts are judged by their labels alone."""
        return self.detector_steps if reference.public.modality is IMAGES else 0


@dataclass(frozen=True, eq=False)
class CalibratedFilter:
    """A sample's outcome is the pre-trained model's prediction, or one more value if the detector
    flags it. `held_out` counts each label's outcomes on clean images that neither has seen.

    Rates are compared within a label, so a client may hold the classes in any proportions.
    """

    held_out: Counts
    detector: Detector | None = None
    margin: float = 0.0  # How far past the detector's own threshold an image is flagged.
    inputs: Inputs = PIXELS

    @classmethod
    def calibrate(
        cls,
        held_out: Images,
        reference: Model,
        detector: Detector | None = None,
        *,
        inputs: Inputs = PIXELS,
    ) -> "CalibratedFilter":
        held_out = inputs.samples(held_out)
        reference = inputs.reference(reference, held_out)
        margin = 0.0 if detector is None else alarm_level(detector, held_out, FLAGGED)
        outcomes = _outcomes(held_out, reference, detector, margin)
        return cls(
            _count(held_out.labels, outcomes, reference.model.classes), detector, margin, inputs
        )

    def guarding(self, model: TransferModel) -> Guarded | None:
        """The model behind a detector that flags what this filter does, for an attacker to pass."""
        if self.detector is None:
            return None
        detector = copy.deepcopy(self.detector)
        detector.threshold += self.margin
        return Guarded(model, model, detector)

    def subset(self, dataset: Dataset[Any], model: Model) -> Subset[Any]:
        return Subset(dataset, self.keep(dataset, model).nonzero()[:, 0].tolist())

    def keep(self, samples: Images, reference: Model) -> Tensor:
        samples = self.inputs.samples(samples)
        reference = self.inputs.reference(reference, samples)
        outcomes = _outcomes(samples, reference, self.detector, self.margin)
        counts = _count(samples.labels, outcomes, reference.model.classes)
        return ~torch.from_numpy(mostly_poison(counts, self.held_out))[samples.labels, outcomes]


def mostly_poison(counts: Counts, held_out: Counts) -> NDArray[np.bool_]:
    """The (label, outcome) pairs to drop: under a suspect label, those with over twice the
    samples that its clean ones would give."""
    rates = (held_out + 1 / held_out.shape[1]) / (held_out.sum(axis=1, keepdims=True) + 1)
    clean = np.minimum(counts.diagonal() / rates.diagonal(), counts.sum(axis=1))
    excessive: NDArray[np.bool_] = counts > 2 * clean[:, None] * rates
    np.fill_diagonal(excessive, False)
    return excessive & suspect_labels(counts, held_out)[:, None]


def suspect_labels(counts: Counts, held_out: Counts) -> NDArray[np.bool_]:
    """Tests each wrong outcome, and all of them together: an all-to-one attack spreads thinly.

    The held-out rate is itself an estimate, so the test is beta-binomial, from Jeffreys' prior.
    A label with no held-out image cannot be judged.
    """
    from scipy.stats import betabinom

    def with_total(table: Counts) -> Counts:
        wrong = table.copy()
        np.fill_diagonal(wrong, 0)
        return np.column_stack([wrong, wrong.sum(axis=1)])

    seen, known = with_total(counts), with_total(held_out)
    sizes, known_sizes = counts.sum(axis=1), held_out.sum(axis=1)
    labels, columns = np.nonzero(seen * known_sizes[:, None] > known * sizes[:, None])
    before = known[labels, columns]
    chances = betabinom.sf(
        seen[labels, columns] - 1, sizes[labels], before + 0.5, known_sizes[labels] - before + 0.5
    )
    # Equal parts of the significance go to the flag, the total, and all predictions together.
    classes = len(counts)
    tests = 3 * np.count_nonzero(sizes) * np.where(columns < classes, classes, 1)
    return np.isin(np.arange(len(counts)), labels[chances < SIGNIFICANCE / tests])


def _outcomes(
    samples: Samples, reference: Reference, detector: Detector | None, margin: float
) -> Tensor:
    predicted = reference.logits(samples).argmax(dim=1).cpu()
    if detector is None:
        return predicted
    return predicted.masked_fill(alarms(detector, samples) > margin, reference.model.classes)


def _count(labels: Tensor, outcomes: Tensor, classes: int) -> Counts:
    pairs = labels * (classes + 1) + outcomes
    return pairs.bincount(minlength=classes * (classes + 1)).view(classes, -1).numpy()
