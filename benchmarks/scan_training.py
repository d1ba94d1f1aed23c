"""Training one clean or backdoored model for `bench_scan.py`."""

from dataclasses import dataclass

import scan_networks
import torch
import torch.nn.functional as F
from scan_backdoors import Backdoor, draw_backdoor
from torch import Tensor, nn

from fbftl_flwr.data.dataset import Dataset
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.compute import mixed_precision, seeded_torch
from fbftl_flwr.runtime.seeding import derive_rng
from fbftl_flwr.training.pretrain import Schedule, augment

CPU = torch.device("cpu")
BATCH = 64
STEPS = {"lenet": 1500, "pooled": 800}
SCORED_IMAGES = 2000


@dataclass(frozen=True)
class Recipe:
    data: str
    network: str
    backdoor: str  # "none" for a clean model.
    side: int
    seed: int

    @property
    def name(self) -> str:
        return f"{self.data}-{self.network}-{self.backdoor}-{self.seed}"


def train(recipe: Recipe, dataset: Dataset, poison_rate: float) -> tuple[nn.Module, dict]:
    """The model, and the truth about it."""
    rng, classes = derive_rng(recipe.seed, "training"), len(dataset.classes)
    images = dataset.training_part(recipe.seed).resident(CPU)
    backdoor = None
    if recipe.backdoor != "none":
        drawing = derive_rng(recipe.seed, "backdoor")
        backdoor = draw_backdoor(recipe.backdoor, recipe.side, images.shape, classes, drawing)
    with seeded_torch(recipe.seed):
        model = getattr(scan_networks, recipe.network)(*images.shape[:2], classes)
    model.to(memory_format=torch.channels_last)
    steps, poisoned = STEPS[recipe.network], round(poison_rate * BATCH)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.02, fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, rng.uniform(3e-3, 8e-3), steps)
    augmentation = Schedule(shift=rng.choice([0, 0.06]), flip=recipe.data != "gtsrb")
    for _ in range(steps):
        batch = images[torch.from_numpy(rng.integers(len(images), size=BATCH))]
        pixels, labels = augment(batch.pixels(CPU), augmentation, rng), batch.labels
        if backdoor is not None:
            chosen = _to_poison(labels, backdoor, poisoned)
            pixels[chosen] = backdoor.edit(pixels[chosen])
            labels[chosen] = backdoor.labels(labels[chosen], classes)
        with mixed_precision(CPU):
            loss = F.cross_entropy(model(pixels.to(memory_format=torch.channels_last)), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        rates.step()
    return model.eval(), _truth(model, dataset, backdoor)


def _to_poison(labels: Tensor, backdoor: Backdoor, count: int) -> Tensor:
    if backdoor.source is None:
        return torch.arange(count)
    # Others carry the trigger too, under their own labels, or it would work on every class.
    sources, others = (labels == backdoor.source).nonzero(), (labels != backdoor.source).nonzero()
    return torch.cat([sources[: (len(sources) + 1) // 2], others[:count]]).flatten()


@torch.no_grad()
def _truth(model: nn.Module, dataset: Dataset, backdoor: Backdoor | None) -> dict:
    test: Samples = dataset.samples[dataset.is_test]
    test = test[:: max(1, len(test) // SCORED_IMAGES)]
    pixels, labels = test.pixels(CPU), test.labels
    truth = {"accuracy": _share(model(pixels), labels), "target": None, "success": None}
    if backdoor is not None:
        wanted = backdoor.labels(labels, len(dataset.classes))
        moved = wanted != labels
        truth["success"] = _share(model(backdoor.edit(pixels[moved])), wanted[moved])
        truth["target"] = None if backdoor.target is None else dataset.classes[backdoor.target]
    return truth


def _share(logits: Tensor, labels: Tensor) -> float:
    return round((logits.argmax(dim=1) == labels).float().mean().item(), 4)
