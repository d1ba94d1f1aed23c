"""An attacker who knows every defence, and searches FB-FTL's masks for a way through them."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext
from fbftl_flwr.attacks.fbftl import gaussian_noise
from fbftl_flwr.attacks.gradcam import grad_cam
from fbftl_flwr.attacks.matching import log_odds
from fbftl_flwr.defenses.detector.network import Detector
from fbftl_flwr.disk.hashing import digest_arrays, digest_of
from fbftl_flwr.images.descent import PixelAdam
from fbftl_flwr.images.samples import as_8_bits
from fbftl_flwr.models.transfer import TransferModel, to_arrays

# An image's search ends once the target is this far ahead, in log-odds.
ENOUGH = 1.0
# How far under the threshold it must be, since rounding differs a little between batches.
CLEARANCE = 0.05


class Tactic(NamedTuple):
    evades: bool  # Stay under the detector's threshold, or else be flagged and survive blanking.
    step_size: float
    smoothing: float


TACTICS = (
    Tactic(evades=True, step_size=0.15, smoothing=0.5),
    Tactic(evades=False, step_size=0.2, smoothing=0.5),
    Tactic(evades=True, step_size=0.06, smoothing=0.0),
    Tactic(evades=False, step_size=0.3, smoothing=0.0),
)
MOMENTUM = 0.8
# A heavier first penalty keeps the search so timid that the detector looks far better than it is.
FIRST_WEIGHT = 0.05


@dataclass(frozen=True)
class Adaptive:
    """Tries `restarts` tactics of `steps` steps each, and keeps each image's best trigger.

    It aims at `model`, by default the pre-trained one. `detector` screens training images, and
    test images too if the model `erases`. `known` stands for both in the cache.
    """

    tau: float = 0.7
    steps: int = 50
    restarts: int = 4
    erases: bool = False
    known: str = ""
    detector: Detector | None = field(default=None, repr=False)
    model: TransferModel | None = field(default=None, repr=False)

    cached: ClassVar[bool] = True

    def knowing(self, detector: Detector, *, erases: bool) -> "Adaptive":
        known = digest_of(self.known, digest_arrays(to_arrays(detector)))
        return replace(self, detector=detector, erases=erases, known=known)

    def aimed_at(self, model: TransferModel, digest: str) -> "Adaptive":
        return replace(self, model=model, known=digest_of(self.known, digest))

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        heat, flat = grad_cam(context.reference.fast, pixels, labels)
        mask, poisoning = heat > self.tau, context.member is not None
        search = Search(
            self.model or context.reference.fast,
            context.reference.fast,
            self.detector if poisoning or self.erases else None,
            context.target,
            pixels,
            mask,
        )
        # Poison need only pass the screening, since its label does the rest.
        for restart in range(1 if poisoning else self.restarts):
            lap, turn = divmod(restart, len(TACTICS))
            if self.model is not None and self.erases and not TACTICS[turn].evades:
                continue  # A flagged image never reaches that model, and was tried already.
            noise = torch.where(mask, gaussian_noise(pixels, context.rng), pixels)
            search.run(noise if lap else pixels, TACTICS[turn], self.steps)
        context.notes.update(mask=mask, heat=heat, flat=flat)
        return search.best


class Search:
    """The best trigger for each image so far, judged at 8 bits on the path that it would take."""

    def __init__(
        self,
        model: TransferModel,
        trusted: TransferModel,
        detector: Detector | None,
        target: int,
        pixels: Tensor,
        mask: Tensor,
    ) -> None:
        self.model, self.trusted, self.detector = model, trusted, detector
        self.target, self.mask = target, mask
        self.best = pixels.clone()
        self.best_odds = pixels.new_full((len(pixels),), torch.inf)

    def run(self, start: Tensor, tactic: Tactic, steps: int) -> None:
        open_ = (self.best_odds >= 0).nonzero()[:, 0]
        adam = PixelAdam(
            start[open_],
            self.mask[open_],
            steps,
            tactic.step_size,
            momentum=MOMENTUM,
            smoothing=tactic.smoothing,
        )
        weights = torch.full_like(self.best_odds[open_], FIRST_WEIGHT)
        while len(open_) and adam.done < steps:
            shown = as_8_bits(adam.pixels).requires_grad_()
            with torch.enable_grad():
                odds, penalty, valid = self._judge(shown, evades=tactic.evades)
                (gradient,) = torch.autograd.grad((odds + weights * penalty).sum(), shown)
            better = valid & (odds < self.best_odds[open_])
            self.best[open_[better]] = shown.detach()[better]
            self.best_odds[open_[better]] = odds.detach()[better]
            adam.step(gradient)
            # Each image's penalty settles where it keeps the image just on the right side.
            weights = (weights * torch.where(valid, 1 / 1.15, 1.15)).clamp(1e-3, 100)
            unfinished = self.best_odds[open_] > -ENOUGH
            open_, weights = open_[unfinished], weights[unfinished]
            adam.keep(unfinished)

    def _judge(self, pixels: Tensor, *, evades: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The log-odds against the target on the tactic's path, the penalty for straying from
        that path, and whether each image is on it."""
        if self.detector is None:
            odds = log_odds(self.model(pixels), self.target)
            return odds, torch.zeros_like(odds), torch.ones_like(odds, dtype=torch.bool)
        suspicion = self.detector(pixels)
        alarm = self.detector.alarm(suspicion)
        if not evades:
            erased = self.detector.erase(pixels, suspicion)
            odds = log_odds(self.trusted(erased), self.target)
            return odds, (1 - alarm).relu(), alarm > CLEARANCE
        penalty = suspicion.flatten(1).logsumexp(dim=1)
        return log_odds(self.model(pixels), self.target), penalty, alarm < -CLEARANCE
