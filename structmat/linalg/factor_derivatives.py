"""What exact factors give besides solves: determinants, variances and samples, with their derivative rules.

θ, `fixed` and S are as in `Inverse`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.linalg import LinAlgError

from .._util.modes import outside_graphs
from .._util.torch_private import forward_mode_on
from .derivatives import all_first, primals, solve
from .inverse import Inverse
from .solver import Factored
from .tracing import readable

_COLUMNS = 64  # of the identity at a time, in the derivatives that need all of S


def _require_definite(factors: Factored, theta: Tensor, what: str) -> None:
    if factors.obstacle:
        which = "this one" if theta.shape[:-1].numel() == 1 else "one of this batch"
        kinds = "a triangular pattern or " if what == "logdet" else ""
        other = " For any regular matrix, use slogdet." if what == "logdet" else ""
        raise LinAlgError(
            f"{what} needs {kinds}a symmetric positive definite matrix, but "
            f"{which} is {factors.obstacle}. Use a symmetric "
            f"pattern, and make the diagonal large enough with add_diagonal.{other}"
        )


def _is_empty(inverse: Inverse, theta: Tensor) -> bool:
    return 0 in (*theta.shape[:-1], inverse.pattern.shape[0])


def _identity(inverse: Inverse, theta: Tensor) -> Iterator[Tensor]:
    nodes = torch.arange(inverse.pattern.shape[0], device=theta.device)
    for columns in nodes.split(_COLUMNS):
        yield (nodes[:, None] == columns).to(theta.dtype).expand(*theta.shape[:-1], -1, -1)


class MatrixFunction(Function):
    """A function of θ and the mask alone. Its third argument is the inverse."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        theta, fixed, ctx.inverse = inputs[:3]
        ctx.save_for_backward(theta, fixed)
        ctx.save_for_forward(theta, fixed)
        if isinstance(output, tuple):
            ctx.mark_non_differentiable(output[0])

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, Any]:
        output = cls.apply(*all_first(info, in_dims, *inputs[:2]), *inputs[2:])
        return output, (0, 0) if isinstance(output, tuple) else 0


class Slogdet(MatrixFunction):
    """The fourth argument says whether the matrices must be positive definite. A complex sign is left to `Phase`."""

    @staticmethod
    @outside_graphs
    def forward(
        theta: Tensor, fixed: Tensor | None, inverse: Inverse, definite: bool
    ) -> tuple[Tensor, Tensor]:
        if _is_empty(inverse, theta):
            return theta.new_ones(theta.shape[:-1]), theta.new_zeros(theta.shape[:-1])
        factors = inverse.factors(theta, fixed)
        signs, logs = (result.real.reshape(theta.shape[:-1]).detach() for result in factors.slogdet())
        if definite:
            _require_definite(factors, theta, "logdet")
        return signs, logs

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, _: Tensor, g: Tensor) -> Any:
        return g[..., None] * LogdetGradient.apply(*ctx.saved_tensors, ctx.inverse), None, None, None

    @staticmethod
    def jvp(ctx: Any, dtheta: Tensor, *_: None) -> Any:
        with forward_mode_on():
            return None, (dtheta * LogdetGradient.apply(*primals(ctx), ctx.inverse)).sum(-1)


class LogdetGradient(MatrixFunction):
    """Its Jacobian is a Hessian, so one rule serves both modes."""

    @staticmethod
    @outside_graphs
    def forward(theta: Tensor, fixed: Tensor | None, inverse: Inverse) -> Tensor:
        if _is_empty(inverse, theta):
            return torch.zeros_like(theta)
        return inverse.logdet_gradient(theta, fixed).reshape(theta.shape).detach()

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, h: Tensor) -> Any:
        theta, fixed = ctx.saved_tensors
        return _hessian_times(ctx.inverse, theta, fixed, h), None, None

    @staticmethod
    def jvp(ctx: Any, dtheta: Tensor, *_: None) -> Tensor:
        with forward_mode_on():
            theta, fixed = primals(ctx)
            return _hessian_times(ctx.inverse, theta, fixed, dtheta)


