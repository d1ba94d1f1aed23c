"""Which model, with which weights."""

from dataclasses import dataclass

from fbftl_flwr.models.builtin import ARCHITECTURES


@dataclass(frozen=True)
class Lora:
    """An adapter adds `alpha / rank` times B A to a layer's weight."""

    rank: int
    alpha: float
    trains_a: bool = False


@dataclass(frozen=True)
class ModelSpec:
    """`weights` is "none", "default" (the publisher's or the factory's), "hf:ID" or a path."""

    name: str
    head_layers: int | None = None
    weights: str = "none"
    input_size: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    format_1: bool = False  # Cut a classifier as the stored runs of that format did.
    lora: Lora | None = None

    @property
    def builtin(self) -> bool:
        return self.name in ARCHITECTURES
