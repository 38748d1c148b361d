"""`solve`, `factorize` and `logdet`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from .._util.cache import cached
from .._util.checks import require_version
from .._util.modes import can_inspect, outside_graphs
from ..kernels import product
from ..operator import Operator
from ..operator.arithmetic import broadcast_batches, homogeneous
from ..operator.freshness import Sources
from ..pattern import Pattern, algebra
from . import derivatives
from .arguments import Columns, as_fixed, as_options, check_data, check_operator
from .choice import triangle
from .derivatives import System
from .problem import Options, require_finite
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
) -> Tensor:
    """The x with `W @ x = b`, differentiable in θ and b to any order.

    A singular matrix or a failure to converge raises `torch.linalg.LinAlgError`.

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

    Examples:
        >>> L = sm.Operator(sm.grid(3), torch.tensor([1.0, 3.0])).laplacian()
        >>> sm.linalg.solve(L, torch.tensor([1.0, 0.0, 0.0]), fixed=[True, False, True])
        tensor([1.0000, 0.2500, 0.0000])
    """
    if not isinstance(W, Operator) and hasattr(W, "_solve"):  # a sharded operator solves for itself
        return W._solve(b, fixed=fixed, dim=dim, method=method, rtol=rtol, maxiter=maxiter, x0=x0)
    check_operator(W, "solve")
    return _Equations(W, fixed, as_options(W, method, rtol, maxiter)).solve(b, dim, x0)


def factorize(W: Operator, *, fixed: Any = None) -> Factorization:
    """Factor W once, on the CPU, for any number of differentiable solves.

    Args:
        W: a square operator, or a batch of them.
        fixed: a bool mask `(..., n)`, as in `solve`.

    Examples:
        >>> step = sm.linalg.factorize(sm.Operator(sm.grid(2), torch.ones(1)).laplacian().add_diagonal(1.0))
        >>> step.solve(step.solve(torch.tensor([9.0, 0.0])))
        tensor([5., 4.])
    """
    return Factorization(W, fixed=fixed)


def logdet(W: Operator) -> Tensor:
    """The exact log-determinant of a triangular or symmetric positive definite operator, differentiably.

    Args:
        W: a square operator, or a batch of them.

    Examples:
        >>> W = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0])).laplacian().add_diagonal(1.0)
        >>> sm.linalg.logdet(W).exp().round()
        tensor(29.)
    """
    if isinstance(W, Operator) and W.pattern.shape[0] == W.pattern.shape[1] and triangle(W.pattern):
        return _triangular_logdet(W, None)
    return _definite_logdet(W)


class Factorization:
    """What `factorize` returns. Using it after θ was changed in place raises."""

    @outside_graphs
    def __init__(self, W: Operator, *, fixed: Any = None) -> None:
        check_operator(W, "factorize")
        self._equations = _Equations(W, fixed, Options("triangular" if triangle(W.pattern) else "direct"))
        self._sources = Sources([W._origin], [W._sources])
        self._equations.prepare()

    @outside_graphs
    def solve(self, b: Tensor, dim: int | None = None) -> Tensor:
        """As `sm.linalg.solve(W, b, fixed=fixed, dim=dim)`. The backward pass uses these factors too."""
        return self._fresh().solve(b, dim, None)

    @outside_graphs
    def logdet(self) -> Tensor:
        """As `sm.linalg.logdet`, of W without the rows and columns of the fixed nodes."""
        return self._fresh().logdet()

    def _fresh(self) -> _Equations:
        refuse_recording()
        self._sources.check()
        return self._equations

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, without the factors: a copy factors again."""
        return {
            "version": STATE_VERSION,
            "operator": self._equations.W,
            "fixed": self._equations.fixed,
            "sources": self._sources.leaves(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(state, STATE_VERSION, "factorisation")
        if "version" not in state:
            state = {"operator": state["_equations"].W, "fixed": state["_equations"].fixed, "sources": []}
        W = state["operator"]
        self._equations = _Equations(
            W, state["fixed"], Options("triangular" if triangle(W.pattern) else "direct")
        )
        self._sources = Sources([W._origin, *state["sources"]], [W._sources])

    def __repr__(self) -> str:
        W = self._equations.W
        return f"Factorization(shape={tuple(W.shape)}, dtype={W.dtype}, device={W.device})"


class _Equations:
    """An operator and a mask, as the real system that the primitives take."""

    def __init__(self, W: Operator, fixed: Any, options: Options) -> None:
        self.W, self.fixed = W, as_fixed(fixed, W)
        pattern = W.pattern
        if W.dtype.is_complex:
            pattern = cached(homogeneous(pattern, W.theta)[0], _real_form)
        self.system = System(pattern, W.backend, options)

    def _matrices(self) -> tuple[Tensor, Tensor | None]:
        """The system's θ and mask. They are derived on each use, under that use's grad mode."""
        theta, fixed = self.W._values(), self.fixed
        if theta.is_complex():
            theta = homogeneous(self.W.pattern, theta)[1]
            theta = torch.cat([theta.real, -theta.imag, theta.imag, theta.real], -1)
            fixed = None if fixed is None else torch.cat([fixed, fixed], -1)
        if fixed is None or fixed.shape[:-1] == theta.shape[:-1]:
            return theta, fixed
        batch = broadcast_batches(theta.shape[:-1], fixed.shape[:-1])
        return theta.expand(*batch, -1), fixed.expand(*batch, -1)

    def prepare(self) -> None:
        theta, fixed = self._matrices()
        nothing = theta.new_zeros((*theta.shape[:-1], self.system.pattern.shape[0], 0))
        derivatives.solve(self.system, theta.detach(), fixed, nothing)

    def solve(self, b: Tensor, dim: int | None, x0: Tensor | None) -> Tensor:
        columns, system = Columns(b, "b", dim, self.W, self.fixed), self.system
        if x0 is not None:
            check_data(x0, "x0", self.W)
            if x0.shape not in (b.shape, columns.shape):
                raise ValueError(
                    f"x0 has shape {tuple(x0.shape)} but the solution has {tuple(columns.shape)}. Pass one guess a "
                    "right-hand side."
                )
            x0 = _as_real(columns.gather(x0.detach()))
        (theta, fixed), data = self._matrices(), _as_real(columns.gather(b))
        if fixed is None:
            x = derivatives.solve(system, theta, None, data, x0, strict=True)
        else:
            known = torch.where(fixed[..., None], data, 0)
            data = data - product(system.pattern._structure, system.backend, theta, known, -2)
            x = known + derivatives.solve(system, theta, fixed, data, x0, strict=True)
        if b.is_complex():
            x = torch.complex(x[..., : columns.n, :], x[..., columns.n :, :])
        return columns.restore(x)

    def logdet(self) -> Tensor:
        if triangle(self.W.pattern):
            return _triangular_logdet(self.W, self.fixed)
        result = derivatives.logdet(self.system, *self._matrices())
        return result / 2 if self.W.dtype.is_complex else result


def _real_form(pattern: Pattern) -> Pattern:
    """[[Re, −Im], [Im, Re]], which is symmetric positive definite if W is Hermitian positive definite."""
    n = pattern.shape[0]
    parts = [(pattern._structure, row, col) for row in (0, n) for col in (0, n)]
    return Pattern._of(algebra.assemble((2 * n, 2 * n), parts, disjoint=True))


def _as_real(data: Tensor) -> Tensor:
    return torch.cat([data.real, data.imag], -2) if data.is_complex() else data


@outside_graphs
def _definite_logdet(W: Operator) -> Tensor:
    check_operator(W, "logdet")
    return _Equations(W, None, Options("direct")).logdet()


def _triangular_logdet(W: Operator, fixed: Tensor | None) -> Tensor:
    """Plain tensor code, so it compiles and stays on its device. There a bad value gives NaN or −inf."""
    diagonal = W.diagonal() if fixed is None else torch.where(fixed, 1, W.diagonal())
    sign = diagonal.sgn().prod(-1)
    if can_inspect(diagonal):
        require_finite(W.theta.detach(), "theta")
        if (sign == 0).any():
            raise LinAlgError(
                "The matrix is singular: it is triangular with a zero on the diagonal at node "
                f"{int((diagonal == 0).nonzero()[0, -1])}. Use add_diagonal, or sm.triangular(..., unit=True)."
            )
        if not sign.is_complex() and (sign < 0).any():
            raise LinAlgError(
                "logdet needs a positive determinant, but this triangle's is negative. For log |det|, use "
                "W.diagonal().abs().log().sum(-1)."
            )
    return diagonal.abs().log().sum(-1) + sign.log()
