"""Each model's answer for each scored image, so that two models can be compared image by image."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.disk.hashing import Arrays, prefixed, under


@dataclass(frozen=True, eq=False)
class Answers:
    """`wanted` is the class that counts as a hit: the true one, or the attacker's target."""

    ids: NDArray[Any]  # Positions in the data set, which tell the images that two runs share.
    wanted: NDArray[Any]
    attacked: NDArray[Any]
    no_attackers: NDArray[Any]
    pretrained: NDArray[Any]

    def hits(self, model: str) -> NDArray[np.bool_]:
        hit: NDArray[np.bool_] = getattr(self, model) == self.wanted
        return hit


@dataclass(frozen=True, eq=False)
class Outcomes:
    test: Answers
    triggered: Answers | None

    def to_arrays(self) -> Arrays:
        triggered = vars(self.triggered) if self.triggered else {}
        return prefixed("test", vars(self.test)) | prefixed("triggered", triggered)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Outcomes":
        triggered = under("triggered", arrays)
        return cls(Answers(**under("test", arrays)), Answers(**triggered) if triggered else None)
