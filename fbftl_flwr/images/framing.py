"""How an image of any shape is brought to a square."""

import math
from typing import NamedTuple

from PIL import Image


class Framing(NamedTuple):
    """By default the whole image is stretched. A publisher instead enlarges the shorter side by
    `margin`, and takes the centre."""

    interpolation: str = "bilinear"
    margin: float = 1.0
    stretches: bool = True
    rounds_down: bool = False  # Where the centre falls between two pixels.

    def square(self, image: Image.Image, size: int) -> Image.Image:
        side, shorter = math.floor(size * self.margin + 1e-6), min(image.size)
        width, height = (side if self.stretches else side * own // shorter for own in image.size)
        resample = Image.Resampling[self.interpolation.upper()]
        whole = math.floor if self.rounds_down else round
        left, top = whole((width - size) / 2), whole((height - size) / 2)
        # Only the centre is resized, so that a very long image takes no more memory.
        x, y = image.width / width, image.height / height
        box = (
            left * x,
            top * y,
            min(image.width, (left + size) * x),
            min(image.height, (top + size) * y),
        )
        return image.resize((size, size), resample, None if self == STRETCH else box)


STRETCH = Framing()
