"""`eigsh`: a few eigenpairs of a symmetric or Hermitian operator, and their derivatives."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._util.cache import cached
from .._util.checks import as_choice, as_int
from .._util.modes import outside_graphs
from .._util.torch_private import forward_mode_on, plain_tensors
from ..builders.bands import diagonals
from ..kernels import outer, product
from ..operator import Operator
from ..operator.arithmetic import Matrix, broadcast_batches
from ..pattern import Pattern
from .arguments import as_fixed, check_data, check_operator
from .derivatives import all_first, primals
from .hermitian import Hermitian, Mass
from .host import with_double
from .pencil import Pencil
from .resolvent import pull_back, push_forward
from .solvers.free_nodes import selection_of
from .tracing import NEEDS_VALUES, readable, require_finite

_FIRST_ORDER = "eigsh has only first derivatives. For higher ones, use torch.linalg.eigh(W.to_dense())."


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
    wanted = _Wanted(k, -1 if which == "largest" else 1, _as_sigma(sigma, which))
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


class _Wanted(NamedTuple):
    k: int
    sign: int
    sigma: float | None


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
    wanted: _Wanted,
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
    values, vectors = _Eigenpairs.apply(theta, mass, _Spectra(patterns, backend, dtype, wanted, nodes))
    if nodes is None:
        return values, vectors
    return values, vectors.new_zeros(*vectors.shape[:-2], n, wanted.k).index_add(-2, nodes, vectors)


class _Spectra:
    """One call's matrices, W and M. They are found inside a primitive, where `torch.func` has unwrapped θ."""

    def __init__(
        self,
        patterns: tuple[Pattern, Pattern],
        backend: str,
        dtype: torch.dtype,
        wanted: _Wanted,
        nodes: Tensor | None,
    ) -> None:
        self.patterns, self.backend, self.dtype, self.wanted, self.nodes = (
            patterns,
            backend,
            dtype,
            wanted,
            nodes,
        )
        self.n, self.k = patterns[0].shape[0], wanted.k
        self.pencils: list[Pencil] = []

    def find(self, theta: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
        batch, (n, k) = theta.shape[:-1], (self.n, self.k)
        theta, mass = (readable(t).detach().reshape(math.prod(batch), t.shape[-1]) for t in (theta, mass))
        if theta.is_meta:
            raise NotImplementedError(NEEDS_VALUES)
        require_finite(theta, "theta")
        require_finite(mass, "mass")
        values, vectors = theta.real.new_empty(len(theta), k), theta.new_empty(len(theta), n, k)
        for number in range(len(theta)):
            matrix = Hermitian(self.patterns[0], self.backend, theta[number], self.dtype)
            metric = Mass(self.patterns[1], self.backend, mass[number], self.dtype, self.nodes)
            pencil = Pencil(matrix, metric, *self.wanted)
            values[number], vectors[number] = pencil.values, pencil.vectors
            pencil.keep_factors(len(theta))
            self.pencils.append(pencil)
        return values.view(*batch, k).detach(), vectors.view(*batch, n, k).detach()

    def gradient(self, which: int, left: Tensor, right: Tensor) -> Tensor:
        """In W's θ or in M's, of the Hermitian part of left · rightᴴ: half for each of two mirrored entries."""
        ends = torch.cat([left, right], -1), torch.cat([right, left], -1).conj().resolve_conj()
        return outer(self.patterns[which]._structure, self.backend, *ends, -2, left.ndim - 2) / 2

    def change(self, which: int, tangent: Tensor | None, x: Tensor) -> Tensor:
        """The Hermitian part of dW or of dM, times x."""
        if tangent is None:
            return 0 * x
        ends = self.patterns[which]._structure, self.backend
        adjoint = product(*ends, tangent.conj().resolve_conj(), x, -2, True, False)
        return (product(*ends, tangent, x, -2, False, False) + adjoint) / 2


class _Eigenpairs(Function):
    """With R the reduced resolvent, dλ = vᵀ (dW − λ dM) v and dv = −R (dW − λ dM) v − ½ V Vᵀ dM v.

    There V has the vectors of v's own eigenvalue, and R inverts W − λM on all others. `resolvent.py` applies it.
    """

    @staticmethod
    @outside_graphs
    def forward(theta: Tensor, mass: Tensor, spectra: _Spectra) -> tuple[Tensor, Tensor]:
        return spectra.find(theta, mass)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.spectra = inputs[2]
        ctx.save_for_backward(*output)
        ctx.save_for_forward(*output)
        ctx.set_materialize_grads(False)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g_values: Tensor | None, g_vectors: Tensor | None) -> Any:
        spectra, (values, vectors) = ctx.spectra, map(_NoDerivative.apply, ctx.saved_tensors)
        g_values = (torch.zeros_like(values) if g_values is None else g_values)[..., None, :]
        left, scaling = vectors * g_values, 0
        if g_vectors is not None:
            both = _Rule.apply(values, torch.cat([g_vectors, g_values], -2), spectra, pull_back)
            left, scaling = both.tensor_split(2, -2)
        dtheta = spectra.gradient(0, left, vectors) if ctx.needs_input_grad[0] else None
        dmass = None
        if ctx.needs_input_grad[1]:
            dmass = -spectra.gradient(1, left * values[..., None, :] + scaling, vectors)
        return dtheta, dmass, None

    @staticmethod
    def jvp(ctx: Any, dtheta: Tensor | None, dmass: Tensor | None, _: None) -> tuple[Tensor, Tensor]:
        with forward_mode_on():
            spectra, (values, vectors) = ctx.spectra, map(_NoDerivative.apply, primals(ctx))
            weighted = spectra.change(1, dmass, vectors)
            change = spectra.change(0, dtheta, vectors) - weighted * values[..., None, :]
            changes = torch.cat(torch.broadcast_tensors(change, weighted), -2)
            dvectors = _Rule.apply(values, changes, spectra, push_forward)
            return (vectors.conj() * change).sum(-2).real, dvectors

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> Any:
        return _Eigenpairs.apply(*all_first(info, in_dims, *inputs[:2]), inputs[2]), (0, 0)


class _NoDerivative(Function):
    """The identity, which refuses to be differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """There is nothing to save."""

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(_FIRST_ORDER)

    jvp = backward


class _Rule(_NoDerivative):
    """`pull_back` or `push_forward`, for each matrix. `values` says which of b's leading axes are the matrices'."""

    generate_vmap_rule = False

    @staticmethod
    @outside_graphs
    def forward(values: Tensor, b: Tensor, spectra: _Spectra, rule: Callable[..., Tensor]) -> Tensor:  # type: ignore[override]
        b, n = readable(b), spectra.n
        x = b.new_empty(*b.shape[:-2], 2 * n if rule is pull_back else n, spectra.k)
        if x.numel():
            parts = (t.reshape(len(spectra.pencils), -1, *t.shape[-2:]) for t in (b, x))
            for pencil, given, out in zip(spectra.pencils, *parts, strict=True):
                out[:] = rule(pencil, given)
        return x

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], values: Tensor, b: Tensor, *rest: Any) -> Any:
        if in_dims[0] is not None:
            return _Rule.apply(*all_first(info, in_dims, values, b), *rest), 0
        axis = values.ndim - 1  # the same matrices for all: the mapped axis goes behind theirs
        return _Rule.apply(values, b.movedim(in_dims[1], axis), *rest), axis
