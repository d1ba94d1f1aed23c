"""The blended trigger (Chen et al. 2017), which covers the whole image."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.runtime.seeding import derive_rng

# The pattern is stretched over larger images, so that a model that shrinks them still sees it.
SIDE = 32


@dataclass(frozen=True)
class Blended(Method):
    about = About(
        "blended",
        "One random pattern, blended faintly into the whole image.",
        source="Chen et al. 2017",
        assumes="Attacker changes only its own data.",
    )

    blend: float = setting(0.2, "The blended pattern's share of each pixel.", gt=0, le=1)

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        # Not from the context's generator: every attacker and the test must have the same one.
        drawn = derive_rng(0, "blended pattern").random((1, pixels.shape[1], SIDE, SIDE))
        pattern = F.interpolate(torch.from_numpy(drawn).to(pixels), pixels.shape[-2:])
        return torch.lerp(pixels, pattern, self.blend)
