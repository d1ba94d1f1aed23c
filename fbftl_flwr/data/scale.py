"""One mapping to 8 bits for all of a data set's deeper images, which keeps them comparable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.runtime.errors import InputError

# A typical image that keeps fewer grey levels than this has lost its content.
FEWEST_LEVELS = 16


class ValueRange(NamedTuple):
    low: float
    high: float
    high_byte_only: bool = False


@dataclass(frozen=True)
class Scale:
    """Steps are powers of two, so that two samples of one source mostly get the same scale."""

    black: int = 0
    shift: int = 0  # Low bits that whole numbers lose.
    gain: int = 1  # What floats are multiplied by.
    warnings: tuple[str, ...] = ()

    def eight_bit(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        if values.dtype.kind == "f":
            return np.asarray(np.rint(values * self.gain * 255.0), np.uint8)
        return ((values.astype(np.int64) - self.black) >> self.shift).astype(np.uint8)


def common_scale(ranges: Sequence[ValueRange]) -> Scale:
    colour = [found.high for found in ranges if found.high_byte_only]
    if colour and max(colour) < 2**14:
        raise InputError(
            "its 16-bit colour images use only part of their range, and their low bits cannot be "
            "read; save them with 8 bits, or in an .npz file"
        )
    floats = [found for found in ranges if isinstance(found.high, float)]
    if floats and len(floats) < len(ranges):
        raise InputError("some images hold floats and some whole numbers; save them all alike")
    return _float_scale(ranges) if floats else _integer_scale(ranges)


def _float_scale(ranges: Sequence[ValueRange]) -> Scale:
    if not all(found.low >= 0 and found.high <= 1 for found in ranges):
        raise InputError("float pixels must lie in [0, 1]; scale them, or save them as integers")
    high = max(found.high for found in ranges)
    if not 0 < high < 1 / 4:
        return Scale()
    gain = 2 ** math.floor(-math.log2(high))
    _refuse_outliers(ranges, 1 / (255 * gain))
    return Scale(
        gain=gain, warnings=(f"No pixel is above {high:.3g}; 1/{gain} was read as white.",)
    )


def _integer_scale(ranges: Sequence[ValueRange]) -> Scale:
    low, high = int(min(found.low for found in ranges)), int(max(found.high for found in ranges))
    if low >= 0 and high <= 255:
        return Scale()
    # CT and thermal images lie in a band that starts below zero or far above it.
    black = low if low < 0 or low > high / 2 else 0
    bits = max(8, (high - black).bit_length())
    if (black, bits) == (0, 15):  # No sensor has 15 bits; these are dark 16-bit images.
        bits = 16
    _refuse_outliers(ranges, 2 ** (bits - 8))
    warning = (
        f"Pixels run from {low} to {high}, so they were read as {bits}-bit values, with {black} "
        f"as black and {black + 2**bits - 1} as white."
    )
    return Scale(black, bits - 8, warnings=() if (black, bits) == (0, 16) else (warning,))


def _refuse_outliers(ranges: Sequence[ValueRange], step: float) -> None:
    spans = [found.high - found.low for found in ranges]
    if 0 < median(spans) < FEWEST_LEVELS * step:
        raise InputError(
            f"its pixels run from {min(found.low for found in ranges):g} to "
            f"{max(found.high for found in ranges):g}, but a typical image spans only "
            f"{median(spans):g} and would be nearly blank at 8 bits; clip the outlying values"
        )
