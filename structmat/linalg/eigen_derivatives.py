"""The primitive behind `eigsh`, with its derivative rules."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._util.modes import outside_graphs
from .._util.torch_private import forward_mode_on
from ..kernels import outer, product
from ..pattern import Pattern
from .derivatives import all_first, primals
from .hermitian import Hermitian, Mass
from .pencil import Pencil
from .resolvent import pull_back, push_forward
from .tracing import NEEDS_VALUES, readable, require_finite

_FIRST_ORDER = "eigsh has only first derivatives. For higher ones, use torch.linalg.eigh(W.to_dense())."


class Wanted(NamedTuple):
    """`sign` is 1 for the smallest eigenvalues, and -1 for the largest."""

    k: int
    sign: int
    sigma: float | None


class Spectra:
    """One call's matrices, W and M. They are found inside a primitive, where `torch.func` has unwrapped θ."""

    def __init__(
        self,
        patterns: tuple[Pattern, Pattern],
        backend: str,
        dtype: torch.dtype,
        wanted: Wanted,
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


class Eigenpairs(Function):
    """With R the reduced resolvent, dλ = vᵀ (dW − λ dM) v and dv = −R (dW − λ dM) v − ½ V Vᵀ dM v.

    There V has the vectors of v's own eigenvalue, and R inverts W − λM on all others. `resolvent.py` applies it.
    """

    @staticmethod
    @outside_graphs
    def forward(theta: Tensor, mass: Tensor, spectra: Spectra) -> tuple[Tensor, Tensor]:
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
        return Eigenpairs.apply(*all_first(info, in_dims, *inputs[:2]), inputs[2]), (0, 0)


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
    def forward(values: Tensor, b: Tensor, spectra: Spectra, rule: Callable[..., Tensor]) -> Tensor:  # type: ignore[override]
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
