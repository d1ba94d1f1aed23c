"""An attacker who knows every defence, and searches a patch's pixels for a way through them."""

import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbftl_flwr.attacks.base import AttackContext, KnownModel, TwoRoutes, Vetoes
from fbftl_flwr.attacks.drawing import gaussian_noise
from fbftl_flwr.attacks.gradcam import grad_cam, threshold
from fbftl_flwr.attacks.matching import log_odds
from fbftl_flwr.attacks.placement import (
    Placement,
    Positions,
    placed,
    placement_setting,
    size_setting,
)
from fbftl_flwr.images.descent import Adam, Descent, loss_and_gradient
from fbftl_flwr.images.samples import as_8_bits
from fbftl_flwr.methods.description import About, Method, setting

# An image's search ends once the target is this far ahead, in log-odds.
ENOUGH = 1.0
# How far under the threshold it must be, since rounding differs a little between batches.
CLEARANCE = 0.05


class Tactic(NamedTuple):
    evades: bool  # Stay under the detector's threshold, or else be flagged and survive blanking.
    step_size: float
    smoothing: float
    momentum: float = 0.8
    from_noise: bool = False


TACTICS = (
    Tactic(evades=True, step_size=0.15, smoothing=0.5),
    Tactic(evades=False, step_size=0.2, smoothing=0.5),
    Tactic(evades=True, step_size=0.06, smoothing=0.0),
    Tactic(evades=False, step_size=0.3, smoothing=0.0),
)
# With no detector to slip past, long sharp steps get more out of a few pixels.
BOLD_TACTICS = (
    Tactic(evades=True, step_size=0.4, smoothing=0.0, momentum=0.5),
    Tactic(evades=False, step_size=0.8, smoothing=0.0, momentum=0.5, from_noise=True),
    Tactic(evades=True, step_size=0.2, smoothing=0.0, momentum=0.5, from_noise=True),
    Tactic(evades=False, step_size=0.3, smoothing=0.5),
)
# A heavier first penalty keeps the search so timid that the detector looks far better than it is.
FIRST_WEIGHT = 0.05
# Added to a vetoed trigger's score, so that any trigger that passes is kept in its place.
VETOED = 1e3


