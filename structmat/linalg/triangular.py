"""Substitution with a triangular pattern, which is its own factorisation."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from ..operator import Operator
from .assembly import Assembly
from .factors import Factors, Triangle
from .problem import Problem
from .solver import Info, Solver


def _require_pivots(problem: Problem, diagonal: Tensor) -> None:
    zero = diagonal == 0 if problem.fixed is None else (diagonal == 0) & ~problem.fixed
    if zero.any():
        matrix, node = zero.nonzero()[0].tolist()
        raise LinAlgError(
            f"{problem.which(matrix)} is singular: it is triangular with a zero on the diagonal at node "
            f"{node}. Use add_diagonal, or sm.triangular(..., unit=True)."
        )


class SparseTriangle(Solver):
    """Our kernel, on the CPU."""

    info = Info("triangular")

    def __init__(self, problem: Problem, upper: bool) -> None:
        _require_pivots(problem, problem.diagonal[..., 0])
        assembly = Assembly(problem)
        pivots, matrix = assembly.matrix.diagonal(), assembly.matrix.copy()
        matrix.data /= pivots[assembly.rows if upper else assembly.cols]
        unit, identity = Triangle.of(matrix.tocsc(), not upper), Triangle.identity(assembly.size)
        first, second = (identity, unit) if upper else (unit, identity)
        self.factors = Factors(first, pivots, second, assembly.nodes, assembly.nodes)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        return self.factors.solve(b, transpose)


class DenseTriangle(Solver):
    """BLAS, on any device, for a triangle so full that its dense form is still O(terms)."""

    info = Info("triangular")

    def __init__(self, problem: Problem, upper: bool) -> None:
        self.upper, self.fixed = upper, problem.fixed
        self.matrix = Operator(problem.pattern, problem.given, backend=problem.backend).to_dense()
        diagonal = self.matrix.diagonal(0, -2, -1)
        _require_pivots(problem, diagonal)
        if self.fixed is not None:
            self.matrix.masked_fill_(self.fixed[:, None] | self.fixed[..., None], 0)
            diagonal.masked_fill_(self.fixed, 1)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        b = b if self.fixed is None else b.masked_fill(self.fixed[..., None], 0)
        matrix = self.matrix.mT if transpose else self.matrix
        return torch.linalg.solve_triangular(matrix, b, upper=self.upper != transpose).contiguous()
