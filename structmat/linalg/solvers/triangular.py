"""Substitution with a pattern that is triangular in some order of its nodes, and so its own factorisation."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.linalg import LinAlgError

from ..._util.arrays import Array, index_type
from ..._util.cache import cached
from ..._util.memory import memory_size
from ...kernels import resolve
from ...operator import Operator
from ...pattern import Pattern
from ...pattern.structure import Structure
from ...pattern.submatrix import submatrix
from ...pattern.terms import COL, ROW
from ..entries import indices_of
from ..solver import Info, Method, Options, Solver
from ..system import System
from . import superlu
from .assembly import Assembly

# A triangle with at least this share of n² entries is solved as a dense one.
DENSE_SHARE = 1 / 8
_BYTES_PER_TERM = 64  # while the order is sought
# ROCm's batched routines take no more matrices, and CUDA's triangular solve fails on more right-hand sides.
_MOST_MATRICES, _MOST_COLUMNS = 65_535, 524_280


def triangle(pattern: Pattern) -> str:
    """`"lower"`, `"upper"`, `"reordered"` if it is a triangle in another order of its nodes, or else `""`."""
    return cached(pattern, _triangle)


def _triangle(pattern: Pattern) -> str:
    side = cached(pattern._structure, _side)
    if side is None:
        return "" if cached(pattern, _ranks) is None else "reordered"
    return side


def _side(structure: Structure) -> str | None:
    """As far as the ends of the runs tell. They show most cycles, so a grid's terms are never listed."""
    above = below = False
    for piece in (structure.terms.source or structure).terms.pieces():
        for end in (piece.first, piece.last):
            rows, cols = end[ROW], end[COL]
            if not len(rows):
                continue
            above, below = above or bool((rows < cols).any()), below or bool((rows > cols).any())
            for node in rows[[0, len(rows) // 2]] if above and below else ():
                if (np.intersect1d(cols[rows == node], rows[cols == node]) != node).any():
                    return ""
    return None if above and below else "upper" if above else "lower"


def _ranks(pattern: Pattern) -> Array | None:
    """Each node's place in an order that makes the pattern a lower triangle, if there is one."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    n = pattern.shape[0]
    if n != pattern.shape[1] or _BYTES_PER_TERM * pattern._structure.n_terms > memory_size():
        return None
    rows, cols, _ = indices_of(pattern)
    graph = csr_array((np.ones(len(rows)), (rows, cols)), (n, n))
    # Without a cycle each node is a component, and SciPy numbers them as its depth-first search leaves them.
    count, ranks = connected_components(graph, connection="strong")
    return ranks.astype(index_type(n)) if count == n and (ranks[rows] >= ranks[cols]).all() else None


def _reordered(pattern: Pattern) -> Pattern:
    order = np.argsort(cached(pattern, _ranks))  # type: ignore[arg-type]
    return Pattern._of(submatrix(pattern._structure, order, order))


def zero_pivot(which: str, node: int) -> LinAlgError:
    return LinAlgError(
        f"{which} is singular: it is triangular with a zero on the diagonal at node {node}. Use add_diagonal, or "
        "sm.triangular(..., unit=True)."
    )


def _applies(system: System, options: Options) -> bool:
    """It gives no determinant's gradient or variances, so a single call that asks for factors gets others."""
    return bool(triangle(system.pattern)) and (options.method != "direct" or options.reused)


def _make(system: System, options: Options) -> Solver:
    side, half = triangle(system.pattern), np.arange(system.n // 2)
    if not side and system.dtype.is_complex and triangle(system.pattern.select(half, half)):
        return superlu.METHOD.make(system, options)  # the real form has 2×2 blocks on its diagonal
    if not side:
        raise ValueError(
            "method='triangular' needs a triangular pattern, but this one has entries on both sides of the "
            "diagonal, in every order of its nodes. Use method='auto'."
        )
    if found := system.find(system.diagonal == 0):
        raise zero_pivot(system.which(found[0]), found[1])
    is_full = system.pattern.nnz >= DENSE_SHARE * system.n**2
    ranks = cached(system.pattern, _ranks) if side == "reordered" else None
    return (DenseTriangle if is_full else SparseTriangle)(system, side == "upper", ranks)


METHOD = Method("triangular", "direct", _applies, lambda system, options: 0, _make)


class SparseTriangle(Solver):
    """Our kernel, on the CPU."""

    info = Info("triangular")

    def __init__(self, system: System, upper: bool, ranks: Array | None) -> None:
        resolve("numba", "cpu")
        from .substitution.factors import Factors, Triangle

        assembly = Assembly(system)
        matrix, nodes, pivots = assembly.matrix, assembly.nodes, assembly.matrix.diagonal()
        matrix.data /= pivots[assembly.rows if upper else assembly.cols]
        if ranks is not None:
            places = (ranks + system.n * np.arange(system.count)[:, None]).ravel()
            if system.fixed is not None:
                places = np.argsort(np.argsort(places[nodes]))
            order = np.empty_like(places)
            order[places] = np.arange(len(places))
            matrix, nodes, pivots = matrix[order], nodes[order], pivots[order]
            matrix.indices = places.astype(matrix.indices.dtype)[matrix.indices]
        unit, identity = Triangle.of(matrix.tocsc(), not upper), Triangle.identity(assembly.size)
        first, second = (identity, unit) if upper else (unit, identity)
        self.lu = Factors(first, pivots, second, nodes, nodes)
        system.forget()

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        return self.lu.solve(b, transpose)


class DenseTriangle(Solver):
    """BLAS, on any device, for a triangle so full that its dense form is still O(terms)."""

    info = Info("triangular")

    def __init__(self, system: System, upper: bool, ranks: Array | None) -> None:
        self.upper, self.fixed, pattern = upper, system.fixed, system.pattern
        self.ranks = self.order = None
        if ranks is not None:
            self.ranks, pattern = torch.tensor(ranks, device=system.device), cached(pattern, _reordered)
            self.order = self.ranks.argsort()
            self.fixed = None if self.fixed is None else self.fixed[:, self.order]
        self.matrix = Operator(pattern, system.theta, backend=system.backend).to_dense()
        if self.fixed is not None:
            self.matrix.masked_fill_(self.fixed[:, None] | self.fixed[..., None], 0)
            self.matrix.diagonal(0, -2, -1).masked_fill_(self.fixed, 1)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        b = b if self.order is None else b.index_select(1, self.order)
        b = b if self.fixed is None else b.masked_fill(self.fixed[..., None], 0)
        matrix = self.matrix.mT if transpose else self.matrix
        x = _solve_in_parts(matrix, b, self.upper != transpose).contiguous()
        return x if self.ranks is None else x.index_select(1, self.ranks)


def _solve_in_parts(matrices: Tensor, b: Tensor, upper: bool) -> Tensor:
    if len(b) > _MOST_MATRICES:
        parts = zip(matrices.split(_MOST_MATRICES), b.split(_MOST_MATRICES), strict=True)
        return torch.cat([_solve_in_parts(*part, upper) for part in parts])
    if b.shape[-1] > _MOST_COLUMNS:
        return torch.cat([_solve_in_parts(matrices, part, upper) for part in b.split(_MOST_COLUMNS, -1)], -1)
    return torch.linalg.solve_triangular(matrices, b, upper=upper)
