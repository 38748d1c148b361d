"""`lstsq`. Its equations, with the residual r as a second unknown, are linear in θ and so have `solve`'s derivatives:

r + A x = b,    Aᵀ r − P x = 0.
"""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import LinAlgError

from .._util.cache import cached
from .._util.checks import as_choice, as_flag
from .._util.modes import can_inspect, outside_graphs
from .._util.torch_private import only_reverse_mode
from ..kernels import outer, product
from ..operator import Operator
from ..operator.arithmetic import Matrix, broadcast_batches
from ..pattern import Pattern
from ..pattern.state import common_labels
from . import derivatives
from .arguments import as_options, check_data, check_operator
from .columns import Columns
from .derivatives import Task
from .equations import as_real, flattened
from .host import with_double
from .inverse import Inverse
from .normal_equations import NormalEquations, identity_on_columns
from .singular import ADVICE
from .solver import Info, Options, Solver
from .solvers.auto import AutoSolver
from .solvers.least_squares import METHODS
from .system import System
from .tracing import readable, require_finite

_ADVICE = (
    "The penalty must hold whatever A does not see. Add a little to its diagonal with add_diagonal, or leave it out "
    "to get the shortest minimiser."
)


@outside_graphs
@with_double
def lstsq(
    A: Operator,
    b: Tensor,
    *,
    penalty: Operator | Tensor | float | None = None,
    dim: int | None = None,
    method: str = "auto",
    rtol: float | None = None,
    maxiter: int | None = None,
    x0: Tensor | None = None,
    strict: bool = True,
    return_info: bool = False,
) -> Any:
    """The x that minimises `‖A x − b‖² + xᵀ P x`, differentiable in A, b and the penalty P to any order.

    With no penalty and many minimisers it gives the shortest, and derivatives assume that A's rank does not change.

    Args:
        A: an operator of any shape `(m, n)`, or a batch of them.
        b: the right-hand sides, `(m,)` or `(..., m, k)`.
        penalty: a symmetric positive semidefinite operator `(..., n, n)`; or a number or a 0-d tensor, for that
            multiple of the identity.
        dim: -1 for b of shape `(..., m)`, and x of shape `(..., n)`.
        method: `"auto"`, `"direct"` or `"iterative"`.
        rtol: for iterations, the largest `‖Aᵀ(b − A x) − P x‖ / ‖Aᵀb‖` of any right-hand side. By default it is
            1e-10 with a penalty, and rounding without one.
        maxiter: for iterations; by default 10 n, or 100 n with no penalty, within 1,000 to 100,000.
        x0: for iterations, a starting guess shaped as x. With no penalty it is used only if `strict=False`, since
            x would not be the shortest.
        strict: with `False`, iterations return what they have at `maxiter`, in both passes.
        return_info: also say how the solve went. `info.residual` is the ratio that `rtol` bounds.

    Returns:
        x, `(n,)` or `(..., n, k)`, with the batch axes of A, b and the penalty broadcast. With `return_info`, the
            pair of x and an `Info`.

    Raises:
        torch.linalg.LinAlgError: if there is a penalty and AᵀA + P is singular or indefinite, or if iterations do
            not reach the required accuracy.
        ValueError: if shapes or devices do not match; if an argument is not finite; or if the penalty is not
            symmetric or has a negative diagonal.
        TypeError: if A is no operator or is in half precision, or b or the penalty is of another type or dtype.
        MemoryError: if the factors cannot fit, and no other method is left.

    Examples:
        >>> A = sm.as_operator(torch.tensor([[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]))
        >>> smooth = sm.Operator(sm.grid(3), torch.ones(2)).laplacian()
        >>> sm.linalg.lstsq(A, torch.tensor([0.0, 4.0]), penalty=smooth)
        tensor([1., 2., 3.])
    """
    check_operator(A, "lstsq", square=False)
    as_choice(method, "method", ("auto", "direct", "iterative"))
    options, return_info = (
        as_options(A, method, rtol, maxiter, "auto", None, strict),
        as_flag(return_info, "return_info"),
    )
    check_data(b, "b", A.dtype, A.device)
    pattern, theta = as_real(*A._in_double())
    prior = _as_penalty(penalty, A, pattern, theta)
    penalties = () if prior is None else prior[1].shape[:-1]
    on_rows = Columns(b, "b", dim, A, theta.dtype, penalty=penalties)
    on_cols, batch = on_rows.resized(A.shape[-1]), broadcast_batches(theta.shape[:-1], penalties)
    x0 = on_cols.guess(x0, b)

    # An A that no derivative can reach stays out of the primitive, and a batch shares it.
    is_constant = only_reverse_mode() and not theta.requires_grad
    data = pattern, theta[None] if is_constant and theta.ndim == 1 else flattened(theta, batch)
    inverse = _Augmented(data, is_constant, prior and prior[0], A.backend, A.dtype, options)
    parts = ([] if is_constant else [data[1]]) + ([] if prior is None else [flattened(prior[1], batch)])
    theta = torch.cat(parts, -1) if parts else theta.new_zeros(math.prod(batch), 0)
    x = inverse.run(theta, on_rows.gather(b), x0, True)[1]
    solver: Any = inverse.solver
    if not is_constant and solver is not None and not solver.current.is_unique:
        # The derivatives so far are those of a minimiser that stays in today's row space of A. The shortest lies in
        # the row space as it moves. What x lacks of that is the residual of Aᵀ y = x, whose value is zero.
        mirrored = _Augmented((pattern.T, data[1]), False, None, A.backend, A.dtype, options)
        outside = mirrored.run(theta, x, None, False)[0]
        x = x - (outside - outside.detach())
    x = on_cols.restore(x)
    if not return_info:
        return x
    info = Info("direct", 0, 0.0) if solver is None or not x.numel() else Info(*solver.info)
    info.attempts = () if solver is None else solver.attempts
    return x, info


