"""RG-FedAvg's filter."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset

from fbftl_flwr.defenses.plain import PIXELS, Images, Inputs, Model
from fbftl_flwr.methods.description import About, Method, setting


@dataclass(frozen=True)
class ConfidenceFilter(Method):
    """RG-FedAvg (Park et al.): drop a sample whose label the pre-trained model contradicts
    with a softmax probability above `threshold`."""

    about = About(
        "confidence",
        "Drops samples that the pre-trained model confidently contradicts.",
        source="Park et al. (RG-FedAvg)",
        assumes="Only the data is poisoned (attack.owns=data); an attacker's own client skips it.",
        needs=("pretrained",),
    )

    threshold: float = setting(0.6, "RG-FedAvg's threshold.", key="confidence", ge=0, le=1)

    def keep(self, samples: Images, reference: Model, *, inputs: Inputs = PIXELS) -> Tensor:
        samples = inputs.samples(samples)
        reference = inputs.reference(reference, samples)
        return self.agrees(reference.logits(samples), samples.labels)

    def agrees(self, logits: Tensor, labels: Tensor) -> Tensor:
        confidence, predicted = logits.float().softmax(dim=1).cpu().max(dim=1)
        return (predicted == labels.cpu().flatten()) | (confidence <= self.threshold)

    def subset(
        self,
        dataset: Dataset[Any],
        model: nn.Module,
        *,
        keys: tuple[int | str, int | str] = (0, 1),
        batch_size: int = 256,
    ) -> Subset[Any]:
        """Filter any PyTorch data set with any classifier that returns logits.

        `keys` locate the input and the label in an item, as ("img", "label") does in a dict.
        """
        device = next(model.parameters()).device
        modes = {module: module.training for module in model.modules()}
        model.eval()
        try:
            with torch.no_grad():
                loader = DataLoader(dataset, batch_size, generator=torch.Generator())
                kept = [self.agrees(model(b[keys[0]].to(device)), b[keys[1]]) for b in loader]
        finally:
            for module, mode in modes.items():
                module.training = mode
        return Subset(dataset, torch.cat(kept).nonzero()[:, 0].tolist() if kept else [])
