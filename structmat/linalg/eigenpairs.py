"""`eigsh`: a few eigenpairs of a symmetric or Hermitian operator."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

import torch
from torch import Tensor

from .._util.cache import cached
from .._util.checks import as_choice, as_int
from .._util.modes import outside_graphs
from .._util.torch_private import plain_tensors
from ..builders.bands import diagonals
from ..operator import Operator
from ..operator.arithmetic import Matrix, broadcast_batches
from ..pattern import Pattern
from .arguments import as_fixed, check_data, check_operator
from .eigen_derivatives import Eigenpairs, Spectra, Wanted
from .host import with_double
from .solvers.free_nodes import selection_of


@outside_graphs
@with_double
def eigsh(
    W: Operator,
    k: int,
    *,
    which: str = "smallest",
    mass: Operator | Tensor | None = None,
    fixed: Any = None,
    sigma: float | None = None,
) -> tuple[Tensor, Tensor]:
    """k eigenpairs of `W v = λ M v` for a real symmetric or complex Hermitian W, with first derivatives in W and M.

    Args:
        W: a square operator, or a batch of them.
        k: how many, from 1 to the number of free nodes.
        which: `"smallest"` or `"largest"`, both algebraic.
        mass: M, as a positive definite operator, or as its positive diagonal `(..., n)`; by default the identity.
        fixed: a bool mask `(..., n)`. Those nodes' rows and columns are left out, and the vectors are 0 there.
        sigma: take the k eigenvalues nearest to this number, in place of `which`. W − sigma · M is factored.

    Returns:
        `(values, vectors)`. The values `(..., k)` are real and ascending. The vectors `(..., n, k)` have
            `Vᴴ M V = I`, and in each the first entry of at least half the largest magnitude is real and positive.

    Raises:
        ValueError: if W is not symmetric or Hermitian, the mass is not positive definite, k exceeds the number of
            free nodes, or both `which` and `sigma` are given.
        torch.linalg.LinAlgError: if a pair's residual stays too large at some node. Also from a derivative at a
            repeated eigenvalue, if the loss depends on the basis there or autograd's gradients do not determine it.
        NotImplementedError: from a second derivative.

    Examples:
        >>> L = sm.Operator(sm.grid(3), torch.ones(2)).laplacian()
        >>> sm.linalg.eigsh(L, 2, which="largest")[0]
        tensor([1., 3.])
        >>> sm.linalg.eigsh(L, 1, fixed=[True, False, True])
        (tensor([2.]), tensor([[0.],
                [1.],
                [0.]]))
    """
    check_operator(W, "eigsh")
    as_choice(which, "which", ("smallest", "largest"))
    (pattern, theta), k, mask = W._in_double(), as_int(k, "k", minimum=1), as_fixed(fixed, W)
    wanted = Wanted(k, -1 if which == "largest" else 1, _as_sigma(sigma, which))
    masses, values = _as_mass(mass, W, pattern)
    batch = broadcast_batches(theta.shape[:-1], values.shape[:-1])
    batch = batch if mask is None else broadcast_batches(batch, mask.shape[:-1])
    thetas = theta.expand(*batch, -1), values.to(theta.dtype).expand(*batch, -1)
    find = functools.partial(_find, (pattern, masses), W.backend, W.dtype, wanted)
    if mask is None or mask.ndim == 1 or not math.prod(batch):
        values, vectors = find(*thetas, mask if mask is not None and mask.ndim == 1 else None)
    else:  # each mask leaves another pattern
        samples = zip(*(t.flatten(0, -2) for t in (*thetas, mask.expand(*batch, -1))), strict=True)
        found = zip(*(find(*sample) for sample in samples), strict=True)
        values, vectors = (torch.stack(parts).unflatten(0, batch) for parts in found)
    magnitudes = vectors.detach().abs()
    first = (magnitudes >= 0.4999 * magnitudes.amax(-2, keepdim=True)).byte().argmax(-2, keepdim=True)
    leading = vectors.gather(-2, first)
    vectors = vectors * (leading.conj() / leading.abs() if leading.is_complex() else leading.detach().sign())
    return values.to(W.dtype.to_real()), vectors.to(W.dtype)


def _as_sigma(sigma: Any, which: str) -> float | None:
    """It only chooses among the eigenvalues, so it has no gradient."""
    if sigma is None:
        return None
    if isinstance(sigma, Tensor) and not sigma.ndim:
        sigma = sigma.item()
    if not isinstance(sigma, numbers.Real) or isinstance(sigma, bool) or not math.isfinite(sigma):
        raise ValueError(
            f"sigma must be a finite real number, but is {sigma!r}. Pass one near the wanted eigenvalues."
        )
    if which != "smallest":
        raise ValueError(
            f"sigma asks for the nearest eigenvalues, but which is {which!r}. Pass only one of them."
        )
    return float(sigma)


def _diagonal(pattern: Pattern) -> Pattern:
    return diagonals(pattern.shape[0], [0])


def _as_mass(mass: Any, W: Operator, pattern: Pattern) -> Matrix:
    n, is_operator = W.shape[-1], isinstance(mass, Operator)
    if mass is None:
        mass = torch.ones(n, dtype=W.dtype, device=W.device)
    values = mass._theta if is_operator else mass
    is_real = isinstance(values, Tensor) and not values.is_complex()
    check_data(values, "mass", W.dtype.to_real() if is_real else W.dtype, W.device)
    if mass.shape[-1 - is_operator :] != (n,) * (1 + is_operator):
        raise ValueError(
            f"mass has shape {tuple(mass.shape)} but the matrix has {n} nodes. Pass a tensor (..., {n}) or an "
            f"operator (..., {n}, {n})."
        )
    return mass._in_double() if is_operator else (cached(pattern, _diagonal), mass)


def _find(
    patterns: tuple[Pattern, Pattern],
    backend: str,
    dtype: torch.dtype,
    wanted: Wanted,
    theta: Tensor,
    mass: Tensor,
    fixed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """For matrices that share their fixed nodes, `(n,)`."""
    n, nodes = patterns[0].shape[0], None
    if fixed is not None:
        fixed = torch.func.debug_unwrap(fixed)
        if fixed.shape != (n,) or fixed.is_meta:
            raise NotImplementedError(
                "eigsh reads its mask, so vmap cannot map it. Pass the batch of masks itself."
            )
        with plain_tensors():
            matrix, masses = (selection_of(pattern, ~fixed) for pattern in patterns)
        patterns, nodes = (matrix.pattern, masses.pattern), matrix.nodes
    if wanted.k > (free := patterns[0].shape[0]):
        raise ValueError(
            f"k is {wanted.k}, but a matrix with {free} {'' if fixed is None else 'free '}rows has only {free} "
            "eigenpairs. Pass a smaller k."
        )
    values, vectors = Eigenpairs.apply(theta, mass, Spectra(patterns, backend, dtype, wanted, nodes))
    if nodes is None:
        return values, vectors
    return values, vectors.new_zeros(*vectors.shape[:-2], n, wanted.k).index_add(-2, nodes, vectors)
