"""`logdet` and `slogdet`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from .._util.modes import can_inspect, outside_graphs
from ..operator import Operator, arithmetic
from .arguments import check_operator
from .equations import Equations
from .factor_derivatives import Phase, Slogdet
from .host import with_double
from .solver import Options
from .solvers.triangular import triangle, zero_pivot
from .tracing import require_finite

_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}  # Dynamo cannot trace `to_real`


def logdet(W: Operator) -> Tensor:
    """The exact log-determinant of a triangular or symmetric positive definite operator, differentiably.

    A pattern counts as triangular if it is so in some order of its nodes, as a masked convolution is.

    Args:
        W: a square operator `(..., n, n)`.

    Returns:
        One value per matrix, `(...)`. It is real, except for a complex triangle.

    Raises:
        torch.linalg.LinAlgError: if W is singular, a real triangle with a negative determinant, or neither a
            triangle nor symmetric or Hermitian positive definite. `slogdet` takes any regular matrix.
        ValueError: if W is not square, or θ is not finite.
        MemoryError: if the factors cannot fit.

    Examples:
        >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0])).laplacian().add_diagonal(1.0)
        >>> sm.linalg.logdet(W).exp().round()
        tensor(29.)
    """
    return _triangular_logdet(W, None) if _is_triangle(W) else _factored(W, True)[1]


def slogdet(W: Operator) -> tuple[Tensor, Tensor]:
    """`(sign, logabsdet)` of any regular operator, as `torch.linalg.slogdet` gives them, differentiably.

    Args:
        W: a square operator `(..., n, n)`.

    Returns:
        Two tensors with one value per matrix, `(...)`. `sign` is ±1, or for a complex W a complex number of
            magnitude 1. `logabsdet` is real.

    Raises:
        torch.linalg.LinAlgError: if W is singular.
        ValueError: if W is not square, or θ is not finite.
        MemoryError: if the factors cannot fit.

    Examples:
        >>> sign, log = sm.linalg.slogdet(sm.Operator(sm.grid(2), torch.tensor([3.0])))
        >>> (sign * log.exp()).round()
        tensor(-9.)
    """
    return torch.return_types.linalg_slogdet(  # type: ignore[attr-defined]
        _triangular_slogdet(W, None) if _is_triangle(W) else _factored(W, False)
    )


def _is_triangle(W: Any) -> bool:
    return isinstance(W, Operator) and W.shape[-2] == W.shape[-1] and bool(triangle(W.pattern))


@outside_graphs
@with_double
def _factored(W: Operator, definite: bool) -> tuple[Tensor, Tensor]:
    check_operator(W, "logdet" if definite else "slogdet")
    return _slogdet_of(Equations(W, None, Options("direct")), definite)


def logdet_of(equations: Equations) -> Tensor:
    if _is_triangle(equations.W) and not equations.inverse.options.nullspace:
        return _triangular_logdet(equations.W, equations.given_mask)
    return _slogdet_of(equations, True)[1]


def _slogdet_of(equations: Equations, definite: bool) -> tuple[Tensor, Tensor]:
    arguments = (*equations.matrices(), equations.inverse)
    sign, log = map(equations.restore, Slogdet.apply(*arguments, definite))
    if not equations.is_complex:
        return sign, log
    # The real form's determinant is |det W|².
    return sign if definite else (1j * equations.restore(Phase.apply(*arguments))).exp(), log / 2


def _triangular_slogdet(W: Operator, fixed: Tensor | None) -> tuple[Tensor, Tensor]:
    """Plain tensor code, so it compiles and stays on its device. There a bad value gives NaN or −inf."""
    pattern, theta = W._in_double()
    diagonal = arithmetic.diagonal(pattern, theta, W.backend)
    diagonal = diagonal if fixed is None else torch.where(fixed, 1, diagonal)
    if can_inspect(diagonal):
        require_finite(theta.detach(), "theta")
        if (diagonal == 0).any():
            raise zero_pivot("The matrix", int((diagonal == 0).nonzero()[0, -1]))
    # The backward pass of `prod` looks for zeros, and so waits for the device.
    sign = (
        (1j * diagonal.angle().sum(-1)).exp() if diagonal.is_complex() else diagonal.detach().sgn().prod(-1)
    )
    return sign.to(W.dtype), diagonal.abs().log().sum(-1).to(_REAL.get(W.dtype, W.dtype))


def _triangular_logdet(W: Operator, fixed: Tensor | None) -> Tensor:
    sign, log = _triangular_slogdet(W, fixed)
    if not sign.is_complex() and can_inspect(sign) and (sign < 0).any():
        raise LinAlgError(
            "logdet needs a positive determinant, but this triangle's is negative. For log |det|, use slogdet."
        )
    return log + sign.log()
