"""The inverse of one θ's matrices: its solver, and the contractions that derivative rules need beside it."""

from __future__ import annotations

import contextlib
import math

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from .._util.memory import empty
from ..kernels import outer, product
from ..kernels.calls import Call
from ..pattern import Pattern
from .solver import Factored, Options, Solver, Unsolved
from .solvers.auto import make_factors, make_solver
from .system import Spans, System
from .tracing import all_finite, readable, require_finite


class Inverse:
    """S, which inverts W on the free nodes and is zero elsewhere.

    θ is `(..., n_params)`, `fixed` is `(..., n)` and node data is `(..., n, k)`, all with the same leading axes.
    The solver is made on first use inside a primitive, where `torch.func` has unwrapped θ and the mask. Every
    later call, and every derivative, brings the same values. `dtype` and `exact` are as in `System`.

    A subclass that holds only some of W's rows overrides `system`, `at_columns` and `from_columns`.
    """

    def __init__(
        self, pattern: Pattern, backend: str, dtype: torch.dtype, options: Options, exact: Spans
    ) -> None:
        self.pattern, self.backend, self.dtype, self.options = pattern, backend, dtype, options
        self.size, self._real, self.exact = pattern.shape[0], dtype.to_real(), exact
        self.call = Call(pattern._structure, backend, -2, False, True)
        self.solver: Solver | None = None
        self._factors: Factored | None = None

    def system(self, theta: Tensor, fixed: Tensor | None) -> System:
        return System(self.pattern, self.backend, *self.matrices(theta, fixed), self.dtype, self.exact)

    def make(self, theta: Tensor, fixed: Tensor | None, options: Options) -> Solver:
        return make_solver(self.system(theta, fixed), options)

    def at_columns(self, x: Tensor) -> Tensor:
        """As `System.at_columns`, but differentiable."""
        return x

    def from_columns(self, y: Tensor) -> Tensor:
        return y

    def matrices(self, theta: Tensor, fixed: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """As a system takes them. θ is copied, since a fused optimiser changes it unseen by autograd."""
        count = math.prod(theta.shape[:-1])
        theta = readable(theta).detach().reshape(count, theta.shape[-1])
        require_finite(theta, "theta")
        fixed = None if fixed is None else readable(fixed).reshape(count, fixed.shape[-1])
        return empty(theta.shape, theta).copy_(theta), fixed

    def apply(
        self,
        theta: Tensor,
        fixed: Tensor | None,
        b: Tensor,
        guess: Tensor | None,
        transpose: bool,
        strict: bool,
    ) -> Tensor:
        """S·b or Sᵀ·b, without history. Only a `strict` solve, the caller's own, refuses NaN in b."""
        b = readable(b)
        if b.dim() != 3:  # under vmap
            shape = (math.prod(b.shape[:-2]), *b.shape[-2:])
            guess = None if guess is None else guess.reshape(shape)
            return Inverse.apply(self, theta, fixed, b.reshape(shape), guess, transpose, strict).view(b.shape)
        count, _, columns = b.shape
        if self.solver is None and count and self.size:
            self.solver = self.make(theta, fixed, self.options._replace(columns=columns))
        if self.solver is None or not columns:
            return b.new_zeros(b.shape)
        if guess is not None:
            require_finite(guess := readable(guess), "x0")
        x = self.solver.solve(b, transpose, guess, strict)
        if strict:
            result = x if x.dtype is self._real else x.to(self._real)
            # NaN in b shows in x, except at a fixed node.
            if not all_finite(result if fixed is None else result + 0 * b):
                require_finite(b, "b")
                raise LinAlgError(
                    f"The solution overflows {self.dtype}, so the matrix is nearly singular or b is too large. "
                    "Scale them, or add to the diagonal with add_diagonal."
                )
        return x

    def factors(self, theta: Tensor, fixed: Tensor | None) -> Factored:
        """The solver's exact factors if it has any, and otherwise others."""
        if self._factors is None and self.solver is not None:
            self._factors = self.solver.factors
        if self._factors is None:
            self._factors = make_factors(self.system(theta, fixed), self.options.nullspace)
            if self.solver is None and self.options.method != "iterative":
                self.solver = self._factors
        return self._factors

    def logdet_gradient(self, theta: Tensor, fixed: Tensor | None) -> Tensor:
        """That of log |det W| in θ, without history."""
        factors = self.factors(theta, fixed)
        with contextlib.suppress(Unsolved):
            return factors.logdet_gradient()
        self._factors = make_factors(self.system(theta, fixed), self.options.nullspace, must_pivot=True)
        return self._factors.logdet_gradient()

    def product(self, theta: Tensor, x: Tensor, transpose: bool = False, constants: bool = False) -> Tensor:
        """dW·x for a tangent of θ; or, with the `constants`, W·x."""
        structure = self.pattern._structure
        if transpose:
            return self.from_columns(product(structure, self.backend, theta, x, -2, True, constants))
        return product(structure, self.backend, theta, self.at_columns(x), -2, False, constants)

    def outer(self, g: Tensor, x: Tensor) -> Tensor:
        """The gradient of gᵀ·W·x in θ."""
        return outer(self.pattern._structure, self.backend, g, self.at_columns(x), -2, g.ndim - 2)
