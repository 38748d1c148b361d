"""Substitution with a triangular pattern, which is its own factorisation."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.linalg import LinAlgError

from ..._util.cache import cached
from ...kernels import resolve
from ...operator import Operator
from ...pattern import Pattern
from ...pattern.structure import Structure
from ...pattern.terms import COL, ROW
from ..solver import Info, Method, Options, Solver
from ..system import System
from . import superlu
from .assembly import Assembly

# A triangle with at least this share of n² entries is solved as a dense one.
DENSE_SHARE = 1 / 8


def triangle(pattern: Pattern) -> str:
    """`"lower"`, `"upper"`, or `""` for a pattern with entries on both sides of the diagonal."""
    return cached(pattern._structure, _triangle)


def _triangle(structure: Structure) -> str:
    pieces = (structure.terms.source or structure).terms.pieces()
    ends = (end[COL] - end[ROW] for piece in pieces for end in (piece.first, piece.last))
    offsets = np.array([(end.min(initial=0), end.max(initial=0)) for end in ends])
    return "lower" if (offsets <= 0).all() else "upper" if (offsets >= 0).all() else ""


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
            "diagonal. Use method='auto'."
        )
    if found := system.find(system.diagonal == 0):
        raise zero_pivot(system.which(found[0]), found[1])
    is_full = system.pattern.nnz >= DENSE_SHARE * system.n**2
    return (DenseTriangle if is_full else SparseTriangle)(system, side == "upper")


METHOD = Method("triangular", "direct", _applies, lambda system, options: 0, _make)


class SparseTriangle(Solver):
    """Our kernel, on the CPU."""

    info = Info("triangular")

    def __init__(self, system: System, upper: bool) -> None:
        resolve("numba", "cpu")
        from .substitution.factors import Factors, Triangle

        assembly = Assembly(system)
        pivots, matrix = assembly.matrix.diagonal(), assembly.matrix.copy()
        matrix.data /= pivots[assembly.rows if upper else assembly.cols]
        unit, identity = Triangle.of(matrix.tocsc(), not upper), Triangle.identity(assembly.size)
        first, second = (identity, unit) if upper else (unit, identity)
        self.lu = Factors(first, pivots, second, assembly.nodes, assembly.nodes)
        system.forget()

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        return self.lu.solve(b, transpose)


class DenseTriangle(Solver):
    """BLAS, on any device, for a triangle so full that its dense form is still O(terms)."""

    info = Info("triangular")

    def __init__(self, system: System, upper: bool) -> None:
        self.upper, self.fixed = upper, system.fixed
        self.matrix = Operator(system.pattern, system.theta, backend=system.backend).to_dense()
        if self.fixed is not None:
            self.matrix.masked_fill_(self.fixed[:, None] | self.fixed[..., None], 0)
            self.matrix.diagonal(0, -2, -1).masked_fill_(self.fixed, 1)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        b = b if self.fixed is None else b.masked_fill(self.fixed[..., None], 0)
        matrix = self.matrix.mT if transpose else self.matrix
        return torch.linalg.solve_triangular(matrix, b, upper=self.upper != transpose).contiguous()
