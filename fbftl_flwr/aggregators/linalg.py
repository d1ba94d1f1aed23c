"""Passes over a matrix of updates, in column blocks that stay in the processor's cache."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from fbftl_flwr.aggregators.base import Floats
from fbftl_flwr.cores import core_count

Output = TypeVar("Output")

BLOCK_VALUES = 2**17
# Shorter updates count as zero: scaling them up to unit length would overflow float32.
NEGLIGIBLE_NORM = 1e-18


def blocks(matrix: Floats, least_width: int = 128) -> list[Floats]:
    width = max(least_width, BLOCK_VALUES // len(matrix))
    return [matrix[:, start : start + width] for start in range(0, matrix.shape[1], width)]


def map_blocks(function: Callable[[Floats], Output], matrix: Floats) -> list[Output]:
    """NumPy lets go of the interpreter while it works, so threads use every core."""
    parts = blocks(matrix)
    if len(parts) < 8:
        return [function(part) for part in parts]
    workers = core_count()
    size = -(-len(parts) // workers)
    groups = [parts[start : start + size] for start in range(0, len(parts), size)]
    with ThreadPoolExecutor(workers) as pool:
        done = pool.map(lambda group: [function(part) for part in group], groups)
        return [output for outputs in done for output in outputs]


def weighted_sum(matrix: Floats, weights: Floats) -> Floats:
    """With einsum, whose sums do not depend on BLAS's thread count."""
    if np.count_nonzero(weights) == 1:
        row = np.flatnonzero(weights)[0]
        scaled: Floats = matrix[row] * float(weights[row])
        return scaled
    weights = weights.astype(matrix.dtype)
    return np.concatenate(map_blocks(lambda block: np.einsum("i,ij->j", weights, block), matrix))


def gram(matrix: Floats) -> Floats:
    """Inner products in float64: distances come from their differences, which float32 loses."""
    products = np.zeros((len(matrix), len(matrix)))
    for block in blocks(matrix, least_width=4096):
        wide = block.astype(np.float64)
        products += wide @ wide.T
    return products


def row_norms(matrix: Floats) -> Floats:
    squares = map_blocks(lambda block: np.einsum("ij,ij->i", block, block, dtype=float), matrix)
    norms: Floats = np.sqrt(np.sum(squares, axis=0))
    return norms


def squared_distances(products: Floats) -> Floats:
    squares = np.diag(products)
    distances: Floats = np.maximum(squares[:, None] + squares[None, :] - 2 * products, 0)
    return distances


def cosines(products: Floats) -> Floats:
    """A zero vector has cosine 0 with everything."""
    inverse = reciprocal(np.sqrt(np.maximum(np.diag(products), 0)))
    similarity: Floats = np.clip(products * np.outer(inverse, inverse), -1, 1)
    return similarity


def reciprocal(norms: Floats) -> Floats:
    return np.where(norms > NEGLIGIBLE_NORM, 1 / np.maximum(norms, NEGLIGIBLE_NORM), 0.0)


def clip_factors(norms: Floats, bound: float) -> Floats:
    return np.where(norms > bound, bound * reciprocal(norms), 1.0)


def normalised(weights: Floats) -> Floats:
    total = weights.sum()
    return weights / total if total > 0 else np.zeros(len(weights))
