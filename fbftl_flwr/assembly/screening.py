"""What the server learns from public data for the filter and the eraser, and clients receive."""

import logging
from dataclasses import dataclass

import numpy as np
import torch

from fbftl_flwr.assembly.data import FederationData
from fbftl_flwr.defenses import CalibratedFilter, Detector
from fbftl_flwr.defenses.detector import training as detection
from fbftl_flwr.defenses.detector.network import DETECTOR_PREFIX, restore_detector
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.code_digest import code_digest
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.models.transfer import to_arrays
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.training.reference import Reference

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Screening:
    detector: Detector | None = None
    sample_filter: CalibratedFilter | None = None

    def to_arrays(self) -> Arrays:
        arrays = {} if self.detector is None else to_arrays(self.detector, DETECTOR_PREFIX)
        if (calibrated := self.sample_filter) is None:
            return arrays
        return arrays | {"held_out": calibrated.held_out, "margin": np.array([calibrated.margin])}

    @classmethod
    def from_arrays(cls, arrays: Arrays, channels: int, device: torch.device) -> "Screening":
        detector = restore_detector(arrays, channels, device)
        if "held_out" not in arrays:
            return cls(detector)
        return cls(
            detector, CalibratedFilter(arrays["held_out"], detector, arrays["margin"].item())
        )


def learn_screening(scenario: Scenario, data: FederationData, reference: Reference) -> Screening:
    detector = _detector(scenario, data, reference) if scenario.uses_detector else None
    if scenario.defense.filter != "calibrated":
        return Screening(detector)
    return Screening(detector, CalibratedFilter.calibrate(data.calibration, reference, detector))


def _detector(scenario: Scenario, data: FederationData, reference: Reference) -> Detector:
    defense, seed = scenario.defense, scenario.pretrain_seed

    def train() -> Arrays:
        log.info("Training the trigger detector on public images")
        trained = detection.train_detector(
            reference, data.public, defense.detector_steps, seed=seed
        )
        return to_arrays(trained, DETECTOR_PREFIX)

    code = code_digest(__name__, without=("scenario", "assembly.data"))
    key = cache.key_of(code, reference.digest, data.public.digest, defense.detector_steps, seed)
    arrays = cache.fetch("pretrained", key, train)
    detector = restore_detector(arrays, data.public.shape[0], reference.device)
    assert detector is not None
    detection.set_threshold(detector, data.public, defense.false_alarms)
    return detector
