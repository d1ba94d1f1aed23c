"""The witness's views of an image, and the classes that each of them vetoes."""

import numpy as np
import torch
from torch import Tensor, nn

from fbftl_flwr.defenses.witness.network import UNIT, Witness, cut
from fbftl_flwr.disk.hashing import Arrays


def table_of_powers() -> np.typing.NDArray[np.float64]:
    """Whole numbers in proportion to exp(-gap), down to 0. They are stored with the witness, since
    exp differs between machines in its last bit."""
    return np.round(2**30 * np.exp(-np.arange(22 * UNIT) / UNIT))


class Views(nn.Module):
    """A view vetoes a class whose probability in it is under `floor`.

    Its vetoes are a function of the pixels outside its hole alone, to the last bit.
    """

    holes: Tensor  # (views, 1, H, W)
    powers: Tensor
    floor: Tensor

    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        self.witness = Witness(arrays)
        self.register_buffer("holes", torch.tensor(arrays["holes"]).bool())
        for name in ("powers", "floor"):
            self.register_buffer(name, torch.tensor(arrays[name], dtype=torch.float64))

    def forward(self, pixels: Tensor) -> Tensor:
        """Whether each view vetoes each class: (images, views, classes)."""
        return self._vetoes(self._gaps(pixels.detach()))

    def probabilities(self, pixels: Tensor) -> Tensor:
        powers = self._powers(self._gaps(pixels))
        return powers / powers.sum(dim=2, keepdim=True)

    def objections(self, pixels: Tensor) -> Tensor:
        """How far each log-probability is under the floor's: positive exactly where vetoed."""
        gaps = self._gaps(pixels)
        under = self.floor.float().clamp(min=1e-30).log() - (-gaps / UNIT).log_softmax(dim=2)
        return torch.where(self._vetoes(gaps), under.clamp(min=1e-6), under.clamp(max=0))

    def _gaps(self, pixels: Tensor) -> Tensor:
        shape = (self.witness.weights[0].shape[1] - 1, *self.holes.shape[-2:])
        if pixels.shape[1:] != shape:
            raise ValueError(f"the vetoes are made for images of shape {shape}")
        logits: Tensor = self.witness(cut(pixels[:, None], self.holes))
        logits = logits.unflatten(0, (-1, self.holes.shape[0]))
        return logits.detach().amax(dim=2, keepdim=True) - logits

    def _powers(self, gaps: Tensor) -> Tensor:
        return self.powers[gaps.long().clamp(0, self.powers.shape[0] - 1)]

    def _vetoes(self, gaps: Tensor) -> Tensor:
        powers = self._powers(gaps)
        return powers < self.floor * powers.sum(dim=2, keepdim=True)
