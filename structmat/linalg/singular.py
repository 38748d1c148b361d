"""Recognising singular matrices, also where rounding has left every pivot non-zero."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components, maximum_bipartite_matching
from torch import Tensor
from torch.linalg import LinAlgError

from .assembly import Assembly
from .krylov import dot
from .problem import Problem
from .solver import Unsolved

ADVICE = (
    "Add to the diagonal with add_diagonal, fix a node of each connected component with fixed=, or for a bare "
    "Laplacian pass nullspace='constant'."
)


def require_anchored(problem: Problem, suspect: bool = False, assembly: Assembly | None = None) -> None:
    """Raise if the rows, or the columns, of a strongly connected component sum to zero, as a Laplacian's do.

    Sums count as zero if they prove the matrix singular. Where it is already `suspect`, and only the cause is to
    be named, they may be as large as the rounding errors of adding them up.
    """
    if problem.traits.regular or not (assembly or problem.is_listable):
        return
    assembly, labels = assembly or Assembly(problem), None
    precision = 1 / problem.limits.numpy(force=True).ravel()[assembly.nodes // problem.n]
    for side, lines in (("rows", assembly.rows), ("columns", assembly.cols)):
        rounding = precision * np.bincount(lines, np.abs(assembly.values), assembly.size)
        if suspect:
            rounding *= np.sqrt(np.bincount(lines, minlength=assembly.size))
        if (np.abs(np.bincount(lines, assembly.values, assembly.size)) > rounding).all():
            continue
        if labels is None:
            labels = connected_components(assembly.nonzeros(), connection="strong")[1]
            inside = assembly.values * (labels[assembly.rows] == labels[assembly.cols])
        rounding = np.minimum(rounding, np.bincount(lines, np.abs(inside), assembly.size) / 2)
        anchors = np.bincount(labels, np.abs(np.bincount(lines, inside, assembly.size)) > rounding)
        if not anchors.all():
            members = np.flatnonzero(labels == anchors.argmin())
            which, node = assembly.locate(members[0])
            raise LinAlgError(
                f"{which} is singular: the connected component of node {node}, of size {len(members)}, has no "
                f"fixed node, and its {side} sum to zero in {problem.dtype}, as a Laplacian's do. {ADVICE}"
            )


def require_matching(assembly: Assembly) -> None:
    """Raise if the zeros alone make the matrix singular. SuperLU must not see such a matrix."""
    if assembly.problem.diagonal.all():
        return
    partners = maximum_bipartite_matching(assembly.nonzeros(), perm_type="column")
    if (partners < 0).any():
        which, node = assembly.locate(partners.argmin())
        raise LinAlgError(
            f"{which} is singular: it has too few non-zero entries to give row {node} a pivot. {ADVICE}"
        )


def require_conditioned(problem: Problem, conditions: Tensor, error: type[LinAlgError] = LinAlgError) -> None:
    """Raise if an estimate of a condition number, `(matrices, 1, k)`, reaches its limit."""
    conditions = conditions.nan_to_num(torch.inf, torch.inf)
    excess = (conditions / problem.limits).amax((1, 2))
    if excess.max() >= 1:
        require_anchored(problem, suspect=True)
        worst = int(excess.argmax())
        wider = " If it is only ill-conditioned, use float64." if problem.limits[worst] < 1e10 else ""
        raise error(
            f"{problem.which(worst)} is singular to the precision of {problem.dtype}: its condition number, at "
            f"the best scaling, is about {float(conditions[worst].max()):.1e}. {ADVICE}{wider}"
        )


def require_regular(problem: Problem, solve: Callable[[Tensor, bool], Tensor]) -> None:
    """Raise if changing each entry by its rounding error can make the matrix singular.

    That change is about 1 / ρ(|A⁻¹| |A|), which no scaling of rows or columns affects. Near a singular
    matrix A⁻¹ has almost rank one, so one step of the power method from its null vectors finds ρ.
    """
    traits = problem.traits
    if traits.regular:
        return
    if traits.laplacian and traits.symmetric:
        # The inverse has no negative entry, so the signs are known and one solve does it.
        start = problem.free(problem.sizes.clone())
        right = solve(start, False)
        before = problem.apply_magnitudes(right.abs())
        old, new = dot(right.abs(), start), dot(right.abs(), before)
    else:
        start = problem.noise() * problem.sizes.sqrt()
        right = solve(start, False)
        left = solve(problem.column_sizes().sqrt().copysign(right), True)
        before = problem.apply_magnitudes(right.abs())
        after = problem.apply_magnitudes(solve(before.copysign(left), False).abs())
        old, new = dot(left.abs(), before), dot(left.abs(), after)
    conditions = new / old.masked_fill(old == 0, 1)
    residuals = (problem.apply(right) - start).abs().sum((1, 2)) / before.sum((1, 2)).clamp(min=1e-300)
    if ((conditions < problem.limits).all() & (residuals <= 1e-9 + 16 * problem.eps).all()).item():
        return
    require_conditioned(problem, conditions)
    raise Unsolved(
        f"{problem.which(int(residuals.argmax()))} has no stable factorisation: a trial solve left the "
        f"relative residual {float(residuals.max()):.1e}. Use solve with method='gmres'."
    )
