"""`eigsh`: a few eigenpairs at one end of a symmetric operator's spectrum, and their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._util.checks import as_choice, as_int
from .._util.modes import outside_graphs
from .._util.torch_private import forward_mode_on
from ..kernels import outer, product
from ..operator import Operator
from ..operator.arithmetic import broadcast_batches
from ..pattern import Pattern
from .arguments import check_data, check_operator
from .derivatives import all_first, primals
from .pencil import Pencil
from .resolvent import pull_back, push_forward
from .system import System
from .tracing import NEEDS_VALUES, readable, require_finite

_FIRST_ORDER = "eigsh has only first derivatives. For higher ones, use torch.linalg.eigh(W.to_dense())."


@outside_graphs
def eigsh(
    W: Operator, k: int, *, which: str = "smallest", mass: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """k eigenpairs of `W v = λ diag(mass) v` for a real symmetric W, with first derivatives in θ and `mass`.

    It returns the values `(..., k)`, ascending, and the vectors `(..., n, k)`, with `Vᵀ diag(mass) V = I`. In each
    vector, the first entry of at least half the largest magnitude is positive. A pair whose residual is too large at
    some node raises `torch.linalg.LinAlgError`. So does a derivative at a repeated eigenvalue, if the loss depends
    on the basis there or autograd's gradients do not determine it.

    Args:
        W: a square operator, or a batch of them.
        k: how many, from 1 to n.
        which: `"smallest"` or `"largest"`, both algebraic.
        mass: positive, `(..., n)`; by default ones.

    Examples:
        >>> L = sm.Operator(sm.grid(3), torch.ones(2)).laplacian()
        >>> sm.linalg.eigsh(L, 2, which="largest")[0]
        tensor([1., 3.])
    """
    check_operator(W, "eigsh")
    as_choice(which, "which", ("smallest", "largest"))
    (pattern, theta), n, k = W._in_double(), W.shape[-1], as_int(k, "k", minimum=1)
    if W.dtype.is_complex:
        raise TypeError(
            f"eigsh needs a real symmetric matrix, but theta is {W.dtype}. Use torch.linalg.eigh."
        )
    if k > n:
        raise ValueError(f"k is {k}, but a matrix with {n} rows has only {n} eigenpairs. Pass a smaller k.")
    if mass is None:
        mass = theta.new_ones(n, dtype=W.dtype)
    check_data(mass, "mass", W.dtype, W.device)
    if mass.shape[-1:] != (n,):
        raise ValueError(f"mass has shape {tuple(mass.shape)} but the matrix has {n} nodes. Pass (..., {n}).")
    batch = broadcast_batches(theta.shape[:-1], mass.shape[:-1])
    spectra = _Spectra(pattern, W.backend, W.dtype, k, -1 if which == "largest" else 1)
    values, vectors = _Eigenpairs.apply(theta.expand(*batch, -1), mass.to(theta).expand(*batch, -1), spectra)
    return values.to(W.dtype), vectors.to(W.dtype)


class _Spectra:
    """One call's matrices. They are found inside a primitive, where `torch.func` has unwrapped θ."""

    def __init__(self, pattern: Pattern, backend: str, dtype: torch.dtype, k: int, sign: int) -> None:
        self.pattern, self.backend, self.dtype, self.k, self.sign = pattern, backend, dtype, k, sign
        self.pencils: list[Pencil] = []

    def find(self, theta: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
        batch, n = theta.shape[:-1], mass.shape[-1]
        theta, mass = (readable(t).detach().reshape(math.prod(batch), t.shape[-1]) for t in (theta, mass))
        if theta.is_meta:
            raise NotImplementedError(NEEDS_VALUES)
        require_finite(theta, "theta")
        require_finite(mass, "mass")
        if not (mass > 0).all():
            raise ValueError(
                f"mass must be positive, but is {float(mass.min()):g} at node {int(mass.argmin()) % n}. If it "
                "holds degrees, drop the isolated nodes or add a small number."
            )
        values, vectors = theta.new_empty(len(theta), self.k), theta.new_empty(len(theta), n, self.k)
        for number in range(len(theta)):
            system = System(self.pattern, self.backend, theta[number, None].clone(), None, self.dtype)
            pencil = Pencil(system, mass[number], self.sign, self.k)
            values[number], vectors[number] = pencil.values, pencil.vectors
            pencil.keep_factors(len(theta))
            self.pencils.append(pencil)
        return values.view(*batch, self.k).detach(), vectors.view(*batch, n, self.k).detach()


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
        dtheta = dmass = None
        if ctx.needs_input_grad[0]:
            # Half for each of two mirrored entries, should they have a parameter each.
            ends = torch.cat([left, vectors], -1), torch.cat([vectors, left], -1)
            dtheta = outer(spectra.pattern._structure, spectra.backend, *ends, -2, left.ndim - 2) / 2
        if ctx.needs_input_grad[1]:
            dmass = -((left * values[..., None, :] + scaling) * vectors).sum(-1)
        return dtheta, dmass, None

    @staticmethod
    def jvp(ctx: Any, dtheta: Tensor | None, dmass: Tensor | None, _: None) -> tuple[Tensor, Tensor]:
        with forward_mode_on():
            spectra, (values, vectors) = ctx.spectra, map(_NoDerivative.apply, primals(ctx))
            weighted = 0 * vectors if dmass is None else dmass[..., None] * vectors
            change = -weighted * values[..., None, :]
            if dtheta is not None:
                ends = (spectra.pattern._structure, spectra.backend, dtheta, vectors, -2)
                change = change + (product(*ends, False, False) + product(*ends, True, False)) / 2
            changes = torch.cat(torch.broadcast_tensors(change, weighted), -2)
            dvectors = _Rule.apply(values, changes, spectra, push_forward)
            return (vectors * change).sum(-2), dvectors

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
        b, n = readable(b), spectra.pattern.shape[0]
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
