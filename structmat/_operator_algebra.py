"""Degrees, sums and normalisations, as functions from `(pattern, θ)` to `(pattern, θ)`.

Values are computed with the product itself, on helper patterns that are cached with their source. So they
keep its layout, are planned once, and work under every transform.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from . import _algebra
from ._caching import cached, device_name, to_tensor
from ._structure import Structure
from .kernels import product
from .kernels.plan import accumulator
from .pattern import Pattern, derived

Matrix = tuple[Pattern, Tensor]


def row_sums(structure: Structure, theta: Tensor, backend: str) -> Tensor:
    return product(structure, backend, theta, theta.new_ones((*theta.shape[:-1], structure.shape[1])))


def diagonal(pattern: Pattern, theta: Tensor, backend: str) -> Tensor:
    return row_sums(cached(pattern._structure, "_diagonal", _algebra.diagonal), theta, backend)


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
    return cached(pattern, "_homogeneous", _homogeneous), concatenated(theta, theta.new_ones(1))


def _homogeneous(pattern: Pattern) -> Pattern:
    return derived(pattern, _algebra.constants_as_parameter, False)


def add_diagonal(pattern: Pattern, theta: Tensor, d: Tensor) -> Matrix:
    """`d` ends in an axis of one value, or of one a diagonal entry."""
    if d.shape[-1] == 1:
        return cached(pattern, "_with_scalar", _with_diagonal, True), concatenated(theta, d)
    return cached(pattern, "_with_diagonal", _with_diagonal, False), concatenated(theta, d)


def _with_diagonal(pattern: Pattern, shared: bool) -> Pattern:
    parts = [(pattern._structure, 0, 0), (_algebra.identity(pattern.shape, shared), 0, 0)]
    return derived(pattern, lambda s: _algebra.assemble(s.shape, parts, disjoint=False), False)


def laplacian(pattern: Pattern, theta: Tensor, normalization: str | None, backend: str) -> Matrix:
    if normalization is not None and theta.dtype != accumulator(theta.dtype):
        pattern, values = laplacian(pattern, theta.float(), normalization, backend)
        return pattern, values.to(theta.dtype)
    d = row_sums(pattern._structure, theta, backend)
    if normalization is not None:
        pattern, theta = _divided(pattern, theta, d, normalization == "sym", backend)
        d = (d != 0).to(d.dtype)
    pattern, theta = homogeneous(pattern, theta)
    return add_diagonal(pattern, -theta, d)


def normalize(pattern: Pattern, theta: Tensor, kind: str, backend: str) -> Matrix:
    structure = pattern._structure
    if theta.dtype != accumulator(theta.dtype):  # sums and their inverses overflow in half precision
        pattern, values = normalize(pattern, theta.float(), kind, backend)
        return pattern, values.to(theta.dtype)
    if kind == "col":
        free, values = normalize(pattern.T, theta, "row", backend)
        return free.T, values
    if kind == "softmax":
        pattern, theta = entries(pattern, theta, backend)
        theta = _shifted_exp(pattern._structure, theta)
        sums = row_sums(pattern._structure, theta, backend)
    elif kind != "abs":
        sums = row_sums(structure, theta, backend)
    elif cached(structure, "_single_terms", _has_single_terms):
        sums = row_sums(cached(structure, "_magnitudes", _algebra.magnitudes), theta.abs(), backend)
    else:
        pattern, theta = entries(pattern, theta, backend)
        sums = row_sums(pattern._structure, theta.abs(), backend)
    return _divided(pattern, theta, sums, kind == "sym", backend)


def _has_single_terms(structure: Structure) -> bool:
    return structure.nnz == structure.n_terms


def entries(pattern: Pattern, theta: Tensor, backend: str) -> Matrix:
    """The same matrix with one parameter an entry, in the order that keeps its layout."""
    return _scale_rows(pattern, theta, theta.new_ones((*theta.shape[:-1], pattern.shape[0])), backend)


def _scale_rows(pattern: Pattern, theta: Tensor, factors: Tensor, backend: str) -> Matrix:
    free, scaler = split(pattern)
    return free, product(scaler, backend, theta, factors)


def split(pattern: Pattern) -> tuple[Pattern, Structure]:
    """The pattern with one parameter an entry, and the structure whose row sums are their values."""
    return cached(pattern, "_split", _split)


def _split(pattern: Pattern) -> tuple[Pattern, Structure]:
    structure, scaler = _algebra.split_entries(pattern._structure)
    return derived(pattern, lambda _: structure, False), scaler


def _divided(pattern: Pattern, theta: Tensor, sums: Tensor, both_sides: bool, backend: str) -> Matrix:
    """D⁻¹W, or D^(-1/2) W D^(-1/2). A zero sum gives a zero row, with finite gradients."""
    if both_sides and not sums.is_complex() and can_inspect(sums) and bool((sums < 0).any()):
        node = int((sums < 0).nonzero()[0, -1])
        raise ValueError(
            f"'sym' needs degrees of at least 0, but node {node} has the negative degree "
            f"{float(sums.detach()[sums < 0][0]):g}. Make the weights positive, or use normalize('abs')."
        )
    # Adding the mask to zero sums keeps the division and its gradient finite.
    zero = (sums == 0).to(sums.dtype)
    factors = (1 - zero) / ((sums + zero).sqrt() if both_sides else sums + zero)
    pattern, theta = _scale_rows(pattern, theta, factors, backend)
    if both_sides:
        pattern, theta = _scale_rows(pattern.T, theta, factors, backend)
        pattern = pattern.T
    return pattern, theta


def _shifted_exp(free: Structure, values: Tensor) -> Tensor:
    """exp(value − its row's maximum). A row of −inf becomes a zero row."""
    rows = cached(free, f"_rows_{device_name(values.device)}", _entry_rows, values.device)
    lowest = values.detach().new_full((*values.shape[:-1], free.shape[0]), torch.finfo(values.dtype).min)
    highest = lowest.scatter_reduce(-1, rows.expand(values.shape), values.detach(), "amax")
    return (values - highest.index_select(-1, rows)).exp()


def _entry_rows(free: Structure, device: torch.device) -> Tensor:
    terms = free.store.listed()
    rows = np.empty_like(terms.rows)
    rows[terms.params] = terms.rows
    return to_tensor(rows, device)


def can_inspect(tensor: Tensor) -> bool:
    """Whether reading values neither breaks a transform nor waits for a device."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
        return False
    return (
        tensor.is_cpu
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and not torch._C._len_torch_dispatch_stack()
    )
