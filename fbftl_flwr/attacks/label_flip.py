"""Label flipping, which has no trigger and aims at accuracy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fbftl_flwr.attacks.base import LabelContext
from fbftl_flwr.methods.description import About, Method


@dataclass(frozen=True)
class LabelFlip(Method):
    """With an odd number of classes, the middle one keeps its label."""

    about = About(
        "label-flip",
        "No trigger: class y becomes C-1-y, or `attack.source` becomes `attack.target`.",
        source="As in ByzFL and Blades",
        assumes="Attacker changes only its own labels, and aims at accuracy.",
        ignores=("evaluation.triggered", "evaluation.lpips"),
    )

    def relabel(self, labels: Tensor, context: LabelContext) -> Tensor:
        if context.source is None:
            return context.classes - 1 - labels
        return torch.where(labels == context.source, context.target, labels)
