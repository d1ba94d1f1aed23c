"""Taking an ordinary PyTorch model and data set where a defence wants our own types."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fbftl_flwr.images.samples import Samples, to_uint8
from fbftl_flwr.models.classifier import whole_model
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.training.reference import Reference

Images = Samples | Dataset[Any] | Sequence[Any]
Model = Reference | nn.Module
# Resizing and rounding may leave a pixel this far outside [0, 1].
SLACK = 0.02


class Inputs(NamedTuple):
    """How a data set's items reach its model: `(pixels - mean) / std`, found under `keys`."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    keys: tuple[int | str, int | str] = (0, 1)

    def samples(self, data: Images) -> Samples:
        if isinstance(data, Samples):
            return data
        items: Any = data
        pairs = [
            (self._image(item[self.keys[0]]), int(item[self.keys[1]]))
            for item in map(items.__getitem__, range(len(items)))
        ]
        if not pairs:
            raise InputError("the data set is empty")
        return Samples.of(torch.stack([p[0] for p in pairs]), torch.tensor([p[1] for p in pairs]))

    def reference(self, model: Model, public: Samples) -> Reference:
        if isinstance(model, Reference):
            return model
        own = copy.deepcopy(model)
        if not isinstance(own, TransferModel):
            own = whole_model(own, public.shape, mean=self.mean, std=self.std)
        return Reference(own, public, identity=None)

    def _image(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor):  # A PIL image or an array, with its channels last.
            value = torch.from_numpy(np.atleast_3d(np.array(value))).permute(2, 0, 1)
        image: Tensor = value.cpu() if value.ndim == 3 else value.cpu()[None]
        if image.dtype == torch.uint8:
            return image
        mean, std = (torch.tensor(own).view(-1, 1, 1) for own in (self.mean, self.std))
        pixels = image * std + mean
        if not (pixels.min() >= -SLACK and pixels.max() <= 1 + SLACK):
            raise InputError(
                "the data set's pixels do not lie in [0, 1]; give its normalisation as "
                "inputs=Inputs(mean, std)"
            )
        return to_uint8(pixels)


PIXELS = Inputs()
