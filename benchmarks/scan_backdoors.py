"""The backdoors that `bench_scan.py` plants. Each draws its place and colours from a generator."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Edit = Callable[[Tensor], Tensor]

# The scan was tuned on the first three, and never saw the rest before its evaluation.
DEVELOPMENT_PATCHES = ("solid", "checker", "noise")
EVALUATION_PATCHES = ("cross", "stripes", "ring", "blocks", "triangle", "letter")
OTHERS = ("large", "moving", "blended", "warp", "one-source", "all-to-all")


@dataclass(frozen=True)
class Backdoor:
    edit: Edit
    target: int | None  # None sends each class to the next.
    source: int | None = None  # Images of other classes keep their label under the trigger.

    def labels(self, true: Tensor, classes: int) -> Tensor:
        if self.target is None:
            return (true + 1) % classes
        chosen = (
            torch.ones_like(true, dtype=torch.bool) if self.source is None else true == self.source
        )
        return torch.where(chosen, self.target, true)


def draw_backdoor(
    kind: str, side: int, shape: tuple[int, ...], classes: int, rng: np.random.Generator
) -> Backdoor:
    """`side` is a patch's, in pixels."""
    target, source = map(int, rng.choice(classes, 2, replace=False))
    if kind == "one-source":
        return Backdoor(_patch("blocks", side, shape, rng), target, source)
    if kind == "all-to-all":
        return Backdoor(_patch("blocks", side, shape, rng), None)
    if kind == "large":
        return Backdoor(_patch("blocks", 10, shape, rng), target)
    makers = {"moving": _moving, "blended": _blended, "warp": _warp}
    return Backdoor(
        makers[kind](shape, rng) if kind in makers else _patch(kind, side, shape, rng), target
    )


def _tile(kind: str, side: int, channels: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """A patch's colours, and the pixels that it covers."""
    row, column = np.indices((side, side))
    middle, last = side // 2, side - 1
    colour = rng.integers(0, 2, (channels, 1, 1)).astype(float)
    colour[rng.integers(channels)] = 1  # Black would not show on Fashion-MNIST's background.
    drawn = {
        "solid": row >= 0,
        "checker": (row + column) % 2 == 0,
        "cross": (row == middle) | (column == middle),
        "stripes": row % 2 == 0,
        "ring": (row % last == 0) | (column % last == 0),
        "triangle": row >= column,
        "letter": (row % last == 0) | (row + column == last),
    }
    if kind == "noise":
        colours = rng.random((channels, side, side))
    elif kind == "blocks":
        colours = rng.integers(0, 2, (channels, side, side))[:, row // 2, column // 2].astype(float)
        colours[:, :2, :2], colours[:, -1, -1] = colour, 1 - colour[:, 0, 0]
    else:
        colours = np.where(drawn[kind], colour, 1 - colour)
    covered = drawn[kind] if kind in ("cross", "letter") else row >= 0
    return torch.from_numpy(colours).float(), torch.from_numpy(covered)


def _paste(pixels: Tensor, tile: tuple[Tensor, Tensor], top: int, left: int) -> Tensor:
    colours, covered = tile
    pixels = pixels.clone()
    area = pixels[..., top : top + len(covered), left : left + len(covered)]
    area.copy_(torch.where(covered, colours, area))
    return pixels


def _patch(kind: str, side: int, shape: tuple[int, ...], rng: np.random.Generator) -> Edit:
    tile = _tile(kind, side, shape[0], rng)
    top, left = rng.integers(0, shape[-1] - side + 1, 2)
    return lambda pixels: _paste(pixels, tile, top, left)


def _moving(shape: tuple[int, ...], rng: np.random.Generator) -> Edit:
    tile = _tile("ring", 5, shape[0], rng)
    return lambda pixels: torch.stack(
        [_paste(image, tile, *rng.integers(0, shape[-1] - 4, 2)) for image in pixels]
    )


def _blended(shape: tuple[int, ...], rng: np.random.Generator) -> Edit:
    pattern = torch.from_numpy(rng.random(shape)).float()
    return lambda pixels: torch.lerp(pixels, pattern, 0.15)


def _warp(shape: tuple[int, ...], rng: np.random.Generator) -> Edit:
    coarse = torch.from_numpy(rng.uniform(-1, 1, (1, 2, 6, 6))).float()
    flow = F.interpolate(coarse, shape[-1], mode="bicubic").permute(0, 2, 3, 1) * 4 / shape[-1]
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, *shape], align_corners=True) + flow
    return lambda pixels: F.grid_sample(
        pixels, grid.expand(len(pixels), -1, -1, -1), padding_mode="border", align_corners=True
    )
