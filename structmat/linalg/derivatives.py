"""The solve primitive and the log-determinant, with derivative and batching rules that call them again.

θ is `(..., n_params)`, `fixed` is `(..., n)` and b is `(..., n, k)`, all with the same leading axes.
The primitive is S·b, where S inverts W on the free nodes and is zero elsewhere. So dS = −S·dW·S.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.linalg import LinAlgError

from .._util.modes import outside_graphs
from .._util.torch_private import forward_mode_on, only_reverse_mode
from ..kernels import outer, product
from ..kernels.derivatives import batch_first
from ..operator.arithmetic import split
from ..pattern import Pattern
from ..pattern.structure import Structure
from .choice import make_solver
from .problem import Options, Problem, all_finite, require_finite
from .tracing import readable

_COLUMNS = 64  # of the identity at a time, in a second derivative of the log-determinant


class System:
    """The solver of one θ and one mask.

    It is made on first use inside a primitive, where `torch.func` has unwrapped them. Every later call,
    and every derivative, brings the same values.
    """

    def __init__(self, pattern: Pattern, backend: str, options: Options) -> None:
        self.pattern, self.backend, self.options = pattern, backend, options
        self._solver: Any = None
        self._made_for: tuple[Any, ...] = ()

    def solver(self, theta: Tensor, fixed: Tensor | None) -> Any:
        count = math.prod(theta.shape[:-1])
        kind = (count, theta.shape[-1], theta.dtype, theta.device)
        if self._solver is None:
            theta = readable(theta).reshape(count, theta.shape[-1])
            require_finite(theta, "theta")
            fixed = None if fixed is None else readable(fixed).reshape(count, fixed.shape[-1])
            self._solver = make_solver(Problem(self.pattern, self.backend, theta, fixed), self.options)
            self._made_for = kind
        if kind != self._made_for:  # kernels check no bounds
            raise RuntimeError("theta's data was replaced after it was factored. Factor it again.")
        return self._solver

    def along(self, tangent: Tensor, x: Tensor, transpose: bool) -> Tensor:
        """dW·x."""
        return product(self.pattern._structure, self.backend, tangent, x, -2, transpose, False)

    def outer(self, g: Tensor, x: Tensor, structure: Structure | None = None) -> Tensor:
        """The gradient of gᵀ·W·x in θ."""
        return outer(structure or self.pattern._structure, self.backend, g, x, -2, g.ndim - 2)


def solve(
    system: System,
    theta: Tensor,
    fixed: Tensor | None,
    b: Tensor,
    guess: Tensor | None = None,
    transpose: bool = False,
    strict: bool = False,
) -> Tensor:
    """Only a `strict` solve refuses NaN in b: gradients pass theirs on, as loss scaling expects."""
    inputs = (theta, fixed, b, guess, system, transpose, strict)
    if not only_reverse_mode():
        return _Solve.apply(*inputs)
    if torch.is_grad_enabled() and (theta.requires_grad or b.requires_grad):
        return _EagerSolve.apply(*inputs)
    return _Solve.forward(*inputs)


def logdet(system: System, theta: Tensor, fixed: Tensor | None) -> Tensor:
    """For a system with the direct solver."""
    return _Logdet.apply(theta, fixed, system)


def _all_first(info: Any, in_dims: tuple[Any, ...], *tensors: Tensor | None) -> list[Any]:
    pairs = zip(tensors, in_dims, strict=False)
    return [None if t is None else batch_first(t, dim, info.batch_size) for t, dim in pairs]


def _primals(ctx: Any) -> list[Any]:
    """A `jvp` rule runs with forward mode on again, so that an outer level sees it, on these values."""
    return [
        forward_ad.unpack_dual(t).primal if t is not None and t.is_floating_point() else t
        for t in ctx.saved_tensors
    ]


class _Solve(Function):
    @staticmethod
    @outside_graphs
    def forward(
        theta: Tensor,
        fixed: Tensor | None,
        b: Tensor,
        guess: Tensor | None,
        system: System,
        transpose: bool,
        strict: bool,
    ) -> Tensor:
        b, shape = readable(b), (math.prod(b.shape[:-2]), *b.shape[-2:])
        solver = system.solver(theta, fixed) if shape[0] and shape[1] else None
        if solver is None or not b.numel():
            return b.new_zeros(b.shape)
        if strict:
            require_finite(b, "b")
        if guess is not None:
            guess = readable(guess).reshape(shape)
            require_finite(guess, "x0")
        x = solver.solve(b.reshape(shape), transpose, guess)
        if strict and not all_finite(x):
            raise LinAlgError(
                f"The solution overflows {b.dtype}, so the matrix is nearly singular or b is too large. Scale "
                "them, or add to the diagonal with add_diagonal."
            )
        return x.reshape(b.shape).detach()  # not a view, which could not be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        theta, fixed, _, _, ctx.system, ctx.transpose, _ = inputs
        ctx.save_for_backward(theta, fixed, output if ctx.needs_input_grad[0] else None)
        ctx.save_for_forward(theta, fixed, output)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> Any:
        if g is None:
            return (None,) * 7
        theta, fixed, x = ctx.saved_tensors
        adjoint = solve(ctx.system, theta, fixed, g, None, not ctx.transpose)
        dtheta = None if x is None else -ctx.system.outer(*((x, adjoint) if ctx.transpose else (adjoint, x)))
        return dtheta, None, adjoint, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, dtheta: Tensor | None, _: None, db: Tensor | None, *rest: None) -> Tensor:
        with forward_mode_on():
            theta, fixed, x = _primals(ctx)
            change = torch.zeros_like(x) if db is None else db
            if dtheta is not None:
                change = change - ctx.system.along(dtheta, x, ctx.transpose)
            return solve(ctx.system, theta, fixed, change, None, ctx.transpose)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        theta, fixed, b, guess, *rest = inputs
        if in_dims[0] is not None or in_dims[1] is not None:
            return _Solve.apply(*_all_first(info, in_dims, theta, fixed, b, guess), *rest), 0
        # One matrix for all: the mapped axis joins the right-hand sides.
        b, guess = _all_first(info, in_dims[2:], b, guess)
        columns = [None if t is None else t.movedim(0, -1).flatten(-2) for t in (b, guess)]
        x = _Solve.apply(theta, fixed, *columns, *rest)
        return x.unflatten(-1, (b.shape[-1], info.batch_size)), x.ndim


class _EagerSolve(Function):
    """Without `setup_context`, which `torch.func` needs and which costs as much as a small solve."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x = _Solve.forward(*inputs)
        _Solve.setup_context(ctx, inputs, x)
        return x

    backward = staticmethod(_Solve.backward)


