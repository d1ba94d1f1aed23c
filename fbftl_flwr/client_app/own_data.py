"""A deployed client's side of a federation whose data it does not hold."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fbftl_flwr.assembly.data import class_index, load_source
from fbftl_flwr.assembly.outline import DataOutline
from fbftl_flwr.data.dataset import Dataset
from fbftl_flwr.data.split import without_copies
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.stages import ATTACK
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.methods import create
from fbftl_flwr.scenario.schema import Scenario


@dataclass(frozen=True, eq=False)
class OwnData:
    samples: Samples
    test_copies: int

    @classmethod
    def of(cls, scenario: Scenario, source: Dataset, outline: DataOutline) -> "OwnData":
        channels, side = outline.shape[0], outline.shape[-1]
        if source.images.shape[-1] != side:  # Copies have equal hashes only at one size.
            source = load_source(scenario, size=side)
        source = source.conformed(outline.classes, channels, "data.source")
        held = source.training_part(scenario.seed)[: scenario.data.limit]
        kept = without_copies(held, outline.digests(source.hashes), outline.test_digests)
        return cls(kept, len(held) - len(kept))

    def problem(self, scenario: Scenario, outline: DataOutline, *, attacks: bool) -> str:
        """Why this client cannot take part, in words that the server may read."""
        if not len(self.samples):
            return "its data has no training image that is not a test image; give it other data"
        if attacks and attacks_with_own_images(scenario, outline):
            target = class_index(outline.classes, scenario.attack.target, "attack.target")
            if target not in self.samples.labels:
                return (
                    "its attack needs images of attack.target's class, and its data has none; "
                    "add some, or give the server data.public"
                )
        return ""


def attacks_with_own_images(scenario: Scenario, outline: DataOutline) -> bool:
    """Gradient matching needs real images of the target class, and the server may send none."""
    return (
        getattr(create(scenario, ATTACK), "needs_target_images", False) and not outline.sends_images
    )


@dataclass(frozen=True, eq=False)
class _UnsentImages:
    shape: tuple[int, ...]
    digest: str = "unsent"
    nbytes: int = 0

    def read(self, ids: Tensor) -> Tensor:
        raise InputError(
            "data.public: an attack or filter reads the public images, but a client with its "
            "own data is sent none unless the server has data.public"
        )


def unsent_sample(outline: DataOutline) -> Samples:
    """Raises when it is read. On an empty sample, a plug-in would silently compute nonsense."""
    each_class = torch.arange(len(outline.classes))
    return Samples(_UnsentImages(outline.shape), each_class, each_class)
