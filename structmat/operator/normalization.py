"""Normalisations and Laplacians, which stay finite wherever a plain division by the degree does."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._util.cache import cached
from .._util.modes import can_inspect
from ..kernels.plan import accumulator
from ..kernels.sums import row_sums
from ..pattern import Pattern, algebra, derived
from ..pattern.entries import has_single_terms, splits_into_runs
from ..pattern.structure import Structure
from ..pattern.terms import COL, PARAM, ROW
from .arithmetic import Matrix, add_diagonal, entries, scale

KINDS = ("row", "col", "sym", "abs", "softmax", "edge_softmax")
#: From one value per row to one per column, where the matrix is only some rows of a square one.
Spread = Callable[[Tensor], Tensor] | None
_NO_SHIFT = 20  # up to this size, scores' exponentials and the inverses of their sums are moderate


def laplacian(pattern: Pattern, theta: Tensor) -> Matrix:
    """On the same θ. What is derived without gradients must pass none on later, so it then takes a copy."""
    is_cut_off = theta.requires_grad and not torch.is_grad_enabled()
    # `torch.jit.trace` checks its program by tracing again without gradients.
    return cached(pattern, _laplacian), theta.clone() if is_cut_off or torch.jit.is_tracing() else theta


def _laplacian(pattern: Pattern) -> Pattern:
    return derived(pattern, algebra.laplacian, True)


def normalized_laplacian(
    pattern: Pattern, theta: Tensor, kind: str, backend: str, at_columns: Spread
) -> Matrix:
    if theta.dtype != accumulator(theta.dtype):
        pattern, values = normalized_laplacian(pattern, theta.float(), kind, backend, at_columns)
        return pattern, values.to(theta.dtype)
    d = _sums(pattern, theta, False, backend)
    if kind == "sym":
        pattern, theta = _both_sides(pattern, theta, d, False, backend, at_columns)
    else:
        pattern, theta = _rows(pattern, theta, d, False, backend)
    return add_diagonal(pattern, -theta, (d != 0).to(d.dtype))


def normalize(pattern: Pattern, theta: Tensor, kind: str, keep: bool, backend: str) -> Matrix:
    """With `keep`, each term has its own parameter, and the result has the same pattern."""
    if theta.dtype != accumulator(theta.dtype):  # sums and their inverses overflow in half precision
        pattern, values = normalize(pattern, theta.float(), kind, keep, backend)
        return pattern, values.to(theta.dtype)
    if kind == "col":
        free, values = normalize(pattern.T, theta, "row", keep, backend)
        return pattern if keep else free.T, values
    if not keep and (
        kind == "softmax" or (kind == "abs" and not cached(pattern._structure, has_single_terms))
    ):
        (pattern, theta), keep = entries(pattern, theta, backend), True
    if kind in ("softmax", "edge_softmax"):
        theta = _shifted_exp(pattern._structure, theta)
        return scale(
            pattern, theta, _inverse(row_sums(pattern._structure, theta, backend)), ROW, True, backend
        )
    sums = _sums(pattern, theta, kind == "abs", backend)
    if kind == "sym":
        return _both_sides(pattern, theta, sums, keep, backend)
    return _rows(pattern, theta, sums, keep, backend, kind == "abs")


def _may_use_fourier(s: Structure) -> bool:
    """An FFT's rounding would swamp a small degree, so such degrees are summed from the entries."""
    if s.terms.source is not None:
        return _may_use_fourier(s.terms.source)
    if s.n_terms <= s.n_params or s.terms.is_described:
        return s.n_terms > s.n_params
    runs = s.terms.as_runs()
    return runs is not None and bool(runs.length[runs.step[PARAM] == 0].sum() > 8 * max(s.shape))


def _sums(pattern: Pattern, theta: Tensor, of_magnitudes: bool, backend: str) -> Tensor:
    if cached(pattern._structure, _may_use_fourier):
        pattern, theta = entries(pattern, theta, backend)
    if of_magnitudes:
        return row_sums(cached(pattern._structure, Structure.magnitudes), theta.abs(), backend)
    return row_sums(pattern._structure, theta, backend)


def _inverse(sums: Tensor) -> Tensor:
    """1 / sums, or 0 for a zero sum. Adding the mask keeps the division and its gradient finite."""
    zero = (sums == 0).to(sums.dtype)
    return (1 - zero) / (sums + zero)


