"""Recognising singular matrices, also where rounding has left every pivot non-zero."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from .solver import Unsolved
from .system import System

ADVICE = (
    "Add to the diagonal with add_diagonal, fix a node of each connected component with fixed=, or for a bare "
    "Laplacian pass nullspace='constant'."
)


def require_anchored(system: System, suspect: bool = False) -> None:
    """Raise if the rows, or the columns, of a strongly connected component sum to zero, as a Laplacian's do.

    Sums count as zero if they prove the matrix singular. Where it is already `suspect`, and only the cause is to
    be named, they may be as large as the rounding errors of adding them up.
    """
    if system.traits.regular or not system.has_entries:
        return
    values, is_fixed = system.values, system.ones == 0
    for side in ("rows",) if system.traits.symmetric else ("rows", "columns"):
        of_columns = side == "columns"
        rounding = system.line_sizes(of_columns) / system.limit
        if suspect:
            rounding *= system.line_sums(torch.ones_like(values), of_columns).sqrt()
        anchors = (system.line_sums(values, of_columns).abs() > rounding) | is_fixed
        if not system.anywhere(~anchors).any():
            continue
        components = system.components
        if not system.traits.symmetric:  # an entry that leads to another component holds nothing
            inside = values * torch.eq(*system.at_ends(components.names))
            rounding = torch.minimum(rounding, system.line_sums(inside.abs(), of_columns) / 2)
            anchors = (system.line_sums(inside, of_columns).abs() > rounding) | is_fixed
        counts = components.sums(torch.cat([anchors, system.ones], -1))
        if found := system.find(counts[..., :1] == 0, counts[..., 1:]):
            matrix, node, size = found
            raise LinAlgError(
                f"{system.which(matrix)} is singular: the connected component of node {node}, of size "
                f"{size:.0f}, has no fixed node, and its {side} sum to zero, as a Laplacian's do. {ADVICE}"
            )


def require_conditioned(system: System, conditions: Tensor, error: type[LinAlgError] = LinAlgError) -> None:
    """Raise if an estimate of a condition number, `(matrices, 1, k)`, reaches the limit."""
    conditions = conditions.nan_to_num(torch.inf, torch.inf).amax((1, 2))
    if conditions.max() >= system.limit:
        require_anchored(system, suspect=True)
        raise error(
            f"{system.which(int(conditions.argmax()))} is singular to the precision of {system.theta.dtype}: its "
            f"condition number, at the best scaling, is about {float(conditions.max()):.1e}. {ADVICE}"
        )


def require_regular(system: System, solve: Callable[[Tensor, bool], Tensor]) -> None:
    """Raise if changing each entry by its rounding error can make the matrix singular.

    That change is about 1 / ρ(|A⁻¹| |A|), which no scaling of rows or columns affects. Near a singular
    matrix A⁻¹ has almost rank one, so one step of the power method from its null vectors finds ρ.
    """
    traits = system.traits
    if traits.regular:
        return
    if traits.laplacian and traits.symmetric:
        # The inverse has no negative entry, so the signs are known and one solve does it.
        start = system.free(system.sizes.clone())
        right = solve(start, False)
        before = system.apply_magnitudes(right.abs())
        old, new = system.dot(right.abs(), start), system.dot(right.abs(), before)
    else:
        start = system.noise() * system.sizes.sqrt()
        right = solve(start, False)
        left = solve(system.line_sizes(True).sqrt().copysign(right), True)
        before = system.apply_magnitudes(right.abs())
        after = system.apply_magnitudes(solve(before.copysign(left), False).abs())
        old, new = system.dot(left.abs(), before), system.dot(left.abs(), after)
    conditions = new / old.masked_fill(old == 0, 1)
    residuals = (system.apply(right) - start).abs().sum((1, 2)) / before.sum((1, 2)).clamp(min=1e-300)
    allowed = 1e-9 + 16 * torch.finfo(system.theta.dtype).eps
    if ((conditions < system.limit).all() & (residuals <= allowed).all()).item():
        return
    require_conditioned(system, conditions)
    raise Unsolved(
        f"{system.which(int(residuals.argmax()))} has no stable factorisation: a trial solve left the "
        f"relative residual {float(residuals.max()):.1e}. Use solve with method='iterative'."
    )
