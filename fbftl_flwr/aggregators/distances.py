"""Distances between updates in float32, with bounds that say where float64 must decide."""

import threading
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from fbftl_flwr.aggregators.linalg import squared_distances
from fbftl_flwr.aggregators.matrix import Differences, Floats, Layer
from fbftl_flwr.runtime.cores import ITEMS_A_THREAD, core_count, map_on_cores, spans

# A float32 product of two blocks errs by about 1e-7 of their squared lengths, and by 1e-6 where
# every rounding leans one way.
ROUNDING = 1e-5

_blas_limit = threading.Lock()
_libraries = cache(ThreadpoolController)


def distance_bounds(rows: Differences) -> tuple[Floats, Floats]:
    """The squared distances lie between these two matrices."""
    rows = _centred(rows)

    def add_up(share: slice) -> Floats:
        products = np.zeros((len(rows), len(rows)))
        with np.errstate(all="ignore"):
            for span in rows.spans[share]:
                block = rows.columns(span)
                products += np.dot(block, block.T)  # `@` would hold the interpreter's lock.
        return products

    # BLAS shares a product of few rows badly among its threads, so ours take a part each.
    shares = spans(len(rows.spans), -(-len(rows.spans) // (ITEMS_A_THREAD * core_count())))
    with _blas_limit, _libraries().limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
        products = np.sum(map_on_cores(add_up, shares), axis=0)
        squares, distances = np.diag(products), squared_distances(products)
        slack = ROUNDING * (squares[:, None] + squares) + rows.width * np.finfo(np.float32).tiny
        low, high = distances - slack, distances + slack
    unknown = ~np.isfinite(high)
    low[unknown], high[unknown] = 0, np.inf
    np.fill_diagonal(high, 0)
    return low.clip(min=0), high


def exact_distances(rows: Differences, chosen: NDArray[np.intp]) -> Floats:
    """Squared, from each chosen row to every row."""
    products, squares = np.zeros((len(chosen), len(rows))), np.zeros(len(rows))
    for span in rows.spans:
        wide = rows.columns(span).astype(np.float64)
        products += wide[chosen] @ wide.T
        squares += np.vecdot(wide, wide)
    distances: Floats = np.maximum(squares[chosen, None] + squares - 2 * products, 0)
    distances[np.arange(len(chosen)), chosen] = 0
    return distances


def _centred(rows: Differences) -> Differences:
    """Measured from a row of middling length, since what all rows share only costs precision."""
    sample = rows.columns(slice(None, None, -(-rows.width // 64)))
    middle = np.abs(sample).max(axis=1).argsort()[len(rows) // 2]
    cast = partial(np.asarray, dtype=rows.dtype)
    return Differences([Layer(cast(own[middle]), own) for _, own in rows.layers])
