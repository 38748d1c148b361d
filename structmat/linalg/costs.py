"""Estimates, from the pattern alone, of the time and memory that each method needs for one matrix.

The times are those of a small CPU. They are only compared with one another.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._util.cache import cached
from ..pattern import Pattern


class Cost(NamedTuple):
    seconds: float  # to factor
    entries: float  # of the factor
    workspace: float  # in bytes, while it is made

    def total(self, columns: int) -> float:
        """With the solves of a forward and a backward pass."""
        return self.seconds + 2e-9 * self.entries * (1 + columns / 4)


def iteration_seconds(pattern: Pattern, columns: int) -> float:
    """Of one iteration with the diagonal."""
    return 5e-5 + columns * (4e-10 * pattern._structure.n_terms + 4e-9 * pattern.shape[0])


def iterative_seconds(pattern: Pattern, columns: int) -> float:
    """Of a forward and a backward pass with approximate Cholesky, which takes about the same on any Laplacian."""
    return 0.02 + 5e-7 * min(pattern._structure.n_terms, 50 * pattern.shape[0]) * (1 + columns)


def dissection_cost(flops: float, entries: float, front: float) -> Cost:
    return Cost(flops / 5e10 + 1.5e-8 * entries, entries, 24 * front)


def grid_cost(pattern: Pattern) -> Cost:
    """Nested dissection's, from the grid's shape, before any time goes into a plan."""
    grid = pattern._notes.grid
    assert grid is not None
    _, second, *rest = sorted([*grid.shape, 1], reverse=True)
    reach = max((abs(step) for offset in grid.offsets for step in offset), default=1)
    thickness = math.prod(rest) * grid.n_nodes / math.prod(grid.shape)
    thickness = max(1, thickness) * reach * (1.6 if any(grid.periodic) else 1)
    entries = grid.n_nodes * thickness * reach * (10 + 4 * math.log2(max(1, second / thickness)))
    return dissection_cost(
        15 * grid.n_nodes * second * thickness**2 * reach, entries, (second * thickness) ** 2
    )


def superlu_cost(pattern: Pattern) -> Cost:
    n = pattern.shape[0]
    entries = n**2 / 2 if n <= 300 or pattern.nnz > n**2 / 8 else cached(pattern, factor_entries)
    return Cost(6e-8 * entries + 1e-9 * entries**2 / n, entries, 52 * entries)


def factor_entries(pattern: Pattern) -> float:
    """An estimate of the entries in one triangular factor: the least of three."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

    from .assembly import indices_of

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
    almost_a_tree = 3.0 * n + 2 * cycles**2
    return min(envelope, dissected, almost_a_tree)
