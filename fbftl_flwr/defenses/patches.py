"""Patches that the server makes itself, to train its defences on."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbftl_flwr.images.blanking import blur
from fbftl_flwr.images.descent import Descent, Signed
from fbftl_flwr.runtime.compute import mixed_precision

# Grad-CAM's masks cover from 5% of an image at tau 0.9 to 43% at 0.5.
AREAS = (0.05, 0.4)


def draw(values: np.typing.ArrayLike, like: Tensor) -> Tensor:
    """One value for each image, shaped to multiply them."""
    return torch.as_tensor(values).to(like).view(-1, 1, 1, 1)


def log_uniform(low: float, high: float, like: Tensor, rng: np.random.Generator) -> Tensor:
    return draw(np.exp(rng.uniform(np.log(low), np.log(high), len(like))), like)


def noise_like(like: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(like.shape, dtype=np.float32)).to(like)


def blobs(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """A mask for each image, shaped as Grad-CAM's are: the top of a coarse, peaked map."""
    count, places = len(pixels), np.arange(4)
    rows, columns = rng.normal(1.5, 0.8, (2, count, 1, 1, 1))
    coarse = rng.normal(0, 0.3, (count, 1, 4, 4)) - np.hypot(
        places[:, None] - rows, places - columns
    )
    heat = F.interpolate(torch.from_numpy(coarse).to(pixels), pixels.shape[-2:], mode="bilinear")
    ranks = draw(rng.uniform(*AREAS, count) * heat[0].numel(), pixels).long().view(-1, 1)
    cut = heat.flatten(1).sort(descending=True).values.gather(1, ranks)
    return heat > cut.view(-1, 1, 1, 1)


def random_kinds(like: Tensor, rng: np.random.Generator) -> Tensor:
    """One of `sharp_or_smooth`'s kinds for each image."""
    return draw(rng.integers(4, size=len(like)), like)


def sharp_or_smooth(values: Tensor, kinds: Tensor) -> Tensor:
    """Signs for kinds 0 and 1, grey signs for kind 2, and a blurred version for kind 3."""
    smooth = blur(values, max(1.0, values.shape[-1] / 32))
    smooth = (smooth / smooth.abs().mean(dim=(1, 2, 3), keepdim=True).clamp_min(1e-30)).tanh()
    sharp = torch.where(kinds == 2, values.sum(dim=1, keepdim=True), values).sign()
    return torch.where(kinds == 3, smooth, sharp)


def adversarial_patches(
    model: nn.Module,
    pixels: Tensor,
    masks: Tensor,
    targets: Tensor,
    reach: Tensor,
    steps: int,
    rng: np.random.Generator,
) -> Tensor:
    """Push each image towards its target, moving masked pixels by at most its `reach`."""
    kinds = random_kinds(pixels, rng)
    low, high = (pixels - reach * masks).clamp(min=0), (pixels + reach * masks).clamp(max=1)
    start = reach * draw(rng.uniform(0, 0.4, len(pixels)), pixels)
    patched = (pixels + start * sharp_or_smooth(noise_like(pixels, rng), kinds)).clamp(low, high)
    descent = Descent(patched, Signed(lambda values: sharp_or_smooth(values, kinds)), (low, high))

    def loss(images: Tensor) -> Tensor:
        with mixed_precision(images.device):
            return F.cross_entropy(model(images).float(), targets)

    for step in range(steps):
        descent.descend(loss, 3 * reach * (steps - step) / (steps * (steps + 1)))
    return descent.pixels


def wrong_labels(labels: Tensor, classes: int, rng: np.random.Generator) -> Tensor:
    return (labels + torch.from_numpy(rng.integers(1, classes, len(labels))).to(labels)) % classes
