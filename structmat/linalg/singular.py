"""Recognising singular matrices, also where rounding has left every pivot non-zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, maximum_bipartite_matching
from torch.linalg import LinAlgError

from .._util.arrays import Array
from .assembly import Assembly

ADVICE = "Add to the diagonal with add_diagonal, or fix a node of each connected component with fixed=."


def nonzeros(assembly: Assembly) -> Any:
    matrix = assembly.matrix.copy()
    matrix.eliminate_zeros()
    return matrix


def require_anchored(assembly: Assembly) -> None:
    """Raise if the rows, or the columns, of a strongly connected component sum to zero, as a Laplacian's do."""
    labels, ones = None, np.ones(assembly.size)
    for side, lines in (("rows", assembly.rows), ("columns", assembly.cols)):
        rounding = assembly.eps * np.sqrt(np.bincount(lines, minlength=assembly.size))
        rounding *= np.bincount(lines, np.abs(assembly.values), assembly.size)
        if (np.abs(np.bincount(lines, assembly.values, assembly.size)) > rounding).all():
            continue
        if labels is None:
            labels = connected_components(nonzeros(assembly), connection="strong")[1]
            inside = assembly.values * (labels[assembly.rows] == labels[assembly.cols])
            magnitudes = csr_array(
                (np.abs(inside), assembly.cols, assembly.matrix.indptr), assembly.matrix.shape
            )
        rounding = np.minimum(rounding, (magnitudes if side == "rows" else magnitudes.T) @ ones / 2)
        anchors = np.bincount(labels, np.abs(np.bincount(lines, inside, assembly.size)) > rounding)
        if not anchors.all():
            members = np.flatnonzero(labels == anchors.argmin())
            which, node = assembly.locate(members[0])
            raise LinAlgError(
                f"{which} is singular: the connected component of node {node}, of size {len(members)}, has no "
                f"fixed node, and its {side} sum to zero in {assembly.problem.theta.dtype}, as a Laplacian's "
                f"do. {ADVICE}"
            )


def require_matching(assembly: Assembly) -> None:
    """Raise if the zeros alone make the matrix singular. SuperLU must not see such a matrix."""
    if assembly.diagonal.all():
        return
    partners = maximum_bipartite_matching(nonzeros(assembly), perm_type="column")
    if (partners < 0).any():
        which, node = assembly.locate(partners.argmin())
        raise LinAlgError(
            f"{which} is singular: it has too few non-zero entries to give row {node} a pivot. {ADVICE}"
        )


def require_regular(assembly: Assembly, solve: Callable[[Array, bool], Array]) -> None:
    """Raise if changing each entry by its rounding error can make the matrix singular.

    That change is about 1 / ρ(|A⁻¹| |A|), which no scaling of rows or columns affects. Near a singular
    matrix A⁻¹ has almost rank one, so one step of the power method from its null vectors finds ρ.
    """
    problem, magnitudes = assembly.problem, assembly.magnitudes
    if assembly.dominance * problem.condition_limit > 16:
        return
    noise = np.random.default_rng(0).standard_normal(assembly.size)
    with np.errstate(all="ignore"):
        start = noise * np.sqrt(magnitudes @ np.ones(assembly.size))
        right = solve(start, False)
        left = solve(np.copysign(np.sqrt(magnitudes.T @ np.ones(assembly.size)), right), True)
        before = magnitudes @ np.abs(right)
        after = magnitudes @ np.abs(solve(np.copysign(before, left), False))
        weights = np.abs(left)
        old, new = assembly.per_matrix(weights * before), assembly.per_matrix(weights * after)
        condition = np.nan_to_num(new / np.where(old == 0, 1, old), nan=np.inf, posinf=np.inf)
        residual = assembly.per_matrix(np.abs(assembly.matrix @ right - start))
        residual /= np.maximum(assembly.per_matrix(before), np.finfo(float).tiny)
    if condition.max() >= problem.condition_limit:
        wider = "" if assembly.eps < 1e-10 else " If it is only ill-conditioned, use float64."
        raise LinAlgError(
            f"{problem.which(int(condition.argmax()))} is singular to the precision of {problem.theta.dtype}: "
            f"its condition number, at the best scaling, is about {condition.max():.1e}. {ADVICE}{wider}"
        )
    if residual.max() > 1e-9 + 16 * assembly.eps:
        raise LinAlgError(
            f"{problem.which(int(residual.argmax()))} has no stable factorisation: a trial solve left the "
            f"relative residual {residual.max():.1e}. Use solve with method='gmres'."
        )
