"""From a trained model to the one module that is scored, attacked, loaded and exported."""

import copy
from dataclasses import dataclass, field

from torch import nn

from fbftl_flwr.defenses.base import InferenceDefence
from fbftl_flwr.disk.hashing import Arrays, prefixed, under
from fbftl_flwr.models.transfer import BACKBONE_PREFIX, TransferModel, load_arrays, to_arrays

PRETRAINED = "trusted"


@dataclass(frozen=True, eq=False)
class Deployment:
    defence: InferenceDefence | None = None
    learned: Arrays = field(default_factory=dict)
    digest: str | None = ""  # Of the defence's code, its settings and what it learned.

    def __call__(self, model: TransferModel, pretrained: TransferModel) -> nn.Module:
        if self.defence is None:
            return model
        return self.defence.deploy(model, pretrained, self.learned).eval()

    def to_arrays(self, pretrained: Arrays) -> Arrays:
        """What the model's file needs besides the model. `pretrained` is what clients replaced."""
        return {} if self.defence is None else self.learned | prefixed(PRETRAINED, pretrained)


def restore_deployed(
    model: TransferModel, defence: InferenceDefence | None, arrays: Arrays, trained: TransferModel
) -> nn.Module:
    """`arrays` is the model's whole file. `trained` is `model`, or heads that vote in its place."""
    if defence is None:
        return trained
    replaced = under(PRETRAINED, arrays)
    frozen = not any(name.startswith(BACKBONE_PREFIX) for name in replaced)
    backbone = model.backbone if frozen else copy.deepcopy(model.backbone)
    pretrained = TransferModel(backbone, copy.deepcopy(model.head))
    load_arrays(pretrained, arrays | replaced)
    others = to_arrays(model).keys() | prefixed(PRETRAINED, replaced).keys()
    learned = {name: array for name, array in arrays.items() if name not in others}
    return Deployment(defence, learned)(trained, pretrained)
