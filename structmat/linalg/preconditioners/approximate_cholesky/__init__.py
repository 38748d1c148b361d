"""Approximate Cholesky factors of a Laplacian-like matrix, made and applied on the host."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._util.arrays import Array
from ...singular import require_anchored, rounded_share, suspect_from
from ...solver import Preconditioner, Unsolved
from ...system import System
from .. import jacobi

# From this many nodes on, `"auto"` halves the graph so many times before it is factored. Factoring takes as
# long as a hundred iterations, so a graph of an eighth of the size saves most of the time.
MERGE_FROM, MERGES = 5000, 3


def is_installed() -> bool:
    return importlib.util.find_spec("approx_chol") is not None


def _suits(system: System) -> bool:
    return system.traits.laplacian and system.traits.may_be_definite and system.is_listable


def applies(system: System) -> bool:
    return _suits(system) and not jacobi.is_dominant(system) and is_installed()


def make(system: System, named: bool) -> Preconditioner:
    if not _suits(system):
        require_anchored(system)
        raise ValueError(
            "preconditioner='laplacian' needs a sparse symmetric matrix with no positive entry off the "
            "diagonal and no row that sums to less than zero, but this one is not of that kind. Use "
            "preconditioner='jacobi', or pass a function."
        )
    if not is_installed():
        raise ImportError(
            "preconditioner='laplacian' needs the approx-chol package. Install it with: pip install approx-chol"
        )
    from .networks import networks_of

    solvers, condition = [], 1.0
    for network in networks_of(system):
        small, groups = network.shrunk(0 if named or system.n < MERGE_FROM else MERGES)
        factor = _factor(small)
        solvers.append(factor if groups is None else network.around(factor, groups))
        if not system.traits.regular:
            growth = factor(small.masses)
            if not small.is_anchored(growth):  # the factor has lost a leak, or there is none
                return jacobi.make(system)
            condition = max(condition, 2 * growth.max(initial=0))

    def apply(r: Tensor) -> Tensor:
        columns = r.mT.cpu().double().contiguous().numpy()
        solved = [solver(column) for solver, part in zip(solvers, columns, strict=True) for column in part]
        z = torch.from_numpy(np.stack(solved) if len(solved) > 1 else solved[0]).view(columns.shape)
        return z.mT.to(r).contiguous().mul_(system.ones)

    return Preconditioner(apply, stride=1, faithful=_is_faithful(system, apply, condition))


def _is_faithful(system: System, apply: Callable[[Tensor], Tensor], condition: float) -> bool:
    """Not where its own guess of the `condition` number is near singular: there the solver must find out."""
    # The networks leave out what rounding left of a row's sum below zero, and that must not matter.
    if not system.traits.closely_symmetric or float((-system.sums / system.sizes).max()) * condition >= 0.25:
        return False
    if 16 * condition < suspect_from(system):
        return True
    if 16 * condition >= system.limit:
        return False
    start = system.ones * system.sizes
    growth = apply(start)
    return bool((16 * system.eps * rounded_share(system, growth, growth) <= system.dot(growth, start)).all())


def _factor(network: Any) -> Callable[[Array], Array]:
    import approx_chol

    if not len(network.leaks):
        return np.copy
    try:
        return approx_chol.factorize(network.matrix()).matvec
    except ValueError as error:
        raise Unsolved(f"approx-chol refused the matrix: {error}. Use preconditioner='jacobi'.") from error