def _hessian_times(inverse: Inverse, theta: Tensor, fixed: Tensor | None, h: Tensor) -> Tensor:
    """The entries of −(S·dW·S)ᵀ summed into θ, at the cost of two solves per node."""
    result = torch.zeros_like(h)
    for units in _identity(inverse, theta):
        inner = inverse.product(h, solve(inverse, theta, fixed, units, True), True)
        result = result - inverse.outer(solve(inverse, theta, fixed, inner, True), units)
    return result


class Phase(MatrixFunction):
    """The angle of a complex determinant. θ is that of the real form, [Re, −Im, Im, Re]."""

    @staticmethod
    @outside_graphs
    def forward(theta: Tensor, fixed: None, inverse: Inverse) -> Tensor:
        if _is_empty(inverse, theta):
            return theta.new_zeros(theta.shape[:-1])
        return inverse.factors(theta, None).slogdet()[0].angle().reshape(theta.shape[:-1]).detach()

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g: Tensor) -> Any:
        return g[..., None] * _phase_gradient(*ctx.saved_tensors, ctx.inverse), None, None

    @staticmethod
    def jvp(ctx: Any, dtheta: Tensor, *_: None) -> Tensor:
        with forward_mode_on():
            return (dtheta * _phase_gradient(*primals(ctx), ctx.inverse)).sum(-1)


def _phase_gradient(*arguments: Any) -> Tensor:
    """The first two quarters of the real form's gradient are the real and imaginary parts of log det's."""
    real, imaginary, _, _ = LogdetGradient.apply(*arguments).tensor_split(4, -1)
    return torch.cat([imaginary, 0 * real, real, 0 * real], -1)


class InverseDiagonal(MatrixFunction):
    """Its derivatives cost one solve per node."""

    @staticmethod
    @outside_graphs
    def forward(theta: Tensor, fixed: Tensor | None, inverse: Inverse) -> Tensor:
        shape = (*theta.shape[:-1], inverse.pattern.shape[0])
        if _is_empty(inverse, theta):
            return theta.new_zeros(shape)
        factors = inverse.factors(theta, fixed)
        _require_definite(factors, theta, "inverse_diagonal")
        try:
            return factors.inverse_diagonal().reshape(shape).detach()
        finally:
            _require_definite(factors, theta, "inverse_diagonal")  # a batch in pieces knows only now

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g: Tensor) -> Any:
        (theta, fixed), inverse = ctx.saved_tensors, ctx.inverse
        result = torch.zeros_like(theta)
        for units, weights in zip(_identity(inverse, theta), g.split(_COLUMNS, -1), strict=True):
            columns = solve(inverse, theta, fixed, units)
            result = result - inverse.outer(columns * weights[..., None, :], columns)
        return result, None, None

    @staticmethod
    def jvp(ctx: Any, dtheta: Tensor, *_: None) -> Tensor:
        with forward_mode_on():
            (theta, fixed), inverse = primals(ctx), ctx.inverse
            columns = (solve(inverse, theta, fixed, units) for units in _identity(inverse, theta))
            return -torch.cat([(c * inverse.product(dtheta, c, False)).sum(-2) for c in columns], -1)


class Sample(Function):
    """Turns white noise, `(..., n, k)`, into draws from N(0, S)."""

    @staticmethod
    @outside_graphs
    def forward(theta: Tensor, fixed: Tensor | None, noise: Tensor, inverse: Inverse) -> Tensor:
        if not noise.numel():
            return noise.clone()
        factors = inverse.factors(theta, fixed)
        _require_definite(factors, theta, "sample")
        draws = factors.sample(readable(noise).reshape(-1, *noise.shape[-2:]))
        _require_definite(factors, theta, "sample")  # a batch in pieces knows only now
        return draws.reshape(noise.shape).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """There is nothing to save."""

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(
            "Draws from sample() have no derivative in theta. Detach them; or, to differentiate, solve with "
            "a right-hand side whose covariance is W, such as noise on the edges for a Laplacian."
        )

    jvp = backward

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        theta, fixed, noise, inverse = inputs
        if in_dims[0] is not None or in_dims[1] is not None:
            return Sample.apply(*all_first(info, in_dims, theta, fixed, noise), inverse), 0
        noise = noise.movedim(in_dims[2], -1)
        return Sample.apply(theta, fixed, noise.flatten(-2), inverse).view(noise.shape), noise.ndim - 1
