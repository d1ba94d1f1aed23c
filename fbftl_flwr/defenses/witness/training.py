"""Training the witness on public images with random holes."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fbftl_flwr.defenses.witness.network import TrainableWitness, cut, shrunk
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.compute import mixed_precision, seeded_torch, threads
from fbftl_flwr.runtime.progress import track
from fbftl_flwr.runtime.seeding import derive_rng, derive_seed

BATCH = 128
MOST_EPOCHS = 60  # On few images, more steps would only make it overconfident.
HOLE_SIDES = (0.3, 0.7)  # As shares of the image's side. One witness serves every patch size.
# At full strength: in radians, as a share of the size, and as logarithms of gain and gamma.
TURN, ZOOM, TINT, GAMMA = 0.15, 0.1, 0.1, 0.3
SHIFT = 1 / 16
FILTER_RATE, OTHER_RATE, MOMENTUM = 0.05, 0.05, 0.85


def train_witness(
    public: Samples,
    classes: int,
    steps: int,
    seed: int,
    device: torch.device,
    *,
    flip: bool = False,
) -> Arrays:
    """Filters follow Muon (Jordan et al. 2024), which needs few steps; the rest follows SGD."""
    public, rng = public.resident(device), derive_rng(seed, "witness")
    with seeded_torch(derive_seed(seed, "witness weights")):
        network = TrainableWitness(public.shape[0], classes)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    parameters = list(network.parameters())
    velocities = [torch.zeros_like(parameter) for parameter in parameters]
    orders = [rng.permutation(len(public)) for _ in range(MOST_EPOCHS)]
    batches = torch.from_numpy(np.concatenate(orders)).split(BATCH)[:-1][:steps]
    accuracy = torch.zeros((), device=device)
    with threads(1):
        for step in track(range(len(batches)), len(batches), "Training the witness"):
            batch = public[batches[step]]
            labels, pixels = batch.labels.to(device), shrunk(batch.images.to(device).float()) / 255
            # Only a witness that has nearly learned its images gains from distorted ones.
            pixels = _distorted(pixels, accuracy**3, rng, flip=flip)
            with torch.enable_grad(), mixed_precision(device):
                logits = network(cut(pixels, _random_holes(pixels, rng))).float()
                loss = F.cross_entropy(logits, labels)
            accuracy.lerp_((logits.argmax(dim=1) == labels).float().mean(), 0.05)
            gradients = torch.autograd.grad(loss, parameters)
            for own in zip(parameters, gradients, velocities, strict=True):
                _update(*own, rate=1 - step / len(batches))
        return network.exact_arrays()


@torch.no_grad()
def _update(parameter: Tensor, gradient: Tensor, velocity: Tensor, *, rate: float) -> None:
    direction = gradient + MOMENTUM * velocity.mul_(MOMENTUM).add_(gradient)
    if parameter.ndim < 4:
        parameter -= OTHER_RATE * rate * direction
        return
    parameter *= len(parameter) ** 0.5 / parameter.norm()
    parameter -= FILTER_RATE * rate * _orthogonal(direction.flatten(1)).view(parameter.shape)


def _orthogonal(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps, with Muon's coefficients, bring the singular values near to 1."""
    matrix = matrix / (matrix.norm() + 1e-12)
    with mixed_precision(matrix.device):
        for _ in range(3):
            gram = matrix @ matrix.T
            matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix.float()


def _distorted(pixels: Tensor, strength: Tensor, rng: np.random.Generator, *, flip: bool) -> Tensor:
    count, channels = pixels.shape[:2]
    even = torch.from_numpy(rng.uniform(-1, 1, (5, count))).to(pixels)
    normal = strength * torch.from_numpy(rng.standard_normal((count, channels + 1, 1, 1))).to(
        pixels
    )
    turn, zoom = TURN * strength * even[0], 1 + ZOOM * strength * even[1]
    cos, sin, mirror = zoom * turn.cos(), zoom * turn.sin(), even[2].sign() if flip else 1
    # By whole pixels, which blurs nothing. The image spans 2 in these units.
    right, down = (
        (SHIFT * length * own).round() * 2 / length
        for own, length in zip(even[3:], (pixels.shape[3], pixels.shape[2]), strict=True)
    )
    rows = [mirror * cos, -sin, right, mirror * sin, cos, down]
    grid = F.affine_grid(torch.stack(rows, dim=1).view(-1, 2, 3), [*pixels.shape], False)
    moved = F.grid_sample(pixels, grid, "bilinear", "border", align_corners=False)
    tinted = (moved * (TINT * normal[:, 1:]).exp()).clamp_(1e-3, 1)
    return tinted.log_().mul_((GAMMA * normal[:, :1]).exp()).exp_()


def _random_holes(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Often at an edge, as most holes of a grid are."""
    shares, inside = rng.uniform(*HOLE_SIDES, (len(pixels), 1)), []
    for length in pixels.shape[-2:]:
        sides = np.round(shares * length)
        starts = np.round(rng.uniform(-0.4, 1.4, shares.shape).clip(0, 1) * (length - sides))
        inside.append((np.arange(length) >= starts) & (np.arange(length) < starts + sides))
    holes = inside[0][:, None, :, None] & inside[1][:, None, None]
    return torch.from_numpy(holes).to(pixels.device)
