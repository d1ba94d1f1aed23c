"""Adaptive robust clipping."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fbftl_flwr.aggregators.base import ToldAttackers, Updates
from fbftl_flwr.aggregators.linalg import clip_factors, row_norms
from fbftl_flwr.aggregators.preaggregated import Mixed
from fbftl_flwr.methods.description import About


@dataclass(frozen=True)
class Arc(ToldAttackers):
    """Clip the floor(2f(n - f) / n) longest updates to the next norm (Allouah et al. 2025)."""

    about = About(
        "arc",
        "Clips the longest updates, f to 2f of them, to the next one's norm.",
        source="Allouah et al. 2025",
        assumes="n > 2f.",
    )

    needs_start: ClassVar[bool] = True

    def preaggregate(self, updates: Updates) -> Mixed:
        self.require_enough(updates)
        count, norms = len(updates), row_norms(updates.differences)
        clipped = 2 * self.attackers * (count - self.attackers) // count
        bound = float(np.sort(norms)[-1 - clipped])
        return Mixed.of(updates, np.diag(clip_factors(norms, bound)), norms=norms)
