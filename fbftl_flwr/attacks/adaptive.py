"""An attacker who knows every defence, and searches FB-FTL's masks for a way through them."""

import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fbftl_flwr.attacks.base import AttackContext, KnownModel, TwoRoutes
from fbftl_flwr.attacks.drawing import gaussian_noise
from fbftl_flwr.attacks.gradcam import grad_cam, threshold
from fbftl_flwr.attacks.matching import log_odds
from fbftl_flwr.images.descent import Adam, Descent
from fbftl_flwr.images.samples import as_8_bits
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.models.transfer import TransferModel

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
class Adaptive(Method):
    """Tries `restarts` tactics of `steps` steps each, and keeps each image's best trigger."""

    about = About(
        "fb-ftl",
        "Searches FB-FTL's masks against the final model, through every defence.",
        source="Ours",
        assumes="Attacker has the final model and every defence's weights.",
        needs=("pretrained",),
        switch="attack.adaptive",
    )

    tau: float = threshold()
    steps: int = setting(
        50, "The adaptive attacker's steps in a restart.", key="adaptive_steps", ge=1, le=100_000
    )
    restarts: int = setting(4, "Its restarts, which take turns among four tactics.", ge=1, le=1000)

    cached: ClassVar[bool] = True
    knows_defences: ClassVar[bool] = True

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        pretrained = context.reference.fast
        heat, flat = grad_cam(pretrained, pixels, labels)
        mask, poisoning = heat > self.tau, context.member is not None
        known = context.known or KnownModel(pretrained, pretrained, None)
        search = Search(known, context.target, pixels, mask)
        # Poison need only pass the screening, since its label does the rest.
        for restart in range(1 if poisoning else self.restarts):
            lap, turn = divmod(restart, len(TACTICS))
            if known.final and isinstance(known.deployed, TwoRoutes) and not TACTICS[turn].evades:
                continue  # A flagged image never reaches the final model, and was tried already.
            noise = torch.where(mask, gaussian_noise(pixels, context.rng), pixels)
            search.run(noise if lap else pixels, TACTICS[turn], self.steps)
        context.notes.update(mask=mask, heat=heat, flat=flat)
        return search.best


class Search:
    """The best trigger for each image so far, judged at 8 bits by the deployed module."""

    def __init__(self, known: KnownModel, target: int, pixels: Tensor, mask: Tensor) -> None:
        self.known, self.target, self.mask = known, target, mask
        self.best = pixels.clone()
        self.best_odds = pixels.new_full((len(pixels),), torch.inf)

    def run(self, start: Tensor, tactic: Tactic, steps: int) -> None:
        open_ = (self.best_odds >= 0).nonzero()[:, 0]
        adam = Adam(self.mask[open_], momentum=MOMENTUM, smoothing=tactic.smoothing)
        descent = Descent(start[open_], adam)
        weights = torch.full_like(self.best_odds[open_], FIRST_WEIGHT)
        while len(open_) and adam.done < steps:
            shown = as_8_bits(descent.pixels).requires_grad_()
            with torch.enable_grad():
                odds, penalty, valid = self._judge(shown, evades=tactic.evades)
                (gradient,) = torch.autograd.grad((odds + weights * penalty).sum(), shown)
            better = valid & (odds < self.best_odds[open_])
            self.best[open_[better]] = shown.detach()[better]
            self.best_odds[open_[better]] = odds.detach()[better]
            descent.step(gradient, tactic.step_size * (1 - adam.done / steps))
            # Each image's penalty settles where it keeps the image just on the right side.
            weights = (weights * torch.where(valid, 1 / 1.15, 1.15)).clamp(1e-3, 100)
            unfinished = self.best_odds[open_] > -ENOUGH
            open_, weights = open_[unfinished], weights[unfinished]
            descent.pixels = descent.pixels[unfinished]
            adam.keep(unfinished)

    def _judge(self, pixels: Tensor, *, evades: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The log-odds against the target on the tactic's route, the penalty for straying from
        that route, and whether each image is on it."""
        bare, deployed = self.known.bare, self.known.deployed
        if isinstance(deployed, TwoRoutes):
            logits, penalty, margin = deployed.route(pixels, flagged=not evades)
            return log_odds(logits, self.target), penalty, margin > CLEARANCE
        # A defence may hide its gradient, so half of the tactics take it for the identity.
        with nullcontext() if evades or deployed is bare else _straight_through(bare, pixels):
            odds = log_odds(deployed(pixels), self.target)
        if not odds.requires_grad:
            guide = log_odds(bare(pixels), self.target)
            odds = odds.detach() + (guide - guide.detach())
        return odds, torch.zeros_like(odds), torch.ones_like(odds, dtype=torch.bool)


def _straight_through(model: TransferModel, pixels: Tensor) -> AbstractContextManager[object]:
    """Meanwhile, the gradient in what the model is shown goes to `pixels` (Athalye et al. 2018)."""
    thread = threading.get_ident()  # Other threads run the same model on other images.

    def connect(backbone: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if threading.get_ident() != thread or inputs[0].shape != pixels.shape:
            return None
        return inputs[0].detach() + (pixels - pixels.detach())

    return model.backbone.register_forward_pre_hook(connect)
