"""The eraser: blank what a detector flags, and let the pre-trained model answer."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fbftl_flwr.defenses.detector.network import Detector, restore_detector
from fbftl_flwr.defenses.detector.settings import FALSE_ALARMS, detector_steps
from fbftl_flwr.defenses.detector.training import learn_detector
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.training.server_context import ServerContext


@dataclass(frozen=True)
class Erase(Method):
    about = About(
        "erase",
        "Blanks what a learned detector flags, and lets the pre-trained model answer.",
        source="Ours",
        assumes="The trigger is local, and clean images look like the public ones.",
        needs=("pretrained",),
    )

    false_alarms: float = setting(
        FALSE_ALARMS, "The share of clean images that the detector flags.", ge=0, le=0.5
    )
    detector_steps: int = detector_steps()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.detector_steps:
            raise InputError("the eraser needs a trained detector; raise defense.detector_steps")

    def learn(self, server: ServerContext) -> Arrays:
        return learn_detector(server, self.detector_steps, self.false_alarms)

    def deploy(self, model: TransferModel, pretrained: TransferModel, learned: Arrays) -> nn.Module:
        return Guarded(model, pretrained, restore_detector(learned, model.device))


class Guarded(nn.Module):
    """A federated model behind a detector. Takes pixels in [0, 1] and returns logits.

    A flagged image is blanked and goes to `trusted`, the pre-trained model: clients could
    otherwise teach the federated one that a blank is the trigger.
    """

    def __init__(self, model: nn.Module, trusted: nn.Module, detector: Detector) -> None:
        super().__init__()
        self.model, self.trusted, self.detector = model, trusted, detector

    def decide(self, logits: Tensor, found: dict[str, Tensor]) -> Tensor:
        return torch.where(found["flagged"][:, None], found["fallback"], logits)

    def forward(self, pixels: Tensor) -> Tensor:
        """No step depends on how many images are flagged, so that this can be exported."""
        seen, flagged = self.detector.screen(pixels)
        model, trusted = self.model, self.trusted
        if (
            isinstance(model, TransferModel)
            and isinstance(trusted, TransferModel)
            and trusted.backbone is model.backbone
        ):
            features = model.backbone(seen)
            logits, fallback = model.head(features), trusted.head(features)
        else:
            logits, fallback = model(seen), trusted(seen)
        return self.decide(logits, {"flagged": flagged, "fallback": fallback})

    def inspect(self, pixels: Tensor) -> dict[str, Tensor]:
        suspicion = self.detector(pixels)
        flagged = self.detector.alarm(suspicion) > 0
        assert isinstance(self.trusted, TransferModel)
        fallback = pixels.new_zeros(len(pixels), self.trusted.classes)
        if flagged.any():
            fallback[flagged] = self._fallback(pixels[flagged], suspicion[flagged])
        return {"flagged": flagged, "fallback": fallback}

    def route(self, pixels: Tensor, *, flagged: bool) -> tuple[Tensor, Tensor, Tensor]:
        suspicion = self.detector(pixels)
        alarm = self.detector.alarm(suspicion)
        if flagged:
            return self._fallback(pixels, suspicion), (1 - alarm).relu(), alarm
        return self.model(pixels), suspicion.flatten(1).logsumexp(dim=1), -alarm

    def cleaned(self, pixels: Tensor) -> Tensor:
        """What the model sees, for the report's gallery."""
        return self.detector.screen(pixels)[0]

    def _fallback(self, pixels: Tensor, suspicion: Tensor) -> Tensor:
        logits: Tensor = self.trusted(self.detector.erase(pixels, suspicion))
        return logits
