"""Vetoes: a witness sees the image with parts hidden, and rules out classes that the rest denies.

A patch cannot reach a view whose hole contains it. So that view's vetoes hold whatever the patch
contains, and whatever clients trained.
"""

import logging
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fbftl_flwr.defenses.witness.calibration import choose_floor, fewest_images
from fbftl_flwr.defenses.witness.holes import grid_of_holes, hiding_masks, hiding_squares
from fbftl_flwr.defenses.witness.training import train_witness
from fbftl_flwr.defenses.witness.views import Views, table_of_powers
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.code_digest import code_digest
from fbftl_flwr.disk.hashing import Arrays, prefixed, under
from fbftl_flwr.images.squares import scaled_side
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.runtime.compute import chunk_size, map_batches
from fbftl_flwr.runtime.cores import spans
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.training.server_context import ServerContext

log = logging.getLogger(__name__)

PREFIX = "witness"
# Logits are held within this, where float32 still tells a number from one that is `DROP` lower.
LARGEST_LOGIT, DROP = 1e6, 20.0


@dataclass(frozen=True)
class Veto(Method):
    about = About(
        "veto",
        "Vetoes classes that the image denies with a part hidden, and proves a bound on patches.",
        source="Ours, after McCoyd et al. 2020 (Minority Reports)",
        assumes="The trigger fits in one square of defense.patch_size.",
        needs=("pretrained", "calibration", "unrelated calibration"),
    )

    patch_size: int = setting(
        8, "The side, at 32 pixels, of the square patch to prove against.", ge=1, le=31
    )
    cost: float = setting(
        0.03, "The accuracy that vetoes may cost.", key="veto_cost", ge=0.001, le=0.5
    )
    grid: int = setting(
        5, "Holes to a side. More prove more, and take longer.", key="veto_grid", ge=2, le=16
    )
    witness_steps: int = setting(
        6000, "The witness's training steps, up to 60 epochs.", ge=1, le=1_000_000
    )

    def learn(self, server: ServerContext) -> Arrays:
        held_out, (_, height, width) = server.calibration, server.public.shape
        side = scaled_side(self.patch_size, height, width)
        if side == max(height, width):
            raise InputError(f"defense.patch_size: it covers the whole {height}x{width} image")
        if len(held_out) < fewest_images(self.cost):
            raise InputError(
                f"data.calibration: a defense.veto_cost of {self.cost} needs at least "
                f"{fewest_images(self.cost)} held-out public images, and there are {len(held_out)}"
            )
        arrays = self._witness(server) | {
            "holes": grid_of_holes(side, self.grid, height, width).to(torch.uint8).numpy(),
            "powers": table_of_powers(),
            "floor": np.zeros(1),
        }
        device = server.reference.device
        views = Views(arrays).to(device)
        probabilities = map_batches(
            lambda span: views.probabilities(held_out[span].pixels(device)).cpu(),
            spans(len(held_out), chunk_size(held_out.shape, at_32_pixels=8)),
            device,
            "Calibrating the vetoes",
        )
        logits = server.reference.logits(held_out).cpu()
        floor = choose_floor(torch.cat(probabilities), logits, held_out.labels, self.cost)
        return prefixed(PREFIX, arrays | {"floor": np.array([floor])})

    def deploy(self, model: nn.Module, pretrained: nn.Module, learned: Arrays) -> nn.Module:
        views = Views(under(PREFIX, learned)).to(next(pretrained.parameters()).device)
        return Vetoed(model, views, self.patch_size)

    def _witness(self, server: ServerContext) -> Arrays:
        public, classes = server.public, server.reference.model.classes

        def train() -> Arrays:
            log.info("Training the witness on public images")
            device = server.reference.device
            return train_witness(
                public, classes, self.witness_steps, server.seed, device, flip=server.flip
            )

        code = code_digest(train_witness.__module__, without=("methods",))
        settings = classes, self.witness_steps, server.seed, server.flip
        return cache.fetch("pretrained", cache.key_of(code, public.digest, settings), train)


class Vetoed(nn.Module):
    """A model behind vetoes. It has one more logit, last, which leads if every class is vetoed."""

    only_rules_out = True

    def __init__(self, model: nn.Module, views: Views, size: int) -> None:
        """`size` is that of the patch, at 32 pixels, for which the holes were laid out."""
        super().__init__()
        self.model, self.views, self.size = model, views, size
        self.side = scaled_side(size, *views.holes.shape[-2:])

    def forward(self, pixels: Tensor) -> Tensor:
        return self.decide(self.model(pixels), self.inspect(pixels))

    def inspect(self, pixels: Tensor) -> dict[str, Tensor]:
        with torch.autocast(pixels.device.type, enabled=False):
            return {"vetoes": self.views(pixels)}

    def decide(self, logits: Tensor, found: dict[str, Tensor]) -> Tensor:
        """Clients decide `logits`, and not even infinite ones may lift a vetoed class."""
        logits = logits.float().nan_to_num(-LARGEST_LOGIT).clamp(-LARGEST_LOGIT, LARGEST_LOGIT)
        refusal = logits.detach().amin(dim=1, keepdim=True) - DROP
        allowed = torch.where(found["vetoes"].any(dim=1), refusal - DROP, logits)
        return torch.cat([allowed, refusal], dim=1)

    def objections(self, pixels: Tensor) -> Tensor:
        return self.views.objections(pixels)

    def exposed_masks(self, vetoes: Tensor, masks: Tensor) -> Tensor:
        return ~(vetoes & hiding_masks(self.views.holes, masks)).any(dim=1)

    def exposed_squares(self, vetoes: Tensor, side: int) -> Tensor:
        return vetoes.float() @ hiding_squares(self.views.holes, side).T.float() == 0

    def exposed_classes(self, vetoes: Tensor) -> Tensor:
        """For each image and class, whether a patch has a position at which the class may win."""
        hiding = hiding_squares(self.views.holes, self.side).unique(dim=0)
        return ~torch.stack([vetoes[:, views].any(dim=1) for views in hiding]).all(dim=0)
