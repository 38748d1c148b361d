"""`factorize`, and the `Factorization` that it returns."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_choice, as_int, require_version
from .._util.memory import require_memory
from .._util.modes import outside_graphs
from ..operator import Operator, conversions
from ..operator.freshness import Sources
from . import derivatives
from .arguments import as_fixed, as_options, check_operator
from .columns import from_real
from .determinants import logdet_of
from .equations import Equations
from .factor_derivatives import InverseDiagonal, Sample
from .host import solvable, with_double
from .tracing import refuse_recording

STATE_VERSION = 1


def factorize(
    W: Operator, *, fixed: Any = None, method: str = "auto", nullspace: str | None = None
) -> Factorization:
    """Factor W once, for any number of differentiable solves.

    Args:
        W: a square operator, or a batch of them.
        fixed: a bool mask `(..., n)`, as in `solve`.
        method: `"direct"`; `"iterative"`, which keeps the preconditioner; or `"auto"`, for direct if it fits.
        nullspace: `"constant"` for a bare symmetric Laplacian, as in `solve`.

    Returns:
        A `Factorization`, which also gives the log-determinant, variances and draws.

    Raises:
        torch.linalg.LinAlgError: if W is singular. With `"iterative"`, that may show only in a solve.
        ValueError: if W is not square, θ is not finite, or `fixed` or `nullspace` does not suit W.
        MemoryError: if `method="direct"` and the factors cannot fit.

    Examples:
        >>> step = sm.linalg.factorize(sm.Operator(sm.grid(2), torch.ones(1)).laplacian().add_diagonal(1.0))
        >>> step.solve(torch.tensor([9.0, 0.0]), steps=2)
        tensor([5., 4.])
    """
    return Factorization(W, fixed=fixed, method=method, nullspace=nullspace)


class Factorization:
    """The factors of an operator, as `factorize` returns them. It takes the same arguments.

    Factor again after each optimiser step: every method raises once θ has been changed in place. A pickle or a copy
    holds only the operator and the arguments, and factors again on first use.
    """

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
        self._options = as_options(W, method, None, None, "auto", nullspace)._replace(reused=True)
        self._operator, self._fixed = W, as_fixed(fixed, W)
        self._sources = Sources([W._origin, *sources], [W._sources])

    @cached_property
    def _equations(self) -> Equations:
        """Made on first use, since a pickle may be read before its tensors have their values."""
        return Equations(solvable(self._operator), self._fixed, self._options)

    @outside_graphs
    @with_double
    def solve(self, b: Tensor, dim: int | None = None, *, steps: int = 1) -> Tensor:
        """As `sm.linalg.solve(W, b, fixed=fixed, dim=dim)`. The backward pass uses these factors too.

        Args:
            b: the right-hand sides, `(n,)` or `(..., n, k)`, in θ's dtype.
            dim: -1 for b of shape `(..., n)`, as in `W.matvec`.
            steps: solve this many times, each with the last result, as one node of the autograd graph.

        Returns:
            x, shaped as b, with the batch axes of W, b and `fixed` broadcast.

        Raises:
            torch.linalg.LinAlgError: if x overflows, or iterations do not reach the required accuracy.
            ValueError: if b has the wrong shape or device, or is not finite.
            RuntimeError: if θ was changed in place after it was factored.

        Examples:
            >>> Q = sm.Operator(sm.grid(3), torch.ones(2)).laplacian()
            >>> field = sm.linalg.factorize(Q, fixed=[True, False, False])
            >>> field.solve(torch.tensor([5.0, 0.0, 1.0]))
            tensor([5., 6., 7.])
        """
        steps = steps if type(steps) is int and steps == 1 else as_int(steps, "steps", minimum=0)
        return self._fresh().solve(b, dim, None, steps)

    @outside_graphs
    @with_double
    def logdet(self) -> Tensor:
        """As `sm.linalg.logdet`, of W without the fixed nodes' rows and columns.

        With a `nullspace`, it is the sum of the logarithms of the non-zero eigenvalues.

        Returns:
            One value per matrix, `(...)`.

        Raises:
            torch.linalg.LinAlgError: if W is a real triangle with a negative determinant, or neither a triangle nor
                symmetric or Hermitian positive definite.
            RuntimeError: if θ was changed in place after it was factored.

        Examples:
            >>> Q = sm.Operator(sm.grid(3), torch.tensor([2.0, 3.0])).laplacian()
            >>> sm.linalg.factorize(Q, fixed=[True, False, False]).logdet().exp().round()
            tensor(6.)
        """
        return logdet_of(self._fresh())

    @outside_graphs
    @with_double
    def inverse_diagonal(self) -> Tensor:
        """For positive definite W, the diagonal of W⁻¹: a Gaussian field's marginal variances.

        The result costs about two factorisations, but its derivative one solve per node.

        Returns:
            Real values `(..., n)`, which are 0 at the fixed nodes.

        Raises:
            torch.linalg.LinAlgError: if W is not symmetric or Hermitian positive definite.
            RuntimeError: if θ was changed in place after it was factored.

        Examples:
            >>> Q = sm.Operator(sm.grid(3), torch.ones(2)).laplacian()
            >>> field = sm.linalg.factorize(Q, fixed=[True, False, False])
            >>> field.inverse_diagonal()
            tensor([0., 1., 2.])
        """
        equations = self._fresh()
        variances = InverseDiagonal.apply(*equations.matrices(), equations.inverse)
        return equations.restore(variances[:, : equations.W.shape[-1]])

    @outside_graphs
    @with_double
    def sample(self, count: int, *, generator: torch.Generator | None = None) -> Tensor:
        """For positive definite W, exact draws from the Gaussian N(0, W⁻¹).

        Args:
            count: how many, for each matrix.
            generator: the source of the noise.

        Returns:
            The draws, `(..., count, n)`, which are 0 at the fixed nodes.

        Raises:
            torch.linalg.LinAlgError: if W is not symmetric or Hermitian positive definite.
            RuntimeError: if θ was changed in place after it was factored.
            NotImplementedError: from a derivative of the draws, which have none.

        Examples:
            >>> Q = sm.Operator(sm.grid(3), torch.ones(2)).laplacian()
            >>> field = sm.linalg.factorize(Q, fixed=[True, False, False])
            >>> field.sample(5, generator=torch.Generator().manual_seed(0)).shape
            torch.Size([5, 3])
        """
        equations, count = self._fresh(), as_int(count, "count", minimum=0)
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(
                f"generator must be a torch.Generator, but is a {type(generator).__name__}. Use "
                "torch.Generator().manual_seed(seed)."
            )
        (theta, fixed), W = equations.matrices(), equations.W
        shape = (len(theta), count, equations.inverse.pattern.shape[0])
        require_memory(24 * math.prod(shape), f"{count:,} draws", "Draw fewer at a time.")
        source = W.device if generator is None else generator.device
        noise = torch.randn(shape, generator=generator, dtype=W.dtype.to_real(), device=source)
        draws = Sample.apply(theta, fixed, noise.to(W.device, theta.dtype).mT, equations.inverse)
        draws = from_real(equations.restore(draws), W.dtype).mT.contiguous()
        return draws / math.sqrt(2) if W.dtype.is_complex else draws

    def to_linear_operator(self) -> Any:
        """One matrix's inverse, as `solve` applies it, as a SciPy `LinearOperator`, without gradients.

        Returns:
            A `scipy.sparse.linalg.LinearOperator` of shape `(n, n)`, which takes and gives NumPy arrays.

        Raises:
            ValueError: if W or `fixed` is a batch.
            RuntimeError: if θ was changed in place after it was factored.

        Examples:
            >>> Q = sm.Operator(sm.grid(3), torch.ones(2)).laplacian()
            >>> field = sm.linalg.factorize(Q, fixed=[True, False, False])
            >>> (field.to_linear_operator() @ [5.0, 0.0, 1.0]).tolist()
            [5.0, 6.0, 7.0]
        """
        equations = self._fresh()
        W = equations.W
        conversions.require_one_matrix(equations.restore(equations.matrices()[0]), "to_linear_operator")

        def apply(x: Tensor, adjoint: bool) -> Tensor:
            if x.is_complex() and not W.dtype.is_complex:
                return torch.complex(apply(x.real, adjoint), apply(x.imag, adjoint))
            equations, x = self._fresh(), x.to(W.dtype)
            (theta, fixed), inverse, columns = (
                equations.matrices(),
                equations.inverse,
                equations.columns(x, None),
            )
            x = columns.gather(x)
            if fixed is None:
                return columns.restore(derivatives.solve(inverse, theta, None, x, adjoint))
            # With K the mask, the map is x ↦ K x + S (x − W K x). Unlike `solve`, it projects out a nullspace.
            if adjoint:
                y = derivatives.solve(inverse, theta, fixed, x, True)
                return columns.restore(y + fixed[..., None] * (x - inverse.product(theta, y, True, True)))
            known = fixed[..., None] * x
            x = x - inverse.product(theta, known, constants=True)
            return columns.restore(known + derivatives.solve(inverse, theta, fixed, x))

        return conversions.linear_operator(torch.no_grad()(apply), W.pattern.shape, W.dtype, W.device)

    def _fresh(self) -> Equations:
        refuse_recording()
        self._sources.check()
        return self._equations

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, without the factors: a copy factors again."""
        return {
            "version": STATE_VERSION,
            "operator": self._operator,
            "fixed": self._fixed,
            "method": self._options.method,
            "nullspace": self._options.nullspace,
            "sources": self._sources.leaves(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(state, STATE_VERSION, "factorisation")
        if "version" not in state:
            self._open(state["_equations"].W, state["_equations"].fixed, "direct", None, [])
        else:
            self._open(*(state[name] for name in ("operator", "fixed", "method", "nullspace", "sources")))

    def __repr__(self) -> str:
        W = self._operator
        return f"Factorization(shape={tuple(W.shape)}, dtype={W.dtype}, device={W.device})"
