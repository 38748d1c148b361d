"""Preconditioners on each rank's own block. Each is a function of the residual."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from .._util.arrays import Array
from ..io import as_operator
from ..linalg import factorize
from .clusters import Clusters
from .problem import Problem, flat

Preconditioner = Callable[[Tensor], Tensor]

# Up to this many nodes a rank, messages cost more than any block's factors.
SMALL = 4000
# If each row's sum is this share of its diagonal, the diagonal alone is done before a block repays its set-up.
DOMINANT = 1 / 500


class Inverses(NamedTuple):
    precondition: Preconditioner
    #: Turns a residual into the order of its error.
    estimate: Preconditioner


def build(problem: Problem, choice: str | Preconditioner, grounded: Array) -> Inverses:
    """`grounded` has a node of each component that lies on this rank alone and is singular."""
    jacobi, small = (1 / problem.pivots).mul, problem.rows.whole_nodes <= SMALL * problem.ranks.size
    dominant = not problem.anywhere(problem.sums < DOMINANT * problem.diagonal)
    if choice == "laplacian" and not problem.is_laplacian:
        raise ValueError(
            "preconditioner='laplacian' needs a matrix with no positive entry off the diagonal and no row that "
            "sums to less than zero, but this one has some. Use preconditioner='auto'."
        )
    on_blocks = choice == "laplacian" or (
        choice == "auto" and problem.ones.is_cpu and (small or not dominant)
    )
    best = _block(problem, grounded) if on_blocks else jacobi
    if not dominant and problem.is_laplacian:
        best = Clusters(problem, on_blocks).added_to(best)
    return Inverses(jacobi if choice == "jacobi" else best if isinstance(choice, str) else choice, best)


def _block(problem: Problem, grounded: Array) -> Preconditioner:
    """Approximate Cholesky where that applies; else exact factors of a small block, and the diagonal of a large."""
    links, is_laplacian = problem.links[0], problem.is_laplacian
    with problem.ranks.checking():
        pivots = flat(problem.pivots).copy()
        pivots[grounded] *= 2
        links = (links + links.T) / 2  # it may be symmetric only to rounding
        if links.nnz and is_laplacian:
            result = _approximate(problem, links, np.maximum(pivots, -(links @ np.ones(len(pivots)))))
        elif links.nnz and problem.rows.nodes.count <= SMALL:
            factors = factorize(as_operator(csr_array(links + diags_array(pivots))))
            result = _by_columns(lambda columns: factors.solve(columns.T).T)
        else:
            result = (1 / problem.pivots).mul
    problem.ranks.agree("has its preconditioner")
    return result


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