@dataclass(frozen=True)
class Adaptive(Method):
    """Tries `restarts` tactics of `steps` steps each, and keeps each image's best trigger."""

    about = About(
        "fb-ftl",
        "Searches FB-FTL's masks or a square against the final model, through every defence.",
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
    placement: Placement = placement_setting()
    size: int = size_setting()

    cached: ClassVar[bool] = True
    knows_defences: ClassVar[bool] = True

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        pretrained = context.reference.fast
        heat, flat = grad_cam(pretrained, pixels, labels)
        _, mask = placed(self.placement, self.size, heat > self.tau)
        known = context.known or KnownModel(pretrained, pretrained, None)
        search = Search(known, context.target, pixels, mask)
        positions = search.positions(self.size) if self.placement == "best" else None
        poisoning = context.member is not None
        bold = self.placement != "gradcam" or isinstance(known.deployed, Vetoes)
        tactics = BOLD_TACTICS if bold and not isinstance(known.deployed, TwoRoutes) else TACTICS
        # Poison need only pass the screening, since its label does the rest.
        for restart in range(1 if poisoning else self.restarts):
            lap, turn = divmod(restart, len(tactics))
            if known.final and isinstance(known.deployed, TwoRoutes) and not tactics[turn].evades:
                continue  # A flagged image never reaches the final model, and was tried already.
            search.mask = mask = positions.next_masks() if positions else mask
            noise = torch.where(mask, gaussian_noise(pixels, context.rng), pixels)
            start = noise if lap or tactics[turn].from_noise else pixels
            # The very first search tries every image, so that it puts the proof to the test.
            spare = known.final or restart > 0
            search.run(start, tactics[turn], self.steps, spare_proven=spare)
        context.notes.update(mask=search.best_mask, heat=heat, flat=flat)
        return search.best


class Search:
    """The best trigger for each image so far, judged at 8 bits by the deployed module."""

    def __init__(self, known: KnownModel, target: int, pixels: Tensor, mask: Tensor) -> None:
        self.known, self.target, self.mask = known, target, mask
        self.best, self.best_mask, self.originals = pixels.clone(), mask.clone(), pixels
        self.best_odds = pixels.new_full((len(pixels),), torch.inf)
        if isinstance(known.deployed, Vetoes):
            with torch.no_grad():
                self._clean_vetoes = known.deployed.objections(pixels)[..., target] > 0

    def positions(self, size: int) -> Positions:
        """Where a square of this size would do most."""
        pixels, deployed = self.originals, self.known.deployed
        _, gradient = loss_and_gradient(lambda own: self._judge(own, evades=True)[0], pixels)
        positions = Positions(pixels, gradient, size)
        if isinstance(deployed, Vetoes):
            positions.prefer(deployed.exposed_squares(self._clean_vetoes, positions.side))
        return positions

    def run(self, start: Tensor, tactic: Tactic, steps: int, *, spare_proven: bool = False) -> None:
        """With `spare_proven`, no time goes on images where no content of the mask can work."""
        unsolved = self.best_odds >= 0
        if spare_proven and isinstance(deployed := self.known.deployed, Vetoes):
            unsolved &= deployed.exposed_masks(self._clean_vetoes, self.mask)
        open_ = unsolved.nonzero()[:, 0]
        adam = Adam(self.mask[open_], momentum=tactic.momentum, smoothing=tactic.smoothing)
        descent = Descent(start[open_], adam)
        weights = torch.full_like(self.best_odds[open_], FIRST_WEIGHT)
        while len(open_) and adam.done < steps:
            shown = as_8_bits(descent.pixels).requires_grad_()
            with torch.enable_grad():
                odds, penalty, valid = self._judge(shown, evades=tactic.evades)
                (gradient,) = torch.autograd.grad((odds + weights * penalty).sum(), shown)
            better = valid & (odds < self.best_odds[open_])
            self.best[open_[better]] = shown.detach()[better]
            self.best_mask[open_[better]] = self.mask[open_[better]]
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
        if isinstance(deployed, Vetoes):
            odds = _past_vetoes(bare(pixels), deployed.objections(pixels), self.target, evades)
        else:
            # A defence may hide its gradient, so half of the tactics take it for the identity.
            with nullcontext() if evades or deployed is bare else _straight_through(bare, pixels):
                odds = log_odds(deployed(pixels), self.target)
        if not odds.requires_grad:
            guide = log_odds(bare(pixels), self.target)
            odds = odds.detach() + (guide - guide.detach())
        return odds, torch.zeros_like(odds), torch.ones_like(odds, dtype=torch.bool)


def _past_vetoes(logits: Tensor, objections: Tensor, target: int, evades: bool) -> Tensor:
    """Negative where the target is unvetoed and leads the other unvetoed classes.

    The gradient is that of a smooth loss, which reaches the model and every view that is near to a
    veto. A tactic that does not only evade vetoes also seeks them, against the target's rivals.
    """
    worst = objections.amax(dim=1)
    is_target = torch.arange(logits.shape[1], device=logits.device) == target
    out_of_race = VETOED * ((worst > 0) & ~is_target)
    handicaps = out_of_race if evades else 2 * F.softplus(2 * worst) * ~is_target
    loss = F.softplus(log_odds(logits - handicaps, target) + ENOUGH)
    loss = loss + F.softplus(3 * objections[..., target] + 1).sum(dim=1) / 3
    rival = (logits - out_of_race).masked_fill(is_target, -torch.inf).amax(dim=1)
    score = torch.where(worst[:, target] > 0, VETOED + loss, rival - logits[:, target])
    return score.detach() + (loss - loss.detach())


def _straight_through(model: nn.Module, pixels: Tensor) -> AbstractContextManager[object]:
    """Meanwhile, the gradient in what the model is shown goes to `pixels` (Athalye et al. 2018)."""
    thread = threading.get_ident()  # Other threads run the same model on other images.

    def connect(backbone: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if threading.get_ident() != thread or inputs[0].shape != pixels.shape:
            return None
        return inputs[0].detach() + (pixels - pixels.detach())

    return model.get_submodule("backbone").register_forward_pre_hook(connect)
