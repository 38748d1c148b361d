"""The derivatives of one matrix's eigenvectors, and what becomes of them at a repeated eigenvalue.

Take a loss with the gradients g in the values and G in the vectors, and A = Vᵀ G. Within the span of V its gradient
in W is V S Vᵀ, where Sᵢᵢ = gᵢ and Sᵢⱼ = (Aᵢⱼ − Aⱼᵢ) / 2 (λⱼ − λᵢ). At a repeated eigenvalue that is 0 / 0, if the
loss does not depend on the basis. But then neither S nor A does, and the basis is in general position. So a linear
relation between their diagonals holds for the whole blocks, and two of these can be recognised:

- all g are equal, as for a function of the eigenvalues plus one of their subspace: S = g I;
- g = c · diag A, as for any function of V f(Λ) Vᵀ: S = c A.

Anything else raises. All is done in the terms of `Pencil`'s C and B. For complex matrices, read each transpose as
the adjoint.
"""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from .pencil import SAME, Pencil, without
from .solvers.krylov.cg import NotDefinite, conjugate_gradients
from .solvers.krylov.correction import Correction

_CUT = (
    "The eigenvectors have no derivative that can be found, since the last of the k eigenvalues is repeated, or "
    "nearly so, beyond them. Raise k to take in all its copies, or leave its vectors out of the loss."
)


def pull_back(pencil: Pencil, gradients: Tensor) -> Tensor:
    """From G with g as a last row, `(count, n + 1, k)`, to X above Y, `(count, 2 n, k)`.

    The gradient in W is then the symmetric part of X Vᵀ, and that in M the symmetric part of −(X Λ + Y) Vᵀ.
    """
    g, b, basis = pencil.sign * gradients[:, -1].real, pencil.roots * gradients[:, :-1], pencil.basis
    eps, gaps = pencil.system.eps, pencil.levels - pencil.levels[:, None]
    same, own = pencil.are_same(pencil.levels[:, None], pencil.levels), _identity(pencil)
    A, outside = basis.mH @ b, _outside(pencil, b)
    # What rounding in the caller's dtype is relative to, for each A + Aᵀ.
    sizes = (pencil.vectors.abs().square().T @ gradients[:, :-1].abs().square()).sqrt() + A.abs()
    sizes, skew = sizes + sizes.mT, (A - A.mH).abs().masked_fill(own, 0)
    is_symmetric = ~(skew > _tolerance(pencil) * sizes + 8 * eps * sizes.amax((1, 2), keepdim=True))
    if (same & ~is_symmetric).any():
        raise _repeated(
            pencil,
            same & ~is_symmetric,
            "the loss depends on the basis of its eigenvectors, so it has no derivative. Use a loss of their "
            "subspace, or break the symmetry with a little noise in theta.",
        )
    # Where a small gap magnifies rounding until it matters beside the whole gradient, the limit is the better value.
    slight = max(1e3 * eps, 1e-9)
    quotients, cancelled = A / gaps.masked_fill(same, torch.inf), skew <= slight * sizes
    # A Laplacian's constant vectors, also after a shift, can have by far the largest part. None reaches the weights.
    is_left_out = pencil.are_same(pencil.levels, 0 * pencil.levels) | same[pencil.levels.argmin()]
    trusted = (quotients + quotients.mH).masked_fill(cancelled | is_left_out[:, None], 0).abs().amax(1)
    parts = torch.stack([trusted, g.abs(), outside.norm(dim=1)]).masked_fill(is_left_out, 0)
    largest = parts.amax((0, 2))[:, None, None]
    span = pencil.levels.abs().clamp(min=pencil.scale / 100)
    is_near = cancelled & (gaps.abs() < 10 * slight * span)
    # These are worst cases. Actual errors are mostly a tenth of them or less.
    for error in (min(eps**0.5, 1e-4), 1e-3, 1e-2):
        merged = same | (is_near & (eps * sizes > error * largest * gaps.abs()))
        merged = merged | merged.mT
        limits, known = _limits(pencil, g, (A + A.mH) / 2, merged, same)
        if known.all():
            break
    else:
        raise _repeated(
            pencil,
            ~known[..., None],
            "the gradients of its copies and their vectors do not determine the gradient of this loss. Call eigsh "
            "once for each function V f(Λ) Vᵀ, use expm_multiply for a heat kernel, or work in float64 with a "
            "little noise in theta.",
        )
    S = torch.where(merged, limits, quotients)
    X = basis @ torch.where(own, g[:, None], S) - outside
    return (pencil.roots * torch.stack([pencil.sign * X, basis @ (merged * A) / 2], 1)).flatten(1, 2)


