"""The direct solver for any pattern: SciPy's SuperLU factors the matrix, and our kernels substitute."""

from __future__ import annotations

import math

import numpy as np

from ...._util.cache import cached
from ...._util.memory import memory_size
from ....kernels import resolve
from ....pattern import Pattern
from ....pattern.terms import require_terms
from ...entries import indices_of
from ...solver import Factored, Method, Options
from ...system import System
from .. import direct
from ..dissection import grid_estimate, is_grid

_BYTES_PER_TERM = 200  # while the matrix is assembled


def _cost(system: System, options: Options) -> float:
    if is_grid(system):  # a grid's fill follows from its shape, and finding its band would take long
        return grid_estimate(system.pattern).cost(options)
    if _BYTES_PER_TERM * system.pattern._structure.n_terms > memory_size():
        return math.inf
    return _estimate(system.pattern).cost(options)


def _make(system: System, options: Options) -> Factored:
    resolve("numba", "cpu")
    from .factorization import SuperLU

    require_terms(system.pattern._structure.n_terms, "Factoring this matrix", _BYTES_PER_TERM)
    estimate = _estimate(system.pattern)
    if options.method != "auto":
        estimate = estimate._replace(workspace=0)
    elif estimate.entries > direct.MAX_FACTOR_ENTRIES:
        raise MemoryError(
            f"A factor with {estimate.entries:.1e} entries is too large. Use method='iterative'."
        )
    kept = 12 * estimate.entries + 100 * system.pattern.nnz
    return direct.in_pieces(SuperLU, system, options, estimate, kept, memory_size())


METHOD = Method("direct", "direct", lambda system, options: True, _cost, _make)


def _estimate(pattern: Pattern) -> direct.Estimate:
    n = pattern.shape[0]
    entries = n**2 / 2 if n <= 300 or pattern.nnz > n**2 / 8 else cached(pattern, factor_entries)
    return direct.Estimate(6e-8 * entries + 1e-9 * entries**2 / n, entries, 52 * entries)


def factor_entries(pattern: Pattern) -> float:
    """An estimate of the entries in one triangular factor: the least of three."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

    (rows, cols, _), n = indices_of(pattern), pattern.shape[0]
    graph = coo_array((np.ones(len(rows), dtype=bool), (rows, cols)), shape=(n, n)).tocsr()
    graph = graph + graph.T
    position = np.argsort(reverse_cuthill_mckee(graph, symmetric_mode=True))
    rows, cols, widths = position[rows], position[cols], np.zeros(n, dtype=np.int64)
    np.maximum.at(widths, np.maximum(rows, cols), np.abs(rows - cols))
    edges = (graph.nnz - np.count_nonzero(graph.diagonal())) // 2
    cycles = float(edges - n + connected_components(graph, directed=False)[0])
    envelope = float(n + widths.sum())
    dissected = 20.0 * float(widths.max()) ** 2 + 30.0 * n  # fitted to grids; the band is a separator's size
    if envelope**2 <= 8 * float(n) ** 3:  # a band as narrow as a surface mesh's
        dissected = min(dissected, 5 * n * math.log2(n))
    almost_a_tree = 3.0 * n + 2 * cycles**2
    return min(envelope, dissected, almost_a_tree)