def _as_penalty(penalty: Any, A: Operator, pattern: Pattern, theta: Tensor) -> Matrix | None:
    """In the form of `pattern` and `theta`, which are A's as solvers take them."""
    if isinstance(penalty, Operator):
        n = A.shape[-1]
        if penalty.shape[-2:] != (n, n):
            raise ValueError(
                f"penalty has shape {tuple(penalty.shape)} but A has {n} columns. Pass one of shape ({n}, {n}); to "
                "penalise ‖D x‖², pass D.T @ D."
            )
        check_data(
            penalty._theta, "penalty", A.dtype if penalty.dtype.is_complex else A.dtype.to_real(), A.device
        )
        common_labels(A.pattern.col_labels, penalty.pattern.row_labels)
        own, values = penalty._in_double()
        return as_real(own, values + 0j if A.dtype.is_complex else values)
    if isinstance(penalty, Tensor) and not penalty.ndim and not penalty.is_complex():
        is_none = only_reverse_mode() and not penalty.requires_grad and can_inspect(penalty) and penalty == 0
        return (
            None
            if is_none
            else (cached(pattern, identity_on_columns), penalty.to(theta.device).to(theta.dtype)[None])
        )
    if isinstance(penalty, numbers.Real) and not isinstance(penalty, bool):
        return (
            (cached(pattern, identity_on_columns), theta.new_full((1,), float(penalty))) if penalty else None
        )
    if penalty is None:
        return None
    got = (
        f"a {penalty.dtype} tensor of shape {tuple(penalty.shape)}"
        if isinstance(penalty, Tensor)
        else repr(penalty)[:60]
    )
    raise TypeError(
        f"penalty must be an Operator, a real number or a real 0-d tensor, but is {got}. For a matrix use "
        "sm.as_operator, and for one value per unknown sm.Operator(sm.diagonals(n, [0]), values)."
    )


