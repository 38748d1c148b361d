"""Preconditioners on each rank's own block. Each is a function of the residual."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from ..io import as_operator
from ..linalg import factorize
from .problem import Problem, flat

Preconditioner = Callable[[Tensor], Tensor]

# Up to this many nodes a rank, messages cost more than any block's factors.
SMALL = 4000
# Where each row's sum is this share of its diagonal, the diagonal alone converges before a block repays its setup.
DOMINANT = 1 / 200


def build(problem: Problem, kind: str, grounded: Any) -> Preconditioner:
    """`grounded` has a node of each component that lies on this rank alone and is singular."""
    small = problem.rows.whole_nodes <= SMALL * problem.ranks.size
    if kind == "auto" and not (
        problem.ones.is_cpu
        and (small or problem.anywhere(problem.sums < DOMINANT * problem.pivots * problem.ones))
    ):
        kind = "jacobi"
    if kind == "jacobi":
        return _jacobi(problem)
    block = problem.blocks[0]
    with problem.ranks.checking():
        pivots = flat(_divisors(problem).double())
        pivots[grounded] *= 2
        links = csr_array(block - diags_array(block.diagonal(), shape=block.shape))
        links = (links + links.T) / 2  # it may be symmetric only to rounding
        degrees = -(links @ np.ones(len(pivots)))
        fits = (links.data <= 0).all() and (degrees <= pivots * (1 + 1000 * problem.eps)).all()
        if kind == "laplacian" and not fits:
            raise ValueError(
                "preconditioner='laplacian' needs a diagonally dominant matrix with no positive entry off the "
                "diagonal, but this one is not. Use preconditioner='auto'."
            )
        if fits and links.nnz:
            result = _approximate(problem, links, np.maximum(pivots, degrees))
        elif links.nnz and problem.rows.nodes.count <= SMALL:
            factors = factorize(as_operator(csr_array(links + diags_array(pivots))))
            result = _by_columns(lambda columns: factors.solve(columns.T).T)
        else:
            result = _jacobi(problem)
    problem.ranks.agree("has its preconditioner")
    return result


def _divisors(problem: Problem) -> Tensor:
    """A zero on the diagonal is an isolated node of a Laplacian."""
    return problem.pivots.masked_fill(problem.pivots == 0, 1)


def _jacobi(problem: Problem) -> Preconditioner:
    inverse = 1 / _divisors(problem)
    return lambda r: inverse * r


def _approximate(problem: Problem, links: Any, pivots: Any) -> Preconditioner:
    """Approximate Cholesky, of each matrix by itself, since they may differ in scale."""
    import approx_chol

    n, block = problem.rows.nodes.count, csr_array(links + diags_array(pivots * (1 + 1e-14)))
    parts = [block] if len(pivots) == n else [block[k : k + n, k : k + n] for k in range(0, len(pivots), n)]
    factors = [approx_chol.factorize(part) for part in parts]

    def solve(columns: Tensor) -> Tensor:
        data = columns.numpy().reshape(len(columns), len(factors), n)
        for column in data:
            for factor, values in zip(factors, column, strict=True):
                values[:] = factor.matvec(values)
        return columns

    return _by_columns(solve)


def _by_columns(solve: Preconditioner) -> Preconditioner:
    """`solve` takes a fresh `(columns, matrices × nodes)` in float64 on the CPU."""

    def precondition(r: Tensor) -> Tensor:
        moved = r.permute(1, 3, 0, 2)
        columns = torch.empty(moved.shape, dtype=torch.float64, device="cpu").copy_(moved)
        result = solve(columns.flatten(2).flatten(0, 1)).reshape(moved.shape)
        return torch.empty_like(r).copy_(result.permute(2, 0, 3, 1))

    return precondition
