"""Updates as a matrix that the built-in rules never build whole.

Each pass forms one block of columns at a time from the replies as they arrived. The block stays in
the processor's cache, and the server needs no second copy of every reply.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.runtime.cores import map_on_cores, spans

Floats = NDArray[np.floating[Any]]
Output = TypeVar("Output")

BLOCK_VALUES = 400_000
# Each row of a block costs a Python call, which narrower rows would not repay.
# Not a power of two, at which all rows would share one set of the cache.
LEAST_WIDTH = 12_500


class Layer(NamedTuple):
    """One array, flattened: the global model's, and each sender's."""

    start: Floats
    rows: Sequence[Floats]


@dataclass
class Differences:
    """Row i is sender i's weights minus the global ones."""

    layers: Sequence[Layer]

    @classmethod
    def of(cls, rows: Sequence[Floats] | Floats) -> "Differences":
        """Rows that are differences already. They are not copied."""
        return cls([Layer(np.zeros_like(rows[0]), list(rows))])

    def __len__(self) -> int:
        return len(self.layers[0].rows)

    @property
    def width(self) -> int:
        return sum(len(layer.start) for layer in self.layers)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(np.float32, *{layer.start.dtype for layer in self.layers})

    @cached_property
    def matrix(self) -> Floats:
        """All rows at once. Later passes read from this array, so that edits to it take effect."""
        matrix = self.columns(slice(None))
        self.layers = Differences.of(matrix).layers
        return matrix

    def of_rows(self, chosen: Sequence[int] | NDArray[np.intp]) -> "Differences":
        return Differences([Layer(start, [rows[i] for i in chosen]) for start, rows in self.layers])

    def row(self, index: int) -> Floats:
        row: Floats = self.of_rows([index]).columns(slice(None))[0]
        return row

    def columns(self, span: slice) -> Floats:
        """A new array of these columns, which the caller may overwrite."""
        first, last, step = span.indices(self.width)
        block = np.empty((len(self), len(range(first, last, step))), self.dtype)
        offset = filled = 0
        for start, rows in self.layers:
            local = slice(first + filled * step - offset, max(0, last - offset), step)
            if count := len(base := start[local]):
                for row, target in zip(rows, block[:, filled : filled + count], strict=True):
                    np.subtract(row[local], base, out=target, dtype=block.dtype)
                filled += count
            offset += len(start)
            if filled == block.shape[1]:
                break
        return block

    @property
    def spans(self) -> list[slice]:
        return spans(self.width, max(LEAST_WIDTH, BLOCK_VALUES // len(self)))

    def map_blocks(self, function: Callable[[Floats, slice], Output]) -> list[Output]:
        """Call `function` on each block, with the columns that it covers."""
        return map_on_cores(lambda span: function(self.columns(span), span), self.spans)

    def reduce_columns(self, function: Callable[[Floats], Floats]) -> Floats:
        """One value for each column."""
        result = np.empty(self.width, self.dtype)

        def fill(block: Floats, span: slice) -> None:
            # With many rows, a block outgrows the cache.
            for part in spans(block.shape[1], max(128, BLOCK_VALUES // len(block))):
                result[span][part] = function(block[:, part])

        self.map_blocks(fill)
        return result