class _OfMatrix(Function):
    """A function of θ and the mask alone."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        theta, fixed, ctx.system = inputs
        ctx.save_for_backward(theta, fixed)
        ctx.save_for_forward(theta, fixed)


class _Logdet(_OfMatrix):
    @staticmethod
    def forward(theta: Tensor, fixed: Tensor | None, system: System) -> Tensor:
        return system.solver(theta, fixed).logdet().reshape(theta.shape[:-1]).detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return g[..., None] * _LogdetGradient.apply(*ctx.saved_tensors, ctx.system), None, None

    @staticmethod
    def jvp(ctx: Any, dtheta: Tensor, *_: None) -> Tensor:
        with forward_mode_on():
            return (dtheta * _LogdetGradient.apply(*_primals(ctx), ctx.system)).sum(-1)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        return _Logdet.apply(*_all_first(info, in_dims, *inputs[:2]), inputs[2]), 0


class _LogdetGradient(_OfMatrix):
    """Its Jacobian is a Hessian, so one rule serves both modes."""

    @staticmethod
    @outside_graphs
    def forward(theta: Tensor, fixed: Tensor | None, system: System) -> Tensor:
        inverse = system.solver(theta, fixed).inverse_entries()[..., None]
        ones = inverse.new_ones((len(inverse), system.pattern.shape[0], 1))
        return system.outer(inverse, ones, split(system.pattern)[1]).reshape(theta.shape).detach()

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> Any:
        theta, fixed = ctx.saved_tensors
        return _hessian_times(ctx.system, theta, fixed, h), None, None

    @staticmethod
    def jvp(ctx: Any, dtheta: Tensor, *_: None) -> Tensor:
        with forward_mode_on():
            theta, fixed = _primals(ctx)
            return _hessian_times(ctx.system, theta, fixed, dtheta)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        return _LogdetGradient.apply(*_all_first(info, in_dims, *inputs[:2]), inputs[2]), 0


def _hessian_times(system: System, theta: Tensor, fixed: Tensor | None, h: Tensor) -> Tensor:
    """The entries of −(S·dW·S)ᵀ summed into θ, at the cost of two solves a node."""
    nodes, result = torch.arange(system.pattern.shape[0], device=theta.device), torch.zeros_like(h)
    for columns in nodes.split(_COLUMNS):
        units = (nodes[:, None] == columns).to(theta.dtype).expand(*theta.shape[:-1], -1, -1)
        inner = system.along(h, solve(system, theta, fixed, units, None, True), True)
        result = result - system.outer(solve(system, theta, fixed, inner, None, True), units)
    return result
