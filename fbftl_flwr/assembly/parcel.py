"""What the server sends once beside the pre-trained model."""

import json
from dataclasses import dataclass

import torch

from fbftl_flwr.assembly.data import FederationData
from fbftl_flwr.files import text_to_array
from fbftl_flwr.hashing import Arrays, prefixed, under
from fbftl_flwr.samples import Samples
from fbftl_flwr.scenario.schema import MAX_SIDE, Scenario
from fbftl_flwr.training.reference import Reference
from fbftl_flwr.wire.protocol import EXTRA_PREFIX


@dataclass(frozen=True, eq=False)
class Briefing:
    """With this, a client that has its own data needs no copy of the server's."""

    classes: tuple[str, ...]
    source_digest: str
    public: Samples
    screening: Arrays

    @classmethod
    def of(
        cls, scenario: Scenario, data: FederationData, reference: Reference, screening: Arrays
    ) -> "Briefing":
        return cls(data.classes, data.source_digest, reference.public, screening)

    def to_arrays(self) -> Arrays:
        return {
            "about": text_to_array([self.classes, self.source_digest]),
            "images": self.public.images.numpy(),
            "labels": self.public.labels.numpy(),
            **prefixed("screening", self.screening),
        }

    @classmethod
    def from_parcel(cls, arrays: Arrays) -> "Briefing":
        classes, source_digest = json.loads(arrays[f"{EXTRA_PREFIX}about"].tobytes())
        images, labels = (torch.tensor(arrays[EXTRA_PREFIX + n]) for n in ("images", "labels"))
        if max(images.shape[1:]) > MAX_SIDE:
            raise ValueError("the server's images are too large")
        return cls(
            tuple(classes),
            source_digest,
            Samples.of(images, labels),
            under(f"{EXTRA_PREFIX}screening", arrays),
        )
