"""`solve` and `factorize`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_choice, as_flag, as_int, require_version
from .._util.memory import require_memory
from .._util.modes import outside_graphs
from ..operator import Operator, conversions
from ..operator.freshness import Sources
from . import derivatives
from .arguments import as_options, check_operator
from .choice import triangle
from .determinants import logdet_of
from .equations import Equations, as_real, from_real
from .inverses import Colour, InverseDiagonal
from .shortcut import Shortcut
from .tracing import refuse_recording

STATE_VERSION = 1


@outside_graphs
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
    return_info: bool = False,
) -> Any:
    """The x with `W @ x = b`, differentiable in θ and b to any order.

    A singular matrix, or an answer that cannot be vouched for, raises `torch.linalg.LinAlgError`.

    Args:
        W: a square operator, or a batch of them.
        b: the right-hand sides, shaped as x in `W @ x`.
        fixed: a bool mask `(..., n)`. Where it is true, `x = b` replaces that row's equation.
        dim: -1 for b shaped as x in `W.matvec(x)`.
        method: `"auto"`, `"triangular"`, `"direct"`, `"cg"`, `"bicgstab"`, `"gmres"`, or `"iterative"` for
            whichever of the last three suits the matrix.
        rtol: for iterative methods, the largest `‖b − W x‖ / ‖b‖` of any right-hand side; by default 1e-6
            in single precision and 1e-10 in double.
        maxiter: for iterative methods; by default 10 n, within 1,000 to 100,000.
        x0: for iterative methods, a starting guess shaped as b or as the result.
        preconditioner: for iterative methods: `"auto"`, `"jacobi"`, `"laplacian"` (approximate Cholesky), or
            a function that takes a residual shaped as the result to an approximate solution.
        nullspace: `"constant"` for a bare symmetric Laplacian. Then x has mean zero on each connected
            component, and b must sum to zero on each.
        return_info: return `(x, info)`, with `info.method`, `info.iterations` (0 if direct) and
            `info.residual`, the largest `‖b − W x‖ / ‖b‖`.

    Examples:
        >>> L = sm.Operator(sm.grid(3), torch.tensor([1.0, 3.0])).laplacian()
        >>> sm.linalg.solve(L, torch.tensor([1.0, 0.0, 0.0]), fixed=[True, False, True])
        tensor([1.0000, 0.2500, 0.0000])
    """
    if not isinstance(W, Operator) and hasattr(W, "_solve"):  # a sharded operator solves for itself
        newer = {"preconditioner": preconditioner, "nullspace": nullspace, "return_info": return_info}
        return W._solve(b, fixed=fixed, dim=dim, method=method, rtol=rtol, maxiter=maxiter, x0=x0, **newer)
    check_operator(W, "solve")
    options = as_options(W, method, rtol, maxiter, preconditioner, nullspace)
    equations, return_info = Equations(W, fixed, options), as_flag(return_info, "return_info")
    if callable(preconditioner):
        wrapped = equations.on_columns(preconditioner, equations.columns(b, dim))
        equations.system.options = options._replace(preconditioner=wrapped)
    x = equations.solve(b, dim, x0)
    return (x, equations.info(b, dim, x)) if return_info else x


def factorize(
    W: Operator, *, fixed: Any = None, method: str = "auto", nullspace: str | None = None
) -> Factorization:
    """Factor W once, for any number of differentiable solves.

    Args:
        W: a square operator, or a batch of them.
        fixed: a bool mask `(..., n)`, as in `solve`.
        method: `"direct"`; `"iterative"`, which keeps the preconditioner; or `"auto"`, for direct if it fits.
        nullspace: `"constant"` for a bare symmetric Laplacian, as in `solve`.

    Examples:
        >>> step = sm.linalg.factorize(sm.Operator(sm.grid(2), torch.ones(1)).laplacian().add_diagonal(1.0))
        >>> step.solve(torch.tensor([9.0, 0.0]), steps=2)
        tensor([5., 4.])
    """
    return Factorization(W, fixed=fixed, method=method, nullspace=nullspace)


class Factorization:
    """What `factorize` returns. Using it after θ was changed in place raises."""

    @outside_graphs
    def __init__(
        self, W: Operator, *, fixed: Any = None, method: str = "auto", nullspace: str | None = None
    ) -> None:
        check_operator(W, "factorize")
        self._open(W, fixed, method, nullspace, [])
        self._equations.prepare()

    def _open(
        self, W: Operator, fixed: Any, method: str, nullspace: str | None, sources: list[Tensor]
    ) -> None:
        as_choice(method, "method", ("auto", "direct", "iterative"))
        chosen = "triangular" if method == "direct" and triangle(W.pattern) else method
        options = as_options(W, chosen, None, None, "auto", nullspace)._replace(reused=True)
        self._method, self._equations = method, Equations(W, fixed, options)
        self._sources = Sources([W._origin, *sources], [W._sources])
        self._shortcut: Shortcut | None = None

    @outside_graphs
    def solve(self, b: Tensor, dim: int | None = None, *, steps: int = 1) -> Tensor:
        """As `sm.linalg.solve(W, b, fixed=fixed, dim=dim)`. The backward pass uses these factors too.

        Args:
            b: the right-hand sides, shaped as x in `W @ x`.
            dim: -1 for b shaped as x in `W.matvec(x)`.
            steps: solve this many times, each with the last result, as one node of the autograd graph.
        """
        equations, once = self._fresh(), type(steps) is int and steps == 1
        if once and self._shortcut is not None and (x := self._shortcut.solve(b, dim)) is not None:
            return x
        x = equations.solve(b, dim, None, as_int(steps, "steps", minimum=0))
        self._shortcut = Shortcut.of(equations, b, dim) if once else self._shortcut
        return x

    @outside_graphs
    def logdet(self) -> Tensor:
        """As `sm.linalg.logdet`, of W without the fixed nodes' rows and columns, and without a `nullspace`."""
        return logdet_of(self._fresh())

    @outside_graphs
    def inverse_diagonal(self) -> Tensor:
        """For positive definite W, the diagonal of W⁻¹, `(..., n)`: a Gaussian field's marginal variances.

        Fixed nodes give 0. The result costs about two factorisations, but its derivative one solve a node.
        """
        equations = self._fresh()
        return InverseDiagonal.apply(*equations.matrices(), equations.system)[..., : equations.W.shape[-1]]

    @outside_graphs
    def sample(self, count: int, *, generator: torch.Generator | None = None) -> Tensor:
        """For positive definite W, draws `(..., count, n)` from N(0, W⁻¹). Fixed nodes give 0.

        Asking for their derivative raises.

        Args:
            count: how many, for each matrix.
            generator: the source of the noise.
        """
        equations, count = self._fresh(), as_int(count, "count", minimum=0)
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(
                f"generator must be a torch.Generator, but is a {type(generator).__name__}. Use "
                "torch.Generator().manual_seed(seed)."
            )
        (theta, fixed), W = equations.matrices(), equations.W
        shape = (*theta.shape[:-1], count, equations.system.pattern.shape[0])
        require_memory(24 * math.prod(shape), f"{count:,} draws", "Draw fewer at a time.")
        source = W.device if generator is None else generator.device
        noise = torch.randn(shape, generator=generator, dtype=theta.dtype, device=source).to(W.device)
        draws = from_real(Colour.apply(theta, fixed, noise.mT, equations.system), W.dtype).mT.contiguous()
        return draws / math.sqrt(2) if W.dtype.is_complex else draws

    def to_linear_operator(self) -> Any:
        """One matrix's inverse, as `solve` applies it, as a SciPy `LinearOperator`, without gradients."""
        equations = self._fresh()
        W, mask = equations.W, equations.fixed
        conversions.require_one_matrix(equations.matrices()[0], "to_linear_operator")

        def apply(x: Tensor, adjoint: bool) -> Tensor:
            if x.is_complex() and not W.dtype.is_complex:
                return torch.complex(apply(x.real, adjoint), apply(x.imag, adjoint))
            (theta, fixed), x = self._fresh().matrices(), x.to(W.dtype)
            # With K the mask, the map is x ↦ K x + S (x − W K x). Unlike `solve`, it projects out a nullspace.
            known = 0 * x if mask is None or adjoint else mask[:, None] * x
            data = as_real(x if mask is None or adjoint else x - W @ known)
            y = from_real(derivatives.solve(equations.system, theta, fixed, data, adjoint), W.dtype)
            if mask is not None and adjoint:
                known = mask[:, None] * (x - (W.T @ y.conj()).conj())
            return known + y

        return conversions.linear_operator(torch.no_grad()(apply), W.pattern.shape, W.dtype, W.device)

    def _fresh(self) -> Equations:
        refuse_recording()
        self._sources.check()
        return self._equations

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, without the factors: a copy factors again."""
        return {
            "version": STATE_VERSION,
            "operator": self._equations.W,
            "fixed": self._equations.fixed,
            "method": self._method,
            "nullspace": self._equations.system.options.nullspace,
            "sources": self._sources.leaves(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(state, STATE_VERSION, "factorisation")
        if "version" not in state:
            self._open(state["_equations"].W, state["_equations"].fixed, "direct", None, [])
        else:
            self._open(*(state[name] for name in ("operator", "fixed", "method", "nullspace", "sources")))

    def __repr__(self) -> str:
        W = self._equations.W
        return f"Factorization(shape={tuple(W.shape)}, dtype={W.dtype}, device={W.device})"