def _limits(pencil: Pencil, g: Tensor, A: Tensor, merged: Tensor, same: Tensor) -> tuple[Tensor, Tensor]:
    """S within repeated eigenvalues, and which rows are known. Each is fitted to the pairs `merged` with it."""
    tolerance, floor = _tolerance(pencil), 8 * pencil.system.eps * g.abs().amax(1, keepdim=True)
    gs, diagonals = merged * g[:, None], merged * A.diagonal(0, 1, 2).real[:, None]
    spread = (merged * (gs - g[..., None])).abs().amax(2)
    is_flat = ~(spread > tolerance * gs.abs().amax(2) + floor)
    length = diagonals.norm(dim=2)
    c = ((gs * (diagonals / length[..., None])).sum(2) / length).nan_to_num(0, 0, 0)
    # Two blocks of size 2 whose traces are zero have proportional diagonals in every basis, which proves nothing.
    proof = torch.where(merged.sum(2) == 2, (diagonals.sum(2).abs() / length).nan_to_num(0), 1)
    misfit = (gs - c[..., None] * diagonals).abs().amax(2)
    is_proportional = (misfit <= proof * (tolerance * gs.abs().amax(2) + floor)) & (proof > tolerance)
    # Eigenvalues that are only near keep their own vectors, and a symmetry may make their g equal.
    is_mirrored = (merged * (diagonals - A.diagonal(0, 1, 2).real[..., None])).abs().amax(
        2
    ) <= tolerance * length
    is_mirrored &= ((merged & ~same) * A).abs().amax(2) > tolerance * length
    known = torch.where(is_mirrored & (gs != 0).any(2), False, is_flat | is_proportional)
    return c.masked_fill(is_flat, 0)[..., None] * A, known


def push_forward(pencil: Pencil, changes: Tensor) -> Tensor:
    """From (dW − λ dM) v above dM v, `(count, 2 n, k)`, to dv."""
    change, weighted = (pencil.roots * half for half in changes.tensor_split(2, 1))
    levels, basis, change = pencil.levels, pencil.basis, pencil.sign * change
    A, gaps, same = basis.mH @ change, levels - levels[:, None], pencil.are_same(levels[:, None], levels)
    near = same | (gaps.abs() <= 1e3 * pencil.system.eps * levels.abs())
    sizes = basis.abs().T @ change.abs() + 1e-6 * pencil.scale * (basis.abs().T @ weighted.abs())
    splits = (
        near
        & ~_identity(pencil)
        & (A.abs() > 1e-6 * sizes + 1e-12 * change.norm(dim=1).amax(1)[:, None, None])
    )
    if splits.any():
        raise _repeated(
            pencil,
            splits,
            "this direction splits it, so its eigenvectors have no derivative. Forward mode cannot see whether "
            "the loss depends on them. Use reverse mode.",
        )
    inside = torch.where(same, -basis.mH @ weighted / 2, A / gaps)
    return pencil.roots * (basis @ inside - _outside(pencil, change))


def _identity(pencil: Pencil) -> Tensor:
    return torch.eye(len(pencil.levels), dtype=torch.bool, device=pencil.levels.device)


def _tolerance(pencil: Pencil) -> float:
    """To which an identity must hold in the caller's gradients."""
    return max(1e-6, 1e3 * pencil.system.eps)


def _repeated(pencil: Pencil, flags: Tensor, reason: str) -> LinAlgError:
    value = float(pencil.values[flags.nonzero()[0, 1]])
    return LinAlgError(
        f"The eigenvalue {value:.6g} is repeated, to the precision of {pencil.system.dtype}, and {reason}"
    )


def _outside(pencil: Pencil, b: Tensor) -> Tensor:
    """(C − λ B)⁻¹ on each column of b, `(count, n, k)`, at its own λ, outside the span of the k vectors.

    Nodes of next to no mass are solved for apart, before and after, since their entries are of another size.
    """
    levels, basis = pencil.levels, pencil.basis
    faint = pencil.faint((basis.abs().square() @ pencil.are_same(levels[:, None], levels).to(levels)).sqrt())
    columns = faint.any(0).nonzero().flatten().tolist()
    if not columns:
        return _projected_solve(pencil, b)

    def residual(x: Tensor) -> Tensor:
        return b - torch.stack([pencil.residual(levels, one) for one in x])

    def at_faint(r: Tensor) -> Tensor:
        x = torch.zeros_like(r)
        for j in columns:
            x[..., j] = pencil.solve_at(faint[:, j], levels[j], r[..., j].T).T
        return x

    weighed = pencil.weigh(basis)
    b = without(weighed, basis, b)
    x = at_faint(b)
    x = (
        without(basis, weighed, x) + _projected_solve(pencil, residual(x).masked_fill(faint, 0))
    ).masked_fill(faint, 0)
    return x + at_faint(residual(x))


