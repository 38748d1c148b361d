"""`expm_multiply`: a Taylor series in as many steps as keep each step's terms small."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._util.modes import outside_graphs
from .._util.torch_private import only_reverse_mode, plain_tensors, under_dispatch_mode
from ..kernels import product
from ..operator import Operator
from ..operator.arithmetic import add_diagonal, diagonal, entries, row_sums
from ..pattern import Pattern
from .arguments import Columns, check_operator
from .tracing import NEEDS_VALUES, all_finite, readable, require_finite

# The largest norm of one step. Its terms grow to about e^norm before they fall, and that much can cancel.
_STEP_NORM = {torch.float32: 2.0, torch.float64: 4.0}
_MAX_NORM = 1e6


@outside_graphs
def expm_multiply(W: Operator, x: Tensor, *, dim: int | None = None) -> Tensor:
    """`exp(W) @ x` to working precision, without forming exp(W), differentiable in θ and x.

    The number of products grows in proportion to W's norm.

    Args:
        W: a square operator, or a batch of them. For heat flow over the time t, pass `-t * L`.
        x: shaped as in `W @ x`.
        dim: -1 for x shaped as in `W.matvec(x)`.

    Examples:
        >>> L = sm.Operator(sm.grid(2), torch.ones(1)).laplacian()
        >>> sm.linalg.expm_multiply(-0.5 * L, torch.tensor([1.0, 0.0]))
        tensor([0.6839, 0.3161])
    """
    check_operator(W, "expm_multiply")
    columns, theta, backend = Columns(x, "x", dim, W), W._values(), W.backend
    _inspect(theta, require_finite, "theta")
    _inspect(x, require_finite, "x")
    # exp(W) = e^μ exp(W − μI) for any constant μ, and the mean of the diagonal about halves a Laplacian's norm.
    shift = diagonal(W.pattern, theta.detach(), backend).sum(-1, keepdim=True) / max(columns.n, 1)
    pattern, theta = add_diagonal(W.pattern, theta, -shift)
    norm = _norm(pattern, theta.detach(), backend)
    if not norm <= _MAX_NORM:
        raise ValueError(
            f"expm_multiply takes time in proportion to W's norm, which must be at most {_MAX_NORM:g} but is "
            f"{norm:g}. For so stiff a problem, take implicit steps with factorize."
        )
    real = theta.dtype.to_real()
    steps = max(1, math.ceil(norm / _STEP_NORM[real]))
    series = functools.partial(_taylor, pattern, backend, steps)
    degree = _degree(norm / steps, torch.finfo(real).eps)
    y, growth = columns.gather(x), (shift / steps).exp()[..., None]
    for _ in range(steps):
        if only_reverse_mode():
            y = growth * _Recomputed.apply(series, degree, theta, y)[0]
        else:  # with room for two derivatives outside the transforms
            y = growth * series(degree + _transforms(theta) + 2, theta, y)[0]
    if not _inspect(y, all_finite):
        raise OverflowError(
            f"exp(W) @ x overflows {y.dtype}. Scale W down; for diffusion, check the sign: it is exp(-t * L)."
        )
    return columns.restore(y)


def _inspect(tensor: Tensor, function: Callable[..., Any], *args: Any) -> Any:
    """`function` of the values; under `vmap`, of those of all samples."""
    tensor = torch.func.debug_unwrap(tensor)
    if tensor.is_meta:
        raise NotImplementedError(NEEDS_VALUES)
    if under_dispatch_mode():
        readable(tensor)
    with plain_tensors():
        return function(readable(tensor), *args)


def _norm(pattern: Pattern, theta: Tensor, backend: str) -> float:
    """The lesser of the 1-norm and the ∞-norm, each the largest in the batch."""
    free, values = entries(pattern, theta, backend)
    sums = (row_sums(side._structure, values.abs(), backend) for side in (free, free.T))
    return min(_inspect(total, lambda t: float(t.max()) if t.numel() else 0.0) for total in sums)


def _degree(norm: float, eps: float) -> int:
    """Enough terms for the value. Each derivative in θ lowers the degree by one, and so needs one more."""
    degree, term = 1, norm
    while term > eps / 2:
        degree += 1
        term *= norm / degree
    return degree


def _transforms(tensor: Tensor) -> int:
    """How many of `torch.func`'s transforms wrap this tensor."""
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return 0 if inner is tensor else 1 + _transforms(inner)


def _taylor(
    pattern: Pattern, backend: str, steps: int, degree: int, theta: Tensor, x: Tensor
) -> tuple[Tensor]:
    """The series of exp(W / steps)·x, by Horner's rule."""
    y = x
    for k in range(degree, 0, -1):
        y = torch.add(x, product(pattern._structure, backend, theta, y, -2), alpha=1 / (k * steps))
    return (y,)


class _Recomputed(Function):
    """`series(degree, *inputs)`. Only the inputs are kept, and each derivative sums a longer series again."""

    @staticmethod
    def forward(ctx: Any, series: Any, degree: int, *inputs: Tensor) -> Any:
        ctx.series, ctx.degree = series, degree
        ctx.save_for_backward(*inputs)
        return series(degree, *inputs)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, *gs: Tensor) -> Any:
        needs = ctx.needs_input_grad[2:]
        pull_back = functools.partial(_pull_back, ctx.series, needs)
        grads = iter(_Recomputed.apply(pull_back, ctx.degree + 1, *ctx.saved_tensors, *gs))
        return None, None, *(next(grads) if needed else None for needed in needs)


def _pull_back(series: Any, needs: tuple[bool, ...], degree: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The gradients in the inputs that need one. `tensors` has the inputs, and then the outputs' gradients."""
    nested = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [
            t.view_as(t) if nested and t.requires_grad else t.detach().requires_grad_(needed)
            for t, needed in zip(tensors, needs, strict=False)
        ]
        wanted = [t for t, needed in zip(inputs, needs, strict=True) if needed]
        outputs, gs = series(degree, *inputs), tensors[len(needs) :]
        return torch.autograd.grad(outputs, wanted, gs, create_graph=nested, materialize_grads=True)
