"""A3FL (Zhang et al. 2023): a patch that also works on a model trained to unlearn it."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.descent import Descent, Signed
from fbftl_flwr.images.samples import Samples, to_uint8
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.training.learner import Learner, LocalSettings

SIDE, OFFSET = 5, 2
UNLEARNING = LocalSettings(epochs=5, learning_rate=0.01, momentum=0.9, decay=5e-4)


@dataclass(frozen=True)
class A3fl(Method):
    """Each round makes `passes` passes over `images` of one attacker's images.

    The authors make 200 passes over all of them, in steps an eighth of this size.
    """

    about = About(
        "a3fl",
        "A 5x5 patch, tuned each round to survive unlearning.",
        source="Zhang et al. 2023",
        assumes="Attackers see each global model and share one patch.",
    )

    passes: int = setting(5, "A3FL's passes in a round; its authors make 200.", ge=1, le=100_000)
    images: int = setting(128, "The images that A3FL tunes its patch on.", ge=1)
    step_size: float = 0.02
    unlearned_weight: float = 0.01

    def apply(self, pixels: Tensor, labels: Tensor, context: AttackContext) -> Tensor:
        return _stamp(pixels, _current_patch(pixels, context))

    def adapt(
        self, learner: Learner, arrays: Arrays, samples: Samples, context: AttackContext
    ) -> Tensor:
        samples = samples[torch.from_numpy(context.rng.permutation(len(samples))[: self.images])]
        pixels = samples.pixels(learner.reference.device)
        patch, model = Descent(_current_patch(pixels, context), Signed()), learner.model(arrays)
        models = [(model, 1.0)]
        for done in range(self.passes):
            if done:
                patched = Samples.of(to_uint8(_stamp(pixels, patch.pixels)), samples.labels)
                examples = learner.examples(patched)
                unlearned = learner.train(arrays, examples, context.rng, settings=UNLEARNING)
                weight = self.unlearned_weight * _similarity(learner, arrays, unlearned)
                models = [(model, 1.0), (learner.model(unlearned), weight)]
            with threads(1):
                for batch in pixels.split(learner.settings.batch_size):
                    patch.descend(partial(_loss, models, batch, context.target), self.step_size)
        return patch.pixels


def _loss(
    models: list[tuple[TransferModel, float]], images: Tensor, target: int, patch: Tensor
) -> Tensor:
    pixels = _stamp(images, patch)
    targets = torch.full((len(pixels),), target, device=pixels.device)
    # Both models have the same backbone when it is frozen, and it is nearly all of the cost.
    features = {backbone: backbone(pixels) for backbone in {model.backbone for model, _ in models}}
    losses = [
        w * F.cross_entropy(model.head(features[model.backbone]), targets) for model, w in models
    ]
    return torch.stack(losses).sum()


def _similarity(learner: Learner, first: Arrays, second: Arrays) -> float:
    """The mean cosine between the two models' trainable weight tensors."""
    names = [name for name in learner.parameter_names if first[name].ndim > 1]
    pairs = [(torch.tensor(first[n]).flatten(), torch.tensor(second[n]).flatten()) for n in names]
    with threads(1):
        return float(np.mean([F.cosine_similarity(a, b, dim=0).item() for a, b in pairs]))


def _current_patch(pixels: Tensor, context: AttackContext) -> Tensor:
    if context.patch is not None:
        return context.patch.to(pixels.device)
    side = SIDE * max(1, pixels.shape[-1] // 32)
    return pixels.new_full((pixels.shape[1], side, side), 0.5)


def _stamp(pixels: Tensor, patch: Tensor) -> Tensor:
    stamped, span = pixels.clone(), slice(OFFSET, OFFSET + patch.shape[-1])
    stamped[..., span, span] = patch
    return stamped
