"""What an attacker who owns its client can do to the update, whatever the trigger."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.training.learner import Examples, Learner


@dataclass(frozen=True)
class Tampering(Method):
    """Model replacement (Bagdasaryan et al. 2020) and Neurotoxin (Zhang et al. 2022).

    `scale` multiplies the update; "auto" is what replaces the model in that round. `neurotoxin` is
    the share of coordinates that may move: those where the gradient on the attacker's own clean
    data is smallest.
    """

    about = About(
        "tampering",
        "Scales the update, or moves only coordinates that clean data barely moves.",
        source="Bagdasaryan et al. 2020 (model replacement); Zhang et al. 2022 (Neurotoxin)",
        assumes="Attacker owns its client.",
    )

    scale: float | Literal["auto"] = setting(
        1.0,
        "Multiplies attackers' updates. `auto` is each round's clients / attackers.",
        gt=0,
        le=1e6,
    )
    neurotoxin: float | None = setting(
        None, "Neurotoxin: the share of coordinates that may move, such as 0.95.", gt=0, le=1
    )

    def masks(self, learner: Learner, arrays: Arrays, clean: Examples) -> list[Tensor]:
        if self.neurotoxin is None:
            return []
        sizes = [gradient.abs() for gradient in learner.gradient(arrays, clean)]
        flat = torch.cat([size.flatten() for size in sizes])
        bound = flat.kthvalue(max(1, round(self.neurotoxin * len(flat)))).values
        return [(size <= bound).float() for size in sizes]

    def factor(self, replacing: float) -> float:
        return replacing if self.scale == "auto" else self.scale

    def scaled(
        self, learner: Learner, before: Arrays, after: Arrays, replacing: float = 1.0
    ) -> Arrays:
        """Buffers stay as trained: a scaled variance could turn negative."""
        if (scale := self.factor(replacing)) == 1:
            return after
        return after | {
            name: np.asarray(before[name] + scale * (after[name] - before[name]))
            for name in learner.parameter_names
        }
