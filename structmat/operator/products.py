"""Checking the tensors of a product, and lining up their batch axes with θ's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._util.cache import cached
from .._util.modes import without_autocast
from ..kernels import product, resolve
from ..kernels.dispatch import Check
from ..kernels.extremes import extreme
from ..kernels.plan import accumulator
from ..pattern import Pattern
from ..pattern.entries import free, is_free
from ..pattern.structure import Structure
from .arithmetic import broadcast_batches, entries
from .checks import agreeing, check_theta


def _checked(
    structure: Structure, backend: str, theta: Tensor, x: Tensor, dim: int, transpose: bool
) -> tuple[str, Tensor, Tensor]:
    """The backend that serves, and both tensors after autocast. A parameter's data can be replaced at any time."""
    check_theta(structure, theta)
    needed = structure.shape[0 if transpose else 1]
    if x.shape[dim] != needed:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but a matrix of shape {structure.shape} needs size {needed} on axis "
            f"{dim}. W @ x takes (..., cols, features), W.matvec(x) takes (..., cols), and x @ W takes (..., rows)."
        )
    theta, x, device_type = agreeing(theta, x)
    return resolve(backend, device_type), theta, x


def apply(
    structure: Structure,
    backend: str,
    theta: Tensor,
    x: Tensor,
    dim: int,
    inner: int,
    transpose: bool,
    run: Callable[..., Tensor] = product,
) -> Tensor:
    """`run`, a product, along `dim`. θ's batch axes broadcast against all but x's last `inner` axes."""
    if theta.dim() == 1:
        return run(structure, backend, theta, x, dim, transpose, check=_checked)
    backend, theta, x = _checked(structure, backend, theta, x, dim, transpose)

    # Axes along which θ varies go first; along the others one matrix serves all of x.
    batch = broadcast_batches(theta.shape[:-1], x.shape[:-inner])
    sizes = (1,) * (len(batch) + 1 - theta.dim()) + tuple(theta.shape[:-1])
    varying = [axis for axis in range(len(batch)) if sizes[axis] != 1]
    if len(varying) != theta.dim() - 1:
        theta = theta.reshape([*[sizes[axis] for axis in varying], theta.shape[-1]])
    if x.shape[:-inner] != batch:
        x = x.expand((*batch, *x.shape[-inner:]))
    front = list(range(len(varying)))
    if varying == front:
        return run(structure, backend, theta, x, dim, transpose)
    return (
        run(structure, backend, theta, x.movedim(varying, front), dim, transpose)
        .movedim(front, varying)
        .contiguous()
    )


def reduce(pattern: Pattern, theta: Tensor, backend: str, x: Tensor, kind: str) -> Tensor:
    dim = -1 if x.dim() == 1 else -2
    if kind in ("max", "min"):
        if theta.is_complex():
            raise TypeError(f"{kind} needs real values, but theta is {theta.dtype}. Use theta.abs(), say.")
        if not cached(pattern._structure, is_free):
            pattern, theta = entries(pattern, theta, backend)
        run = partial(_extreme, sign=1 if kind == "max" else -1)
        return apply(pattern._structure, backend, theta, x, dim, -dim, False, run)
    if kind == "sum":
        return apply(pattern._structure, backend, theta, x, dim, -dim, False)
    # Half precision is widened: the sum may overflow where the mean does not.
    theta, x, _ = agreeing(theta, x)
    wide = accumulator(x.dtype)
    counts = cached(pattern._structure, _entry_counts, x.device)
    with without_autocast(x):
        sums = apply(pattern._structure, backend, theta.to(wide), x.to(wide), dim, -dim, False)
    return (sums / (counts if dim == -1 else counts[:, None])).to(x.dtype)


def _entry_counts(structure: Structure, device: torch.device) -> Tensor:
    """The entries of each row, but at least 1."""
    entries = structure if structure.distinct else free(structure)
    return entries.terms.row_counts_on(structure.shape[0], device).clamp_(min=1)


def _extreme(
    structure: Structure,
    backend: str,
    theta: Tensor,
    x: Tensor,
    dim: int,
    _: bool,
    sign: int,
    check: Check | None = None,
) -> Tensor:
    if check is not None:
        backend, theta, x = check(structure, backend, theta, x, dim, False)
    shape = list(x.shape)
    shape[dim] = structure.shape[0]
    if not (structure.n_params and x.numel() and shape[dim]) or cached(structure, _is_empty):
        return product(structure, backend, theta, x, dim)
    wide, matrices = accumulator(x.dtype), math.prod(theta.shape[:-1])
    data = x.to(wide).reshape(matrices, -1, x.shape[dim], 1 if dim == -1 else x.shape[-1])
    return (
        extreme(structure, backend, theta.to(wide).reshape(matrices, -1), data, sign).view(shape).to(x.dtype)
    )


def _is_empty(structure: Structure) -> bool:
    return not structure.n_terms
