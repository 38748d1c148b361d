"""`logdet` and `slogdet`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import LinAlgError

from .._util.modes import can_inspect, outside_graphs
from .._util.torch_private import forward_mode_on
from ..operator import Operator
from .arguments import check_operator
from .choice import triangle
from .derivatives import primals
from .equations import Equations
from .inverses import LogdetGradient, OfMatrix, Slogdet
from .solver import Options
from .system import System
from .tracing import require_finite


def logdet(W: Operator) -> Tensor:
    """The exact log-determinant of a triangular or symmetric positive definite operator, differentiably.

    Args:
        W: a square operator, or a batch of them.

    Examples:
        >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0])).laplacian().add_diagonal(1.0)
        >>> sm.linalg.logdet(W).exp().round()
        tensor(29.)
    """
    return _triangular_logdet(W, None) if _is_triangle(W) else _factored(W, True)[1]


def slogdet(W: Operator) -> tuple[Tensor, Tensor]:
    """`(sign, logabsdet)` of any regular operator, as `torch.linalg.slogdet` gives them, differentiably.

    A singular matrix raises `torch.linalg.LinAlgError`.

    Args:
        W: a square operator, or a batch of them.

    Examples:
        >>> sign, log = sm.linalg.slogdet(sm.Operator(sm.grid(2), torch.tensor([3.0])))
        >>> (sign * log.exp()).round()
        tensor(-9.)
    """
    return torch.return_types.linalg_slogdet(  # type: ignore[attr-defined]
        _triangular_slogdet(W, None) if _is_triangle(W) else _factored(W, False)
    )


def _is_triangle(W: Any) -> bool:
    return isinstance(W, Operator) and W.pattern.shape[0] == W.pattern.shape[1] and bool(triangle(W.pattern))


@outside_graphs
def _factored(W: Operator, definite: bool) -> tuple[Tensor, Tensor]:
    check_operator(W, "logdet" if definite else "slogdet")
    return _slogdet_of(Equations(W, None, Options("direct")), definite)


def logdet_of(equations: Equations) -> Tensor:
    if triangle(equations.W.pattern) and not equations.system.options.nullspace:
        return _triangular_logdet(equations.W, equations.fixed)
    return _slogdet_of(equations, True)[1]


def _slogdet_of(equations: Equations, definite: bool) -> tuple[Tensor, Tensor]:
    arguments = (*equations.matrices(), equations.system)
    sign, log = Slogdet.apply(*arguments, definite)
    if not equations.is_complex:
        return sign, log
    # The real form's determinant is |det W|².
    return sign if definite else (1j * _Phase.apply(*arguments)).exp(), log / 2


class _Phase(OfMatrix):
    """The angle of a complex determinant. θ is that of the real form, [Re, −Im, Im, Re]."""

    @staticmethod
    @outside_graphs
    def forward(theta: Tensor, fixed: None, system: System) -> Tensor:
        from scipy.sparse.linalg import splu

        from .assembly import Assembly
        from .direct import swaps

        problem, angles = system.problem(theta, None), np.zeros(math.prod(theta.shape[:-1]))
        for matrix in range(problem.count if (n := problem.n // 2) else 0):
            left = Assembly(problem.part(slice(matrix, matrix + 1))).matrix[:, :n]
            lu = splu((left[:n] + 1j * left[n:]).tocsc())
            angles[matrix] = np.angle(lu.U.diagonal()).sum() + np.pi * (swaps(lu.perm_r[lu.perm_c]).sum() % 2)
        return torch.from_numpy(angles % (2 * np.pi)).to(theta).reshape(theta.shape[:-1]).detach()

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g: Tensor) -> Any:
        return g[..., None] * _phase_gradient(*ctx.saved_tensors, ctx.system), None, None

    @staticmethod
    def jvp(ctx: Any, dtheta: Tensor, *_: None) -> Tensor:
        with forward_mode_on():
            return (dtheta * _phase_gradient(*primals(ctx), ctx.system)).sum(-1)


def _phase_gradient(*arguments: Any) -> Tensor:
    """The first two quarters of the real form's gradient are the real and imaginary parts of log det's."""
    real, imaginary, _, _ = LogdetGradient.apply(*arguments).tensor_split(4, -1)
    return torch.cat([imaginary, 0 * real, real, 0 * real], -1)


def _triangular_slogdet(W: Operator, fixed: Tensor | None) -> tuple[Tensor, Tensor]:
    """Plain tensor code, so it compiles and stays on its device. There a bad value gives NaN or −inf."""
    diagonal = W.diagonal() if fixed is None else torch.where(fixed, 1, W.diagonal())
    if can_inspect(diagonal):
        require_finite(W.theta.detach(), "theta")
        if (diagonal == 0).any():
            raise LinAlgError(
                "The matrix is singular: it is triangular with a zero on the diagonal at node "
                f"{int((diagonal == 0).nonzero()[0, -1])}. Use add_diagonal, or sm.triangular(..., unit=True)."
            )
    # The backward pass of `prod` looks for zeros, and so waits for the device.
    sign = (
        (1j * diagonal.angle().sum(-1)).exp() if diagonal.is_complex() else diagonal.detach().sgn().prod(-1)
    )
    return sign, diagonal.abs().log().sum(-1)


def _triangular_logdet(W: Operator, fixed: Tensor | None) -> Tensor:
    sign, log = _triangular_slogdet(W, fixed)
    if not sign.is_complex() and can_inspect(sign) and (sign < 0).any():
        raise LinAlgError(
            "logdet needs a positive determinant, but this triangle's is negative. For log |det|, use slogdet."
        )
    return log + sign.log()