class _Augmented(Inverse):
    """S for [[I, A], [Aᵀ, −P]]. θ has A's parameters, unless A `is_constant`, and then the penalty's, if any."""

    def __init__(
        self,
        data: Matrix,
        is_constant: bool,
        penalty: Pattern | None,
        backend: str,
        dtype: torch.dtype,
        options: Options,
    ) -> None:
        super().__init__(data[0], backend, dtype, options, ())
        self.penalty, self.constant = penalty, data[1] if is_constant else None
        self.m, self.n = self.pattern.shape
        self.size, self.split = min(self.m, self.n), 0 if is_constant else self.pattern.n_params

    def run(self, theta: Tensor, b: Tensor, guess: Tensor | None, strict: bool) -> tuple[Tensor, ...]:
        """r and x."""
        task = Task(self, None, False, strict, 1, guess)
        return derivatives.run(theta, F.pad(b, (0, 0, 0, self.n)), None, task).tensor_split([self.m], -2)

    def make(self, theta: Tensor, fixed: Tensor | None, options: Options) -> Solver:
        theta = readable(theta).detach().reshape(math.prod(theta.shape[:-1]), theta.shape[-1])
        require_finite(prior := theta[:, self.split :], "penalty")
        values = self.matrices(theta[:, : self.split] if self.constant is None else self.constant, None)[0]
        dtype = self.dtype.to_real()
        if self.penalty is None:
            penalty = System(
                cached(self.pattern, identity_on_columns),
                self.backend,
                theta.new_zeros(len(theta), 1),
                None,
                dtype,
            )
        else:
            _require_semidefinite(penalty := System(self.penalty, self.backend, prior.clone(), None, dtype))
        return AutoSolver(
            NormalEquations((self.pattern, values), penalty, self.penalty is not None), options, METHODS
        )

    def apply(self, *arguments: Any) -> Tensor:
        try:
            return super().apply(*arguments)
        except LinAlgError as error:
            error.args = (str(error).replace(ADVICE, _ADVICE),)
            raise

    def product(self, theta: Tensor, x: Tensor, transpose: bool = False, constants: bool = False) -> Tensor:
        """Only P's symmetric part counts, here and in `outer`."""
        r, x = x.tensor_split([self.m], -2)
        above, below = torch.zeros_like(r), torch.zeros_like(x)
        if self.constant is None:
            A = self.pattern._structure, self.backend, theta[..., : self.split]
            above, below = product(*A, x, -2, False, False), product(*A, r, -2, True, False)
        if self.penalty is not None:
            P = self.penalty._structure, self.backend, theta[..., self.split :], x, -2
            below = below - (product(*P, False, False) + product(*P, True, False)) / 2
        return torch.cat([above, below], -2)

    def outer(self, g: Tensor, x: Tensor) -> Tensor:
        def both_ways(pattern: Pattern, on_rows: list[Tensor], on_cols: list[Tensor]) -> Tensor:
            ends = torch.cat(on_rows, -1), torch.cat(on_cols, -1)
            return outer(pattern._structure, self.backend, *ends, -2, g.ndim - 2)

        (s, y), (r, x) = (t.tensor_split([self.m], -2) for t in (g, x))
        parts = [both_ways(self.pattern, [s, r], [x, y])] if self.constant is None else []
        if self.penalty is not None:
            parts.append(both_ways(self.penalty, [y, x], [x, y]) / -2)
        return torch.cat(parts, -1)


def _require_semidefinite(penalty: System) -> None:
    """As far as that shows without a factorisation. The solvers find out whether AᵀA + P is definite."""
    if not penalty.traits.symmetric:
        raise ValueError(
            "penalty must be symmetric, but is not. Use a symmetric pattern, or pass (P + P.T) / 2; to penalise "
            "‖D x‖², pass D.T @ D."
        )
    if not penalty.traits.positive_diagonal and (
        found := penalty.find(penalty.diagonal < 0, penalty.diagonal)
    ):
        raise ValueError(
            f"penalty must be positive semidefinite, but its diagonal holds {found[2]:g}. Pass a number that is not "
            "negative, or the Laplacian of weights that are not."
        )
