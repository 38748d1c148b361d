"""Preconditioners: functions from residuals, `(matrices, n, k)`, to fresh approximate solutions."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from .assembly import indices_of
from .problem import Problem
from .singular import require_anchored, require_conditioned
from .solver import Unsolved

# Where the diagonal dominates by this much, it takes less time than approximate Cholesky does to be made.
_JACOBI_DOMINANCE = 1e-3


class Preconditioner(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    #: The iterations between two tests for the end, each of which waits for the device.
    stride: int = 8
    #: Whether it is within a small factor of W⁻¹ in every direction, so that it turns a residual into an error.
    faithful: bool = False


def make_preconditioner(problem: Problem, choice: str | Callable[[Tensor], Tensor]) -> Preconditioner:
    if callable(choice):
        return Preconditioner(lambda r: problem.free(choice(r)))
    traits = problem.traits
    suits = traits.laplacian and traits.symmetric and traits.positive_diagonal and problem.is_listable
    if choice == "laplacian":
        if not suits:
            require_anchored(problem)
            raise ValueError(
                "preconditioner='laplacian' needs a sparse symmetric matrix with no positive entry off the "
                "diagonal and no row that sums to less than zero, but this one is not of that kind. Use "
                "preconditioner='jacobi', or pass a function."
            )
        return approximate_cholesky(problem)
    if choice == "auto" and suits and traits.dominance < _JACOBI_DOMINANCE and is_installed():
        return approximate_cholesky(problem)
    return jacobi(problem)


def is_installed() -> bool:
    return importlib.util.find_spec("approx_chol") is not None


def jacobi(problem: Problem) -> Preconditioner:
    pivots = problem.diagonal
    return Preconditioner(torch.where((pivots == 0).any(-2, keepdim=True), 1, 1 / pivots).mul)


def approximate_cholesky(problem: Problem) -> Preconditioner:
    """It is made and applied on the host. A fixed node's row is one of the identity."""
    if not is_installed():
        raise ImportError(
            "preconditioner='laplacian' needs the approx-chol package. Install it with: pip install approx-chol"
        )
    import approx_chol

    rows, cols, places = indices_of(problem.pattern)
    starts, on_diagonal = np.searchsorted(rows, np.arange(problem.n + 1)), np.flatnonzero(rows == cols)
    # Rounding may have left a row's sum a little below zero.
    diagonals = (problem.diagonal - problem.sums.clamp(max=0))[..., 0].numpy(force=True)
    factors = []
    for values, diagonal in zip(problem.symmetric_values.numpy(force=True), diagonals, strict=True):
        data = np.minimum(values[places], 0, dtype=np.float64)
        data[on_diagonal] = 0
        matrix = csr_array((data, cols.astype(np.int32), starts.astype(np.int32)), (problem.n, problem.n))
        if len(on_diagonal) == problem.n:
            matrix.data[on_diagonal] = diagonal
        else:
            matrix.setdiag(diagonal)
        matrix.eliminate_zeros()
        try:
            factors.append(approx_chol.factorize(matrix))
        except ValueError as error:
            raise Unsolved(
                f"approx-chol refused the matrix: {error}. Use preconditioner='jacobi'."
            ) from error

    def apply(r: Tensor) -> Tensor:
        columns = r.mT.to("cpu", torch.float64).contiguous().numpy()
        solved = [factor.matvec(c) for factor, part in zip(factors, columns, strict=True) for c in part]
        z = torch.from_numpy(np.stack(solved) if len(solved) > 1 else solved[0]).view(columns.shape)
        return problem.free(z.mT.to(r).contiguous())

    if not problem.traits.regular:
        # W⁻¹ |W| 1 is at least 1 everywhere. On a component without an anchor the factor gives mean zero instead.
        growth = apply(problem.free(problem.sizes.clone()))
        floating = (growth < 0.01 * problem.ones()).any(-2, keepdim=True)
        require_conditioned(problem, growth.amax(-2, keepdim=True).masked_fill(floating, torch.inf))
    return Preconditioner(apply, stride=1, faithful=True)