def _projected_solve(pencil: Pencil, b: Tensor) -> Tensor:
    if pencil.rest is None:
        columns = _by_iteration(pencil, b.transpose(0, 1).flatten(1)[None], pencil.levels.repeat(len(b)))
        return columns[0].unflatten(1, (len(b), -1)).transpose(0, 1)
    levels, basis = pencil.rest
    parts, same = basis.mH @ b, pencil.are_same(levels[:, None], pencil.levels)
    if (same & (parts.abs() > _tolerance(pencil) * b.norm(dim=1, keepdim=True))).any():
        raise LinAlgError(_CUT)
    return basis @ (parts / (levels[:, None] - pencil.levels).masked_fill(same, torch.inf))


def _by_iteration(pencil: Pencil, b: Tensor, levels: Tensor) -> Tensor:
    scale = b.abs().amax(-2, keepdim=True)
    used = (scale.isfinite() & (scale > 0)).flatten()
    x, b, levels = 0 * b, (b / scale)[..., used], levels[used]
    if not b.numel():
        return x
    kept = pencil.factors
    try:
        if kept is None and pencil.shift is not None:
            pencil.factors = pencil.factor(pencil.shift)
        with contextlib.suppress(NotDefinite):
            if (step := _conjugate_gradients(pencil, b, levels)) is not None:
                x[..., used] = step * scale[..., used]
                return x
    finally:
        pencil.factors = kept
    raise LinAlgError(_CUT)


def _conjugate_gradients(pencil: Pencil, b: Tensor, levels: Tensor) -> Tensor | None:
    """At an end of the spectrum, C − λ B is positive outside the k vectors.

    Near `sigma` it is not, but B (C − σ B)⁻¹ (C − λ B) is, since each λ is nearer to σ than all other eigenvalues.
    """
    system, known, weighed = pencil.system, pencil.basis, pencil.weigh(pencil.basis)
    split, join = pencil.matrix.split, pencil.matrix.join
    # The rows of nearly massless nodes are scaled down, since their rounding would fill the residual.
    units = (pencil.matrix.sizes / pencil.mass / pencil.scale).clamp(min=1).rsqrt()
    size = system.norm(split(units * b))

    def project(y: Tensor, is_residual: bool = True) -> Tensor:
        along, duals = (weighed, known) if is_residual else (known, weighed)
        return y[0].addmm_(along, duals.mH @ y[0], alpha=-1)[None]

    def transformed(y: Tensor) -> Tensor:
        return pencil.weigh(project(pencil.invert(project(y.clone())), False))

    def apply(p: Tensor) -> Tensor:
        p = units * join(p)
        if pencil.sigma is None:
            return split(project(pencil.residual(levels, p[0])[None]).mul_(units))
        p = pencil.weigh(p)
        return split(project(p - (levels - (pencil.shift or 0)) * transformed(p)))

    def precondition(r: Tensor) -> Tensor:
        r = join(r) / units
        if pencil.sigma is not None:
            r = pencil.metric.unweigh(r)
        elif pencil.factors is not None:
            r = pencil.invert(r)
        return split(project(r, False).div_(units))

    b = project(project(b.clone()))
    if pencil.sigma is None:
        r, reach, norm = split(b.mul_(units)), size, pencil.scale
    else:
        units, r, norm = torch.ones_like(units), split(transformed(b)), 1.0
        reach = system.norm(r) + size / pencil.scale
    goal = max(1e-10, torch.finfo(r.dtype).eps / 10) * reach
    budget = 20_000 if pencil.factors is None else 300 if pencil.sigma is None else 1000
    step = conjugate_gradients(Correction(system, apply, precondition, r.clone(), goal, budget, 1))[0]
    length = system.norm(step)
    converged = system.norm(r - apply(step)) <= 10 * goal + 1e-14 * norm * length
    return units * join(step) if (converged & (SAME * pencil.scale * length <= size)).all() else None
