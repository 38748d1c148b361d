"""Estimates of a factor's size, before any time goes into an ordering."""

from __future__ import annotations

import math

import numpy as np

from ..._util.cache import cached
from ...pattern import Pattern
from ...pattern.geometry import Geometry
from ..entries import indices_of
from ..system import System


def grid_of(system: System) -> Geometry | None:
    """The grid that the nodes lie on, if any. The real form of a complex matrix has it as its sides."""
    metadata = system.pattern._metadata
    grid, n = (metadata.sides[0], system.n // 2) if system.dtype.is_complex else (metadata.grid, system.n)
    return grid if grid is not None and grid.n_nodes == n and system.is_listable else None


def grid_fill(grid: Geometry) -> tuple[float, float, float]:
    """A dissection's operations, its stored values, and those of its largest front."""
    _, second, *rest = sorted([*grid.shape, 1], reverse=True)
    reach = max((abs(step) for offset in grid.offsets for step in offset), default=1)
    thickness = math.prod(rest) * grid.n_nodes / math.prod(grid.shape)
    thickness = max(1, thickness) * reach * (1.6 if any(grid.periodic) else 1)
    entries = grid.n_nodes * thickness * reach * (10 + 4 * math.log2(max(1, second / thickness)))
    return 15 * grid.n_nodes * second * thickness**2 * reach, entries, (second * thickness) ** 2


def graph_fill(pattern: Pattern) -> float:
    """The entries of one triangular factor."""
    n = pattern.shape[0]
    is_full = pattern._structure.n_terms > n**2 / 8 and pattern.nnz > n**2 / 8  # entries take long to count
    return n**2 / 2 if n <= 300 or is_full else cached(pattern, factor_entries)


def factor_entries(pattern: Pattern) -> float:
    """The least of three estimates."""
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
