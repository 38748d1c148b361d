"""Preconditioners: functions from residuals, `(matrices, n, k)`, to fresh approximate solutions."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import Array
from .networks import Network, networks_of
from .problem import Problem
from .singular import require_anchored, require_conditioned
from .solver import Unsolved

# Where the diagonal dominates by this much, it takes less time than approximate Cholesky does to be made.
_JACOBI_DOMINANCE = 1e-3
# From this many nodes on, `"auto"` halves the graph so many times before it is factored.
MERGE_FROM, MERGES = 5000, 3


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
        return approximate_cholesky(problem, 0)
    if choice == "auto" and suits and traits.dominance < _JACOBI_DOMINANCE and is_installed():
        return approximate_cholesky(problem, MERGES if problem.n >= MERGE_FROM else 0)
    return jacobi(problem)


def is_installed() -> bool:
    return importlib.util.find_spec("approx_chol") is not None


def jacobi(problem: Problem) -> Preconditioner:
    pivots = problem.diagonal
    return Preconditioner(torch.where((pivots == 0).any(-2, keepdim=True), 1, 1 / pivots).mul)


def approximate_cholesky(problem: Problem, merges: int) -> Preconditioner:
    """It is made and applied on the host, after merging tightly joined nodes up to `merges` times.

    Factoring takes as long as a hundred iterations, so a graph of an eighth of the size saves most of the time.
    """
    if not is_installed():
        raise ImportError(
            "preconditioner='laplacian' needs the approx-chol package. Install it with: pip install approx-chol"
        )
    solvers, conditions = [], []
    for network in networks_of(problem):
        small, groups = network.shrunk(merges)
        factor = _factor(small)
        solvers.append(factor if groups is None else network.around(factor, groups))
        if not problem.traits.regular:
            # W⁻¹ times the masses is at least 1. On a component without an anchor, the factor gives mean zero.
            growth = factor(small.masses)
            conditions.append(2 * growth.max(initial=0) if (growth > 0.01).all() else np.inf)
    if conditions:
        require_conditioned(problem, problem.theta.new_tensor(conditions)[:, None, None])

    def apply(r: Tensor) -> Tensor:
        columns = r.mT.to("cpu", torch.float64).contiguous().numpy()
        solved = [solver(column) for solver, part in zip(solvers, columns, strict=True) for column in part]
        z = torch.from_numpy(np.stack(solved) if len(solved) > 1 else solved[0]).view(columns.shape)
        return z.mT.to(r).contiguous().mul_(problem.ones)

    return Preconditioner(apply, stride=1, faithful=True)


def _factor(network: Network) -> Callable[[Array], Array]:
    import approx_chol

    if not len(network.leaks):
        return np.copy
    try:
        return approx_chol.factorize(network.matrix()).matvec
    except ValueError as error:
        raise Unsolved(f"approx-chol refused the matrix: {error}. Use preconditioner='jacobi'.") from error
