"""What a model expects to be given."""

from collections.abc import Sequence
from typing import NamedTuple

from fbftl_flwr.images.framing import STRETCH, Framing
from fbftl_flwr.images.modality import IMAGES, Modality


class Inputs(NamedTuple):
    size: int | None = None
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    framing: Framing = STRETCH
    modality: Modality = IMAGES
    classes: tuple[str, ...] = ()  # Those of its trained head, if it names them.
