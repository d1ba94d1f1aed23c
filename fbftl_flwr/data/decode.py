"""One image, however it was saved, as RGB bytes."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fbftl_flwr.errors import InputError

MAX_PIXELS = 80_000_000


def check_pixel_count(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise InputError(f"an image of {pixels:,} pixels is past the limit of {MAX_PIXELS:,}")


def decode(source: Path | bytes | NDArray[Any], size: int) -> NDArray[np.uint8]:
    """Return uint8 pixels of shape (3, size, size)."""
    if isinstance(source, np.ndarray):
        same_size = source.shape in ((size, size), (size, size, 3))
        pixels = source if same_size else _resized(Image.fromarray(source), size)
    else:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            check_pixel_count(image.width * image.height)
            ImageOps.exif_transpose(image, in_place=True)
            pixels = _resized(image, size)
    if pixels.ndim == 2:
        return np.repeat(pixels[None], 3, axis=0)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1))


def _resized(image: Image.Image, size: int) -> NDArray[np.uint8]:
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values at 255.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.mode == "F":
        raise InputError("its pixels are floats of unknown range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))
