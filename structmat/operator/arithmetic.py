"""Degrees, sums and scalings, as functions from `(pattern, θ)` to `(pattern, θ)`.

Values are computed with the product itself, on helper patterns that are cached with their source. So they
keep its layout, are planned once, and work under every transform.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._util.cache import cached
from ..kernels import product
from ..kernels.sums import row_sums
from ..pattern import Pattern, algebra, derived
from ..pattern.entries import free, has_own_params, is_split, to_free, to_own
from ..pattern.structure import Structure
from ..pattern.terms import COL, ROW

Matrix = tuple[Pattern, Tensor]


def diagonal(pattern: Pattern, theta: Tensor, backend: str) -> Tensor:
    return row_sums(cached(pattern._structure, algebra.diagonal), theta, backend)


def concatenated(a: Tensor, b: Tensor) -> Tensor:
    """Two θ one after the other, with their batch axes broadcast."""
    if a.shape[:-1] != b.shape[:-1]:
        batch = broadcast_batches(a.shape[:-1], b.shape[:-1])
        a, b = a.expand((*batch, a.shape[-1])), b.expand((*batch, b.shape[-1]))
    return torch.cat([a, b], -1)


def broadcast_batches(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    ndim = max(len(a), len(b))
    pairs = list(zip((1,) * (ndim - len(a)) + tuple(a), (1,) * (ndim - len(b)) + tuple(b), strict=True))
    for p, q in pairs:
        if p != q and p != 1 and q != 1:
            raise ValueError(
                f"Batch axes must broadcast, but they are {tuple(a)} and {tuple(b)}. Make each pair of "
                "sizes equal, or one of them 1."
            )
    return tuple([q if p == 1 else p for p, q in pairs])


def homogeneous(pattern: Pattern, theta: Tensor) -> Matrix:
    """The same matrix without constant terms, so that scaling θ scales all of it."""
    if not pattern._structure.has_constants:
        return pattern, theta
    return cached(pattern, _homogeneous), concatenated(theta, theta.new_ones(1))


def _homogeneous(pattern: Pattern) -> Pattern:
    return derived(pattern, Structure.without_constants, False)


def add_diagonal(pattern: Pattern, theta: Tensor, d: Tensor) -> Matrix:
    """`d` ends in an axis of one value, or of one per diagonal entry."""
    if d.shape[-1] == 1:
        return cached(pattern, _with_diagonal, True), concatenated(theta, d)
    return cached(pattern, _with_diagonal, False), concatenated(theta, d)


def _with_diagonal(pattern: Pattern, shared: bool) -> Pattern:
    return derived(pattern, lambda s: algebra.with_diagonal(s, shared), False)


def entries(pattern: Pattern, theta: Tensor, backend: str) -> Matrix:
    """The same matrix with one parameter per entry, in the order that keeps its layout. It may be θ itself."""
    if cached(pattern._structure, is_split):
        return cached(pattern, _free, ROW), theta
    return scale(pattern, theta, theta.new_ones((*theta.shape[:-1], pattern.shape[0])), ROW, False, backend)


def split(pattern: Pattern, axis: int = ROW) -> tuple[Pattern, Structure]:
    """The pattern with one parameter per entry, and the structure whose row sums are their values."""
    return cached(pattern, _free, axis), cached(pattern._structure, to_free, axis)


def _free(pattern: Pattern, axis: int) -> Pattern:
    return derived(pattern, lambda s: free(s, axis), False)


def scale(pattern: Pattern, theta: Tensor, factors: Tensor, axis: int, keep: bool, backend: str) -> Matrix:
    """W with its rows or columns scaled, and one parameter per entry. With `keep` each term keeps its own."""
    pattern, scaler = (pattern, cached(pattern._structure, to_own, axis)) if keep else split(pattern, axis)
    factors = factors if factors.dtype is theta.dtype else factors.to(theta.dtype)
    return pattern, product(scaler, backend, theta, factors)


def scale_rows(pattern: Pattern, theta: Tensor, factors: Tensor, keep: bool, backend: str) -> Matrix:
    return scale(pattern, theta, factors, ROW, keep, backend)


def scale_cols(pattern: Pattern, theta: Tensor, factors: Tensor, keep: bool, backend: str) -> Matrix:
    return scale(pattern, theta, factors, COL, keep, backend)


def rescale(pattern: Pattern, theta: Tensor, factors: Tensor, axis: int, backend: str) -> Matrix:
    """`scale`, for factors of any dtype and batch."""
    dtype, keep = torch.promote_types(theta.dtype, factors.dtype), cached(pattern._structure, has_own_params)
    batch = broadcast_batches(theta.shape[:-1], factors.shape[:-1])
    theta = theta.to(dtype) if theta.dim() == 1 else theta.to(dtype).expand((*batch, theta.shape[-1]))
    return scale(pattern, theta, factors.expand((*batch, factors.shape[-1])), axis, keep, backend)
