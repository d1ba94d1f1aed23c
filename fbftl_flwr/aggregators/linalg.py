"""Sums, norms and angles of updates."""

from functools import reduce

import numpy as np

from fbftl_flwr.aggregators.matrix import Differences, Floats
from fbftl_flwr.runtime.cores import map_on_cores, spans

# Shorter updates count as zero: scaling them up to unit length would overflow float32.
NEGLIGIBLE_NORM = 1e-18
# An update is oversized past this multiple of the round's median length.
OVERSIZED = 10
# A sum needs no whole columns, so its blocks have few rows, and long ones: each is a Python call.
SUMMED_ROWS, SUMMED_VALUES = 20, 600_000


def weighted_sum(rows: Differences, weights: Floats) -> Floats:
    """With einsum, whose sums do not depend on BLAS's thread count."""
    if not len(chosen := np.flatnonzero(weights)):
        return np.zeros(rows.width, rows.dtype)
    factors = weights[chosen].astype(rows.dtype)
    if factors.tolist() == [1]:
        return rows.row(chosen[0])
    groups = [(factors[own], rows.of_rows(chosen[own])) for own in spans(len(chosen), SUMMED_ROWS)]
    total = np.empty(rows.width, rows.dtype)

    def add_up(span: slice) -> None:
        parts = (np.einsum("i,ij->j", own, group.columns(span)) for own, group in groups)
        total[span] = reduce(np.add, parts)

    map_on_cores(add_up, spans(rows.width, SUMMED_VALUES // len(groups[0][1])))
    return total


def gram(rows: Differences) -> Floats:
    """Inner products in float64: distances come from their differences, which float32 loses."""
    products = np.zeros((len(rows), len(rows)))
    for span in rows.spans:
        wide = rows.columns(span).astype(np.float64)
        products += wide @ wide.T
    return products


def inner_products(rows: Differences, vector: Floats) -> Floats:
    parts = rows.map_blocks(lambda block, span: np.einsum("ij,j->i", block, vector[span]))
    products: Floats = np.sum(parts, axis=0)
    return products


def row_norms(rows: Differences, centre: Floats | None = None) -> Floats:
    """Each row's distance from `centre`, or from zero."""

    def squares(block: Floats, span: slice) -> Floats:
        wide = np.subtract(block, 0 if centre is None else centre[span], dtype=np.float64)
        sums: Floats = np.einsum("ij,ij->i", wide, wide)
        return sums

    norms: Floats = np.sqrt(np.sum(rows.map_blocks(squares), axis=0))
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


def oversized_from(norms: Floats) -> float:
    return OVERSIZED * float(np.median(norms))


def influence(weights: Floats, norms: Floats) -> Floats:
    """A huge update moves the model even at a tiny weight, so excess length counts as weight."""
    bound = oversized_from(norms)
    return weights * np.maximum(1, norms / bound) if bound else weights


def shares_of(weights: Floats, norms: Floats) -> Floats:
    return normalised(influence(weights, norms))


def normalised(weights: Floats) -> Floats:
    total = weights.sum()
    return weights / total if total > 0 else np.zeros(len(weights))
