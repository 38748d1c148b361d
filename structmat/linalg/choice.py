"""Which solver runs. This is the one place that knows the rule of `method="auto"`."""

from __future__ import annotations

import contextlib

import numpy as np

from .._util.cache import cached
from .._util.memory import memory_size, require_memory
from ..kernels import resolve
from ..pattern import Pattern
from ..pattern.storage import COL, ROW, Runs, require_terms
from ..pattern.structure import Structure
from .problem import Options, Problem, Solver

METHODS = ("auto", "triangular", "direct", "iterative", "cg", "bicgstab", "gmres")

# A factor fits if it has at most this many entries, and if at this many bytes each it leaves half the memory.
MAX_FACTOR_ENTRIES, BYTES_AN_ENTRY = 10**8, 64
# A triangle with at least this share of n² entries is solved as a dense one.
DENSE_SHARE = 1 / 8


def make_solver(problem: Problem, options: Options) -> Solver:
    """The solvers are imported here because they load SciPy and Numba."""
    method, side = options.method, triangle(problem.pattern)
    if side and method in ("auto", "triangular"):
        resolve("numba", "cpu")
        from .triangular import DenseTriangle, SparseTriangle

        dense = problem.pattern.nnz >= DENSE_SHARE * problem.n**2
        return (DenseTriangle if dense else SparseTriangle)(problem, side == "upper")
    if method == "auto":
        if problem.theta.is_cpu and factor_fits(problem.pattern, len(problem.theta)):
            with contextlib.suppress(MemoryError):
                return make_solver(problem, options._replace(method="direct"))
        return make_solver(problem, options._replace(method="iterative"))
    # The real form of a complex triangle has 2×2 blocks on its diagonal, so it is factored.
    if method in ("direct", "triangular"):
        resolve("numba", "cpu")
        from .direct import Direct

        require_terms(len(problem.theta) * problem.pattern._structure.n_terms, "Factoring this matrix", 200)
        if not factor_fits(problem.pattern, len(problem.theta)):
            size = 12 * len(problem.theta) * cached(problem.pattern, factor_entries)
            require_memory(size, "The factors of this matrix", "Use solve with method='iterative'.")

        return Direct(problem)
    from .iterative import Iterative

    return Iterative(problem, options)


def triangle(pattern: Pattern) -> str:
    """`"lower"`, `"upper"`, or `""` for a pattern with entries on both sides of the diagonal."""
    return cached(pattern._structure, _triangle)


def _triangle(structure: Structure) -> str:
    store = structure.store
    if isinstance(store, Runs):
        ends = np.concatenate([store.start, store.last], axis=1)
        offsets = ends[COL] - ends[ROW]
    else:
        offsets = store.cols - store.rows
    return "lower" if (offsets <= 0).all() else "upper" if (offsets >= 0).all() else ""


def factor_fits(pattern: Pattern, matrices: int) -> bool:
    room = min(MAX_FACTOR_ENTRIES, memory_size() // (2 * BYTES_AN_ENTRY)) / matrices
    if pattern.shape[0] ** 2 / 2 <= room:
        return True
    return 2 * pattern.nnz <= room and cached(pattern, factor_entries) <= room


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
