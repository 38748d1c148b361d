"""`solve`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._util.checks import as_flag
from .._util.modes import outside_graphs
from ..operator import Operator
from .arguments import as_options, check_operator
from .equations import Equations, MakeInverse, callers_preconditioner
from .host import with_double
from .inverse import Inverse


@outside_graphs
@with_double
def solve(
    W: Operator,
    b: Tensor,
    *,
    fixed: Any = None,
    dim: int | None = None,
    method: str = "auto",
    rtol: float | None = None,
    maxiter: int | None = None,
    x0: Tensor | None = None,
    preconditioner: str | Callable[[Tensor], Tensor] = "auto",
    nullspace: str | None = None,
    strict: bool = True,
    return_info: bool = False,
) -> Any:
    """The x with `W @ x = b`, differentiable in θ and b to any order.

    Args:
        W: a square operator `(..., n, n)`.
        b: the right-hand sides, `(n,)` or `(..., n, k)`, in θ's dtype.
        fixed: a bool mask `(..., n)`. Where it is true, `x = b` replaces that row's equation.
        dim: -1 for b of shape `(..., n)`, as in `W.matvec`.
        method: `"auto"`, `"triangular"`, `"fourier"`, `"toeplitz"`, `"levinson"`, `"direct"`, `"cg"`,
            `"bicgstab"`, `"gmres"`, or `"iterative"` for whichever of the last three suits the matrix.
        rtol: for iterative methods, the largest `‖b − W x‖ / ‖b‖` of any right-hand side; by default 1e-10.
            Single precision settles for 1e-6 where that cannot be reached.
        maxiter: for iterative methods; by default 10 n, within 1,000 to 100,000.
        x0: for iterative methods, a starting guess shaped as b or as the result.
        preconditioner: for iterative methods: `"auto"`, `"jacobi"`, `"laplacian"` (approximate Cholesky),
            `"circulant"`, or a function that takes a residual shaped as the result to an approximate solution.
        nullspace: `"constant"` for a bare symmetric Laplacian. Then x has mean zero on each connected
            component, and b must sum to zero on each.
        strict: with `False`, an iterative method returns what it has at `maxiter`, in both passes, and its error
            is not estimated. With a `maxiter`, `"auto"` then iterates.
        return_info: also say how the solve went.

    Returns:
        x, shaped as b, with the batch axes of W, b and `fixed` broadcast. With `return_info`, the pair of x and an
            `Info`.

    Raises:
        torch.linalg.LinAlgError: if W is singular, or iterations do not reach the required accuracy.
        ValueError: if shapes or devices do not match; if θ, b or `x0` is not finite; or if `method`,
            `preconditioner` or `nullspace` does not suit the problem.
        TypeError: if W is no operator or is in half precision, b has another dtype, or `fixed` is not bool.
        MemoryError: if the factors cannot fit, and no other method is left.

    Examples:
        >>> L = sm.Operator(sm.grid(3), torch.tensor([1.0, 3.0])).laplacian()
        >>> sm.linalg.solve(L, torch.tensor([1.0, 0.0, 0.0]), fixed=[True, False, True])
        tensor([1.0000, 0.2500, 0.0000])
    """
    arguments = b, fixed, dim, method, rtol, maxiter, x0, preconditioner, nullspace, strict, return_info
    # An operator with only some rows of a matrix calls `solve_with` itself, with its own kind of `Inverse`.
    if not isinstance(W, Operator) and hasattr(W, "_solve"):
        return W._solve(*arguments)
    check_operator(W, "solve")
    return solve_with(Inverse, W, *arguments)


def solve_with(make: MakeInverse, W: Operator, b: Tensor, *arguments: Any) -> Any:
    """`solve`, with its other arguments in their order."""
    fixed, dim, method, rtol, maxiter, x0, preconditioner, nullspace, strict, return_info = arguments
    options = as_options(W, method, rtol, maxiter, preconditioner, nullspace, strict)
    return_info, equations = as_flag(return_info, "return_info"), Equations(W, fixed, options, make)
    if callable(preconditioner):
        wrapped = functools.partial(callers_preconditioner, preconditioner, equations.columns(b, dim))
        equations.inverse.options = options._replace(preconditioner=wrapped)
    x = equations.solve(b, dim, x0)
    return (x, equations.info(b, dim, x)) if return_info else x
