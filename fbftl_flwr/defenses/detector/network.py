"""The network that finds triggers, and blanks them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.blanking import blank, blur
from fbftl_flwr.models.transfer import load_arrays
from fbftl_flwr.runtime.compute import seeded_torch

DETECTOR_PREFIX = "detector."

WIDTH = 32
# Triggers show in fine detail, which is about this many times fainter than the image.
DETAIL_GAIN = 8.0
# Once an image is flagged, doubtful pixels go too: those with log-odds above this, and all within
# a tenth of the side of them.
BLANK_ABOVE, MARGIN = -1.0, 0.1


class Detector(nn.Module):
    """Gives each pixel the log-odds that it was tampered with; `threshold` flags whole images."""

    threshold: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, stride, dilation in (
            (2 * channels, WIDTH // 2, 1, 1),
            (WIDTH // 2, WIDTH, 2, 1),
            (WIDTH, WIDTH, 1, 1),
            (WIDTH, WIDTH, 1, 2),
        ):
            conv = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
            layers += [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        self.network = nn.Sequential(*layers, nn.Conv2d(WIDTH, 1, 1))
        self.register_buffer("threshold", torch.zeros(()))

    def forward(self, pixels: Tensor) -> Tensor:
        detail = pixels - blur(pixels, 1.0)
        inputs = torch.cat([pixels - 0.5, DETAIL_GAIN * detail], dim=1)
        coarse = self.network(inputs.contiguous(memory_format=torch.channels_last)).float()
        return F.interpolate(coarse, pixels.shape[-2:], mode="bilinear")

    def alarm(self, suspicion: Tensor) -> Tensor:
        """How far each image's most suspect pixel is above the threshold; flagged if positive."""
        return suspicion.flatten(1).amax(dim=1) - self.threshold

    def screen(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The images with the flagged ones erased, and which those are."""
        suspicion = self(pixels)
        flagged = self.alarm(suspicion) > 0
        return torch.where(
            flagged.view(-1, 1, 1, 1), self.erase(pixels, suspicion), pixels
        ), flagged

    def erase(self, pixels: Tensor, suspicion: Tensor) -> Tensor:
        """Blank the suspect pixels and their neighbours. The gradient is that of a soft edge,
        so that an audit cannot mistake a missing gradient for a defence."""
        excess, reach = (
            suspicion - self.threshold.clamp(max=BLANK_ABOVE),
            round(MARGIN * pixels.shape[-1]),
        )
        excess = F.max_pool2d(excess, (2 * reach + 1, 1), 1, (reach, 0))
        excess = F.max_pool2d(excess, (1, 2 * reach + 1), 1, (0, reach))
        soft = excess.sigmoid()
        return blank(pixels, (excess > 0) + (soft - soft.detach()))


def restore_detector(arrays: Arrays, device: torch.device) -> Detector:
    detector = new_detector(arrays[f"{DETECTOR_PREFIX}network.0.weight"].shape[1] // 2, device)
    load_arrays(detector, arrays, DETECTOR_PREFIX)
    return detector.eval().requires_grad_(False)


def new_detector(channels: int, device: torch.device, seed: int = 0) -> Detector:
    with seeded_torch(seed):
        detector = Detector(channels)
    detector.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return detector
