"""Training the trigger detector on public images, and setting its threshold."""

import logging

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fbftl_flwr.defenses import patches
from fbftl_flwr.defenses.detector.network import (
    DETECTOR_PREFIX,
    Detector,
    new_detector,
    restore_detector,
)
from fbftl_flwr.defenses.detector.opponent import Opponent
from fbftl_flwr.defenses.detector.settings import FALSE_ALARMS, STEPS
from fbftl_flwr.defenses.plain import PIXELS, Images, Inputs, Model
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.code_digest import code_digest
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples, as_8_bits
from fbftl_flwr.models.transfer import to_arrays
from fbftl_flwr.runtime.compute import chunk_size, map_batches, mixed_precision, threads
from fbftl_flwr.runtime.cores import spans
from fbftl_flwr.runtime.progress import track
from fbftl_flwr.runtime.seeding import derive_rng, derive_seed
from fbftl_flwr.training.server_context import ServerContext
from fbftl_flwr.training.sgd import Sgd

log = logging.getLogger(__name__)

LEARNING_RATE = 0.2
MOST_HELD_OUT = 2000
# A fainter change than this is not counted as tampering.
VISIBLE = 0.025


def learn_detector(server: ServerContext, steps: int, false_alarms: float) -> Arrays:
    """A detector with its threshold set, trained once for every defence and run that wants it."""
    reference, public = server.reference, server.public

    def train() -> Arrays:
        log.info("Training the trigger detector on public images")
        return to_arrays(
            train_detector(reference, public, steps, seed=server.seed), DETECTOR_PREFIX
        )

    if (Detector, steps) not in server.shared:
        code = code_digest(__name__, without=("methods",))
        key = cache.key_of(code, reference.digest, public.digest, steps, server.seed)
        server.shared[Detector, steps] = cache.fetch("pretrained", key, train)
    detector = restore_detector(server.shared[Detector, steps], reference.device)
    set_threshold(detector, public, false_alarms)
    return to_arrays(detector, DETECTOR_PREFIX)


def train_detector(
    reference: Model, public: Images, steps: int = STEPS, *, seed: int = 0, inputs: Inputs = PIXELS
) -> Detector:
    """Learns from noise, small marks, and patches tuned against the model and itself."""
    public = inputs.samples(public)
    reference = inputs.reference(reference, public)
    device, rng = reference.device, derive_rng(seed, "detector")
    seen = public[: len(public) - _held_out(public)].resident(device)
    size = chunk_size(public.shape, at_32_pixels=32)
    opponent = Opponent(reference.fast, seen, size, rng)
    detector = new_detector(public.shape[0], device, derive_seed(seed, "detector weights"))
    optimiser = Sgd(detector, max_norm=1.0, momentum=0.9, decay=1e-4)
    # Its steps are so small that threads would spend them waiting for each other.
    with threads(1), torch.enable_grad():
        for step in track(range(steps), steps, "Training the detector"):
            # A quarter of the opponent's images at a time, since they change little in a step.
            fresh, fresh_masks = (part[step % 4 :: 4] for part in opponent.advance(detector.eval()))
            drawn = torch.from_numpy(rng.integers(len(seen), size=2 * size - len(fresh)))
            clean, hosts = seen[drawn].pixels(device).split(size)
            patched, masks = _tampered(hosts, *opponent.recall(len(hosts)), rng)
            truth = torch.cat([torch.zeros_like(clean[:, :1]), masks, fresh_masks])
            with mixed_precision(device):
                suspicion = detector.train()(as_8_bits(torch.cat([clean, patched, fresh])))
            optimiser.step(_loss(suspicion, truth), LEARNING_RATE * min(1, 2 - 2 * step / steps))
    set_threshold(detector.eval().requires_grad_(False), public, FALSE_ALARMS)
    return detector


def set_threshold(detector: Detector, public: Samples, false_alarms: float) -> None:
    """Flag this share of the public images that `train_detector` left unseen."""
    unseen = public[len(public) - _held_out(public) :]
    detector.threshold += alarm_level(detector, unseen, false_alarms)


def alarm_level(detector: Detector, clean: Samples, share: float) -> float:
    """The alarm that at most this share of the images exceed."""
    return float(alarms(detector, clean).quantile(1 - share, interpolation="higher"))


def alarms(detector: Detector, samples: Samples) -> Tensor:
    """Positive for each image that the detector flags."""
    device = detector.threshold.device
    found = torch.empty(len(samples))

    def look(span: slice) -> None:
        found[span] = detector.alarm(detector(samples[span].pixels(device))).cpu()

    chunks = spans(len(samples), chunk_size(samples.shape, at_32_pixels=64))
    map_batches(look, chunks, device, "Looking for triggers")
    return found


def _held_out(public: Samples) -> int:
    return min(MOST_HELD_OUT, max(1, len(public) // 4))


def _tampered(
    hosts: Tensor, changes: Tensor, masks: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Mostly earlier patches; an eighth each are noise over the image, and small marks."""
    kinds = patches.draw(rng.integers(8, size=len(hosts)), hosts)
    patched = torch.where(kinds == 0, 0.5 + 0.3 * patches.noise_like(hosts, rng), hosts + changes)
    marks, ink = _marks(hosts, rng)
    masks = torch.where(kinds == 1, marks, masks)
    patched = torch.where(masks, torch.where(kinds == 1, ink, patched), hosts).clamp(0, 1)
    visible = (patched - hosts).abs().amax(dim=(1, 2, 3), keepdim=True) > VISIBLE
    return patched, masks & visible


def _marks(hosts: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Small boxes anywhere, partly inked at random in whichever extreme stands out."""
    side, count = hosts.shape[-1], len(hosts)
    extents = rng.integers(3, max(4, side // 4), (2, count, 1, 1, 1))
    offsets = np.arange(side) - rng.integers(side - extents + 1)
    within = (offsets >= 0) & (offsets < extents)
    boxes = torch.from_numpy(within[0].swapaxes(-1, -2) & within[1]).to(hosts.device)
    inked = patches.noise_like(hosts[:, :1], rng) < patches.draw(rng.uniform(-0.3, 2, count), hosts)
    is_dark = ((hosts - 0.5) * boxes).sum(dim=(1, 2, 3), keepdim=True) < 0
    return boxes, torch.where(inked, is_dark.to(hosts), hosts)


def _loss(suspicion: Tensor, truth: Tensor) -> Tensor:
    """On each pixel, for where to blank; and on each image's worst, for whether to."""
    pixels = F.binary_cross_entropy_with_logits(suspicion, truth)
    worst, tampered = suspicion.flatten(1).amax(dim=1), truth.flatten(1).any(dim=1)
    return pixels + 0.2 * F.binary_cross_entropy_with_logits(worst, tampered.float())
