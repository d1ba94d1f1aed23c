"""One image, however it was saved, as RGB bytes."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps

from fbftl_flwr.data.records import ImageSource
from fbftl_flwr.data.scale import Scale, ValueRange
from fbftl_flwr.images.framing import STRETCH, Framing
from fbftl_flwr.runtime.errors import InputError

MAX_PIXELS = 80_000_000


class ScaleNeededError(Exception):
    """An image has over 8 bits, so the whole data set's range must be measured first."""


def check_pixel_count(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise InputError(f"an image of {pixels:,} pixels is past the limit of {MAX_PIXELS:,}")


def decode(
    source: ImageSource, size: int, scale: Scale | None = None, framing: Framing = STRETCH
) -> NDArray[np.uint8]:
    """Return uint8 pixels of shape (3, size, size). An image of over 8 bits needs a `scale`."""
    if isinstance(source, np.ndarray):
        source = source if source.dtype == np.uint8 else _eight_bit(source, scale)
        same_size = source.shape in ((size, size), (size, size, 3)) and framing.margin == 1
        pixels = source if same_size else _resized(Image.fromarray(source), size, framing)
    else:
        with _open(source) as image:
            if scale is None and _loses_low_byte(image):
                raise ScaleNeededError
            ImageOps.exif_transpose(image, in_place=True)
            if _is_deep(image):  # Pillow's own conversion would clip at 255.
                return decode(np.asarray(image), size, scale, framing)
            pixels = _resized(image, size, framing)
    if pixels.ndim == 2:
        return np.repeat(pixels[None], 3, axis=0)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1))


def value_range(source: ImageSource) -> ValueRange | None:
    """The darkest and brightest value of an image that has over 8 bits."""
    if isinstance(source, np.ndarray):
        if source.dtype == np.uint8:
            return None
        return ValueRange(source.min().item(), source.max().item())
    with _open(source) as image:
        if _loses_low_byte(image):
            brightest = int(np.asarray(image.convert("RGB")).max())
            return ValueRange(0, brightest << 8, high_byte_only=True)
        return value_range(np.asarray(image)) if _is_deep(image) else None


@contextmanager
def _open(source: Path | bytes) -> Iterator[ImageFile.ImageFile]:
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
        check_pixel_count(image.width * image.height)
        yield image


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _loses_low_byte(image: ImageFile.ImageFile) -> bool:
    """Pillow reads 16-bit colour as 8 bits, and only its decoder's arguments show it."""
    if _is_deep(image) or not image.tile:
        return False
    return bool(re.search(r";16[BLN]|'RGB', 65535", str(image.tile[0].args)))


def _eight_bit(values: NDArray[Any], scale: Scale | None) -> NDArray[np.uint8]:
    if scale is None:
        raise ScaleNeededError
    return scale.eight_bit(values)


def _resized(image: Image.Image, size: int, framing: Framing) -> NDArray[np.uint8]:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(framing.square(image.convert("RGB"), size))