def _sizes(sums: Tensor) -> Tensor:
    """|sums| as constants, with 1 for 0."""
    sizes = sums.detach().abs()
    return sizes.masked_fill(sizes == 0, 1)


def _are_moderate(sizes: Tensor) -> bool:
    """Whether the derivatives of 1 / size are known to be far from overflow and underflow."""
    if not can_inspect(sizes) or not sizes.numel():
        return False
    low, high = sizes.aminmax()
    limit = torch.finfo(sizes.dtype).tiny ** 0.25
    return limit < low.item() and high.item() < 1 / limit


def _power_of_two(sizes: Tensor, power: float) -> Tensor:
    """About `sizes ** power`, as a finite factor that rounds nothing."""
    most = -math.log2(torch.finfo(sizes.dtype).tiny)
    return 2 ** (sizes.log2().clamp(-most, most) * power).round()


def _rows(
    pattern: Pattern, theta: Tensor, sums: Tensor, keep: bool, backend: str, of_magnitudes: bool = False
) -> Matrix:
    """D⁻¹W. It does not change if rows are scaled first, so rows of an extreme size are."""
    sizes = _sizes(sums)
    if not _are_moderate(sizes):
        scales = _power_of_two(sizes, -1) * (sums != 0)
        (pattern, theta), keep = scale(pattern, theta, scales, ROW, keep, backend), True
        sums = _sums(pattern, theta, of_magnitudes, backend)
    return scale(pattern, theta, _inverse(sums), ROW, keep, backend)


def _both_sides(
    pattern: Pattern, theta: Tensor, sums: Tensor, keep: bool, backend: str, at_columns: Spread = None
) -> Matrix:
    """D^(-1/2) W D^(-1/2)."""
    if not sums.is_complex() and _are_moderate(sums.detach()):  # and so all are positive
        return _scaled_twice(pattern, theta, sums.rsqrt(), keep, backend, at_columns)
    if not sums.is_complex() and can_inspect(sums) and bool((sums < 0).any()):
        node = int((sums < 0).nonzero()[0, -1])
        raise ValueError(
            f"'sym' needs degrees of at least 0, but node {node} has the negative degree "
            f"{float(sums.detach()[sums < 0][0]):g}. Make the weights positive, or use normalize('abs')."
        )
    sizes, zero = _sizes(sums), sums == 0
    scales = _power_of_two(sizes, -0.5)
    return _scaled_twice(
        pattern, theta, (sums * scales * scales + zero).rsqrt() * (scales * ~zero), keep, backend, at_columns
    )


def _scaled_twice(
    pattern: Pattern, theta: Tensor, factors: Tensor, keep: bool, backend: str, at_columns: Spread
) -> Matrix:
    of_columns = factors if at_columns is None else at_columns(factors)
    # θ's released order is that of the runs if they stay runs, and otherwise column-major.
    if keep or cached(pattern._structure, splits_into_runs):
        pattern, theta = scale(pattern, theta, factors, ROW, keep, backend)
        return scale(pattern, theta, of_columns, COL, True, backend)
    pattern, theta = scale(pattern, theta, of_columns, COL, False, backend)
    return scale(pattern, theta, factors, ROW, True, backend)


def _shifted_exp(free: Structure, values: Tensor) -> Tensor:
    """exp(value − its row's maximum). A row of −inf becomes a zero row."""
    if (
        can_inspect(values)
        and values.numel()
        and max(map(abs, map(float, values.detach().aminmax()))) < _NO_SHIFT
    ):
        return values.exp()
    rows = cached(free, _entry_rows, values.device)
    lowest = values.detach().new_full((*values.shape[:-1], free.shape[0] + 1), torch.finfo(values.dtype).min)
    highest = lowest.scatter_reduce(-1, rows.expand(values.shape), values.detach(), "amax")
    return (values - highest.index_select(-1, rows)).exp()


def _entry_rows(free: Structure, device: torch.device) -> Tensor:
    """Each parameter's row. Those without an entry share one more."""
    rows, params = (free.terms.index(axis, device) for axis in (ROW, PARAM))
    return rows.new_full((free.n_params,), free.shape[0]).index_copy_(0, params, rows)
