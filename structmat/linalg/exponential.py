"""`expm_multiply`: a Taylor series in as many steps as keep each step's terms small."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._util.cache import cached
from .._util.modes import outside_graphs
from .._util.torch_private import only_reverse_mode, plain_tensors, under_dispatch_mode
from ..kernels import product
from ..kernels.sums import row_sums
from ..operator import Operator
from ..operator.arithmetic import add_diagonal, diagonal
from ..pattern import Pattern, algebra
from ..pattern.structure import Structure
from .arguments import check_data, check_operator
from .columns import Columns
from .tracing import NEEDS_VALUES, all_finite, readable, require_finite

# By the result's precision and the one worked in: the largest norm of one step, and the smallest term that counts.
# A step's terms grow to about e^norm before they fall, and that much can cancel.
_STEPS = {
    (torch.float64, torch.float64): (4.0, 2e-16),
    (torch.float32, torch.float64): (8.0, 1e-13),
    (torch.float32, torch.float32): (2.0, 1e-7),
}
_MAX_NORM = 1e6


@outside_graphs
def expm_multiply(W: Operator, x: Tensor, *, dim: int | None = None) -> Tensor:
    """`exp(W) @ x` to working precision, without forming exp(W), differentiable in θ and x.

    The number of products grows in proportion to W's norm.

    Args:
        W: a square operator, or a batch of them. For heat flow over the time t, pass `-t * L`.
        x: `(n,)` or `(..., n, k)`, in θ's dtype.
        dim: -1 for x of shape `(..., n)`, as in `W.matvec`.

    Returns:
        A tensor shaped as x, with the batch axes of W and x broadcast.

    Raises:
        ValueError: if shapes or devices do not match, θ or x is not finite, or W's norm exceeds 10⁶.
        OverflowError: if the result is too large for its dtype.

    Examples:
        >>> L = sm.Operator(sm.grid(2), torch.ones(1)).laplacian()
        >>> sm.linalg.expm_multiply(-0.5 * L, torch.tensor([1.0, 0.0]))
        tensor([0.6839, 0.3161])
    """
    check_operator(W, "expm_multiply")
    check_data(x, "x", W.dtype, W.device)
    (pattern, theta), backend = W._in_double(), W.backend
    columns = Columns(x, "x", dim, W, theta.dtype)
    theta = theta.reshape(columns.matrices, theta.shape[-1])
    _inspect(theta, require_finite, "theta")
    _inspect(x, require_finite, "x")
    # exp(W) = e^μ exp(W − μI) for any constant μ, and the mean of the diagonal about halves a Laplacian's norm.
    pivots = diagonal(pattern, theta.detach(), backend)
    shift = pivots.sum(-1, keepdim=True) / max(columns.n, 1)
    norm = _norm(pattern._structure, theta.detach().abs(), (pivots - shift).abs(), backend)
    pattern, theta = add_diagonal(pattern, theta, -shift)
    if not norm <= _MAX_NORM:
        raise ValueError(
            f"expm_multiply takes time in proportion to W's norm, which must be at most {_MAX_NORM:g} but is "
            f"{norm:g}. For so stiff a problem, take implicit steps with factorize."
        )
    step_norm, accuracy = _STEPS[W.dtype.to_real(), theta.dtype.to_real()]
    steps = max(1, math.ceil(norm / step_norm))
    series, degree = functools.partial(_taylor, pattern, backend, steps), _degree(norm / steps, accuracy)
    y, growth = columns.gather(x), (shift / steps).exp()[..., None]
    for _ in range(steps):
        if only_reverse_mode():
            y = growth * _Recomputed.apply(series, degree, theta, y)[0]
        else:  # with room for two derivatives outside the transforms
            y = growth * series(degree + _transforms(theta) + 2, theta, y)[0]
    y = columns.restore(y)
    if not _inspect(y, all_finite):
        raise OverflowError(
            f"exp(W) @ x overflows {y.dtype}. Scale W down; for diffusion, check the sign: it is exp(-t * L)."
        )
    return y


def _inspect(tensor: Tensor, function: Callable[..., Any], *args: Any) -> Any:
    """`function` of the values; under `vmap`, of those of all samples."""
    tensor = torch.func.debug_unwrap(tensor)
    if tensor.is_meta:
        raise NotImplementedError(NEEDS_VALUES)
    if under_dispatch_mode():
        readable(tensor)
    with plain_tensors():
        return function(readable(tensor).detach(), *args)


def _norm(structure: Structure, sizes: Tensor, pivots: Tensor, backend: str) -> float:
    """A bound on the 1-norm or the ∞-norm, whichever is less, from the magnitudes of θ and of a new diagonal.

    It takes only products, so it lists no entries that they do not.
    """
    structure, ones = cached(structure, Structure.magnitudes), torch.ones_like(pivots)
    change = pivots - row_sums(cached(structure, algebra.diagonal), sizes, backend)
    sums = (product(structure, backend, sizes, ones, -1, side) + change for side in (False, True))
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
