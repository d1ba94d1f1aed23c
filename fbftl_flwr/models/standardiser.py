"""Bringing any encoder's embeddings to one scale, so that one learning rate suits them all."""

import torch
from torch import Tensor, nn

from fbftl_flwr.runtime.compute import threads

# The variance along the embeddings' widest direction, which limits the step that a head can take.
# It was chosen on held-out texts and images, where whitening gained nothing more.
LARGEST_VARIANCE = 128.0


class Standardiser(nn.Module):
    """Centres and scales embeddings, once it is fitted."""

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(1))

    def forward(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.centre) * self.scale

    def fit(self, outputs: Tensor) -> Tensor:
        """On what it gave for the public samples. Returns what it now gives for them."""
        embeddings = outputs / self.scale + self.centre
        with threads(1):
            self.centre.copy_(embeddings.mean(dim=0))
            widest = torch.linalg.matrix_norm((embeddings - self.centre).cpu(), ord=2)
        if widest > 0:
            self.scale.fill_((LARGEST_VARIANCE * len(embeddings)) ** 0.5 / float(widest))
        return self.forward(embeddings)

    def fold_into(self, layer: nn.Linear) -> None:
        """Hand its work to the layer that follows."""
        with torch.no_grad():
            layer.weight.mul_(self.scale)
            layer.bias.sub_(layer.weight @ self.centre)
            self.centre.zero_()
            self.scale.fill_(1)
