"""What singular means, for every method: rounding errors could make the determinant zero.

Those are the errors of the entries in the precision that solvers work in, up to `System.limit`, and those of θ and
the pattern's constants in the caller's. The two differ for a Laplacian: it stays one however its weights are rounded,
but not if its degrees are parameters too.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import LinAlgError

from .._util.arrays import number_groups
from .._util.cache import cached
from ..pattern.structure import Structure
from .solver import Unsolved
from .system import System

ADVICE = (
    "Add to the diagonal with add_diagonal, fix a node of each connected component with fixed=, or for a bare "
    "Laplacian pass nullspace='constant'."
)
# A normal draw is smaller than this once in 100,000 times.
_LEAST_DRAW = 1e-5


def require_anchored(system: System, suspect: bool = False) -> None:
    """Raise if the rows, or the columns, of a strongly connected component sum to zero, as a Laplacian's do.

    Sums count as zero if they prove the matrix singular. Where it is already `suspect`, and only the cause is to
    be named, they may be as large as the rounding errors of adding them up.
    """
    if system.traits.regular or not system.has_entries:
        return
    values, is_fixed = system.values, system.ones == 0
    for side in ("rows",) if system.traits.closely_symmetric else ("rows", "columns"):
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


def require_regular(
    system: System, solve: Callable[[Tensor, bool], Tensor], exact: bool = True, is_stable: bool = True
) -> None:
    """Raise if the matrix is singular; or if `solve` should be `exact`, and is not.

    Unless its method `is_stable`, its errors must also be too small to make or to hide a singular matrix.

    The least change of each entry that makes it singular is about 1 / ρ(|A⁻¹| |A|) of that entry, which no scaling
    of rows or columns affects. Near a singular matrix A⁻¹ has almost rank one, so one step of the power method from
    its null vectors finds ρ.
    """
    traits = system.traits
    if traits.regular:
        return
    # A symmetric Laplacian's inverse has no negative entry, so the signs are known and one solve does it.
    is_signed = not (traits.laplacian and traits.symmetric)
    start = system.noise() * system.sizes.sqrt() if is_signed else system.free(system.sizes.clone())
    left = right = trial = solve(start, False)
    columns, residuals = system.line_sizes(not traits.closely_symmetric), trial.new_zeros(system.count)
    if exact:
        scale = (columns * trial.abs()).sum((1, 2)).clamp(min=1e-300)
        residuals = (system.apply(trial) - start).abs().sum((1, 2)) / scale

    def judge(conditions: Tensor) -> tuple[bool, Tensor]:
        """Whether all is well, and whether the trial was exact."""
        allowed = 1e-9 if is_stable else (0.05 / conditions.flatten()).clamp(max=1e-11)
        is_exact = (residuals <= allowed + 16 * torch.finfo(system.theta.dtype).eps).all()
        return bool((conditions < suspect_from(system)).all() & is_exact), is_exact

    if is_signed and exact:
        # Each value of the trial is a normal draw times the norm of a row of A⁻¹ √sizes, which bounds that row of
        # |A⁻¹| |A|. Most matrices are so far from singular that this settles it.
        bound = system.largest(trial) * system.dot(system.sizes, system.ones).sqrt() / _LEAST_DRAW
        if judge(bound)[0]:
            return
    before = system.apply_magnitudes(trial.abs())
    if is_signed:
        left = solve(system.free(columns.sqrt().copysign(trial)), True)
        right = solve(before.copysign(left), False)
        start, before = before, system.apply_magnitudes(right.abs())
    old, new = system.dot(left.abs(), start), system.dot(left.abs(), before)
    old = old.masked_fill(old == 0, 1)
    conditions = new / old
    is_fine, is_exact = judge(conditions)
    if is_fine:
        return
    if is_stable or is_exact:
        require_conditioned(system, conditions)
    if not is_exact:
        raise Unsolved(
            f"{system.which(int(residuals.argmax()))} has no stable factorisation: a trial solve left the "
            f"relative residual {float(residuals.max()):.1e}. Use solve with method='iterative'."
        )
    conditions = torch.minimum(conditions, rounded_share(system, left, right) / old).flatten()
    if conditions.max() * system.eps >= 1:
        raise LinAlgError(
            f"{system.which(int(conditions.argmax()))} is singular to the precision of {system.dtype}: its "
            f"condition number is about {float(conditions.max()):.1e}, so rounding errors decide the "
            f"result. {ADVICE} Or make theta and the pattern's constants in double precision."
        )


def suspect_from(system: System) -> float:
    """The condition number below which no matrix is singular."""
    return min(1 / system.eps, system.limit)


def rounded_share(system: System, left: Tensor, right: Tensor) -> Tensor:
    """The sum of the magnitudes of what each rounded number adds to leftᵀ·W·right, `(matrices, 1, 1)`.

    Those are parameters, and the pattern's own constants, such as a finite element's matrix.
    """
    theta, is_inexact = system.theta, torch.ones_like(system.theta[0])
    for span in system.exact:
        is_inexact[span] = 0
    share = (system.outer(left, right) * theta * is_inexact * _is_rounded(theta)).abs().sum(-1)
    right = system.at_columns(right)
    if system.is_listable and (found := cached(system.pattern._structure, _rounded_terms, system.device)):
        rows, cols, params, coefs, numbers = found
        terms = F.pad(theta * is_inexact, (0, 1), value=1)[:, params] * coefs
        terms *= (left[:, rows] * right[:, cols]).sum(-1)
        share += torch.zeros_like(terms).index_add_(1, numbers, terms).abs().sum(-1)
    return system.total(share[:, None, None])


def _is_rounded(values: Tensor) -> Tensor:
    """Not what was derived in double precision, nor what leaves its last 8 bits unused, as small integers do."""
    single = values.float()
    return (single == values) & (single.view(torch.int32) & 0xFF != 0)


def _rounded_terms(structure: Structure, device: torch.device) -> tuple[Tensor, ...]:
    """Their rows, columns, parameters and coefficients, and which rounded number each coefficient is.

    A parameter's coefficients of one magnitude were rounded alike, as a spring's four are.
    """
    if structure.terms.has_only_signs():
        return ()
    terms = structure.terms.listed()
    terms = terms.take(_is_rounded(torch.tensor(terms.coefs, device="cpu")).numpy())
    numbers = number_groups(terms.params, np.unique(np.abs(terms.coefs), return_inverse=True)[1])[0]
    parts = terms.rows, terms.cols, terms.params, terms.coefs, numbers
    return tuple(torch.tensor(part, device=device) for part in parts) if terms.n_terms else ()
