"""What the server tells a client about its data, which never includes an image."""

import hashlib
import json
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.assembly.data import FederationData
from fbftl_flwr.disk.files import text_to_array
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.scenario.choices import DATA_SETS
from fbftl_flwr.scenario.schema import MAX_SIDE, Scenario
from fbftl_flwr.texts.packing import TEXT_BYTES


@dataclass(frozen=True, eq=False)
class DataOutline:
    classes: tuple[str, ...]
    shape: tuple[int, ...]
    source_digest: str
    split_digest: str
    sends_images: bool  # Whether a client with its own data may have the public sample.
    test_digests: NDArray[np.uint64]

    @classmethod
    def of(cls, scenario: Scenario, data: FederationData) -> "DataOutline":
        # The "public" share of any other source is as private as the rest of it.
        sends_images = bool(scenario.data.public) or scenario.data.source in DATA_SETS
        return cls(
            *(data.classes, data.test.shape, data.source_digest, data.split_digest, sends_images),
            np.unique(_salted(data.test_hashes, data.split_digest)),
        )

    def digests(self, hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Images' hashes in the form that `test_digests` has."""
        return _salted(hashes, self.split_digest)

    def to_arrays(self) -> Arrays:
        about = [self.classes, self.shape, self.source_digest, self.split_digest, self.sends_images]
        return {"about": text_to_array(about), "test_digests": self.test_digests}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "DataOutline":
        classes, shape, source, split, sends_images = json.loads(arrays["about"].tobytes())
        if max(shape) > MAX_SIDE and shape != [TEXT_BYTES]:
            raise ValueError("the server's images are too large")
        return cls(
            tuple(classes), tuple(shape), source, split, sends_images, arrays["test_digests"]
        )


def _salted(hashes: NDArray[np.uint64], salt: str) -> NDArray[np.uint64]:
    """With the salt, the same image cannot be recognised from one federation to another."""
    digests = (hashlib.sha256(f"{salt}/{value}".encode()).digest()[:8] for value in hashes.tolist())
    return np.frombuffer(b"".join(digests), "<u8")
