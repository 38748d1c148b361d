"""The direct solver: SciPy's SuperLU factors the matrix, and our kernels substitute."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from scipy.sparse import csc_array
from scipy.sparse.linalg import splu
from torch import Tensor
from torch.linalg import LinAlgError

from .._util.arrays import Array
from .assembly import Assembly
from .factors import Factors, Triangle
from .problem import Problem, Solver
from .singular import ADVICE, nonzeros, require_anchored, require_matching, require_regular


class Direct(Solver):
    """L D Lᵀ if the matrices are symmetric positive definite, and LU otherwise, always in float64."""

    def __init__(self, problem: Problem) -> None:
        self.assembly = assembly = Assembly(problem)
        require_anchored(assembly)
        require_matching(assembly)
        self.factors = _definite_factors(assembly) or _general_factors(assembly)
        require_regular(assembly, self._solve_free)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None) -> Tensor:
        return self.factors.solve(b, transpose)

    def _solve_free(self, b: Array, transpose: bool) -> Array:
        nodes, problem = self.assembly.nodes, self.assembly.problem
        full = np.zeros((len(problem.theta) * problem.n, 1))
        full[nodes, 0] = b
        return self.factors.solve(torch.from_numpy(full), transpose).numpy()[nodes, 0]

    def logdet(self) -> Tensor:
        """One value a matrix."""
        assembly = self.assembly
        if self.factors.upper is not None:
            cause = "not symmetric" if assembly.symmetric is None else "symmetric but not positive definite"
            which = "this one" if len(assembly.problem.theta) == 1 else "one of this batch"
            raise LinAlgError(
                f"logdet needs a triangular pattern or a symmetric positive definite matrix, but {which} is "
                f"{cause}. Use a symmetric pattern, and make the diagonal large enough with add_diagonal."
            )
        logs = assembly.per_matrix(np.log(self.factors.pivots)[self._positions()])
        return torch.from_numpy(logs).to(assembly.problem.theta)

    def inverse_entries(self) -> Tensor:
        """After `logdet`: its gradient in the result of `entries`, `(matrices, nnz)`."""
        assembly, position = self.assembly, self._positions()
        theta = assembly.problem.theta
        result = np.zeros((len(theta), assembly.problem.pattern.nnz))
        result.ravel()[assembly.places] = self.factors.inverse_at(
            position[assembly.rows], position[assembly.cols]
        )
        return torch.from_numpy(result).to(theta)

    def _positions(self) -> Array:
        """Where each of the assembly's rows lies in the factors."""
        return np.argsort(self.factors.rows)


def _superlu(matrix: Any, pivots_on_diagonal: bool) -> Any:
    """`None` if a pivot is exactly zero."""
    if max(matrix.nnz, matrix.shape[0]) >= 2**31:
        raise MemoryError(f"SuperLU takes under 2**31 entries, not {matrix.nnz}. Use method='iterative'.")
    matrix = csc_array(
        (matrix.data, matrix.indices.astype(np.intc), matrix.indptr.astype(np.intc)), matrix.shape
    )
    # Minimum degree gives the least fill, but takes quadratic time around a hub, which COLAMD sets aside.
    has_hub = np.diff(matrix.indptr).max() > max(1000, 10 * matrix.shape[0] ** 0.5)
    try:
        return splu(
            matrix,
            permc_spec="MMD_AT_PLUS_A" if pivots_on_diagonal and not has_hub else "COLAMD",
            diag_pivot_thresh=0.0 if pivots_on_diagonal else 1.0,
            relax=1,
            panel_size=4,
            options={"SymmetricMode": pivots_on_diagonal},
        )
    except (RuntimeError, MemoryError, SystemError) as error:
        if "singular" in str(error):
            return None
        raise MemoryError(
            f"SuperLU found no room for the factors of a matrix with {matrix.shape[0]:,} rows ({error!r}). "
            "Use solve with method='iterative'."
        ) from error


def _definite_factors(assembly: Assembly) -> Factors | None:
    if not assembly.size:
        return Factors(Triangle.identity(0), np.ones(0), None, assembly.nodes, assembly.nodes)
    if (assembly.diagonal <= 0).any() or assembly.symmetric is None:
        return None
    lu = _superlu(assembly.symmetric.T, True)
    if lu is None or not np.array_equal(lu.perm_r, lu.perm_c):
        return None
    pivots, order = lu.U.diagonal(), assembly.nodes[np.argsort(lu.perm_c)]
    return Factors(Triangle.of(lu.L, True), pivots, None, order, order) if (pivots > 0).all() else None


def _general_factors(assembly: Assembly) -> Factors:
    # Rows are scaled by powers of two, so that their units do not decide the pivots.
    matrix = nonzeros(assembly)
    exponents = np.frexp(np.maximum.reduceat(np.abs(matrix.data), matrix.indptr[:-1]))[1]
    matrix.data = np.ldexp(matrix.data, -np.repeat(exponents, np.diff(matrix.indptr)))
    lu = _superlu(matrix.tocsc(), assembly.dominance > -16 * assembly.eps)
    if lu is None:
        which = "The matrix" if len(assembly.problem.theta) == 1 else "A matrix of the batch"
        raise LinAlgError(f"{which} is singular: its factorisation met a pivot of exactly zero. {ADVICE}")
    rows, cols = np.argsort(lu.perm_r), np.argsort(lu.perm_c)
    lower, upper, pivots, exponents = lu.L, lu.U, lu.U.diagonal(), exponents[rows]
    with np.errstate(over="ignore"):
        upper.data /= pivots[upper.indices]
        lower.data = np.ldexp(
            lower.data, exponents[lower.indices] - np.repeat(exponents, np.diff(lower.indptr))
        )
        pivots = np.ldexp(pivots, exponents)
    return Factors(
        Triangle.of(lower, True),
        pivots,
        Triangle.of(upper, False),
        assembly.nodes[rows],
        assembly.nodes[cols],
    )
