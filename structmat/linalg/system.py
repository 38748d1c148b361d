"""One θ's solvers, and the contractions that derivative rules need beside them."""

from __future__ import annotations

import math
from typing import cast

from torch import Tensor

from ..kernels import outer, product
from ..pattern import Pattern
from ..pattern.structure import Structure
from .choice import make_solver
from .problem import Problem
from .solver import Factored, Options, Solver
from .tracing import readable, require_finite


class System:
    """The solver of one θ and one mask.

    It is made on first use inside a primitive, where `torch.func` has unwrapped them. Every later call,
    and every derivative, brings the same values.
    """

    def __init__(self, pattern: Pattern, backend: str, options: Options) -> None:
        self.pattern, self.backend, self.options = pattern, backend, options
        self.made: Solver | None = None
        self._exact: Solver | None = None
        self._made_for: tuple[object, ...] = ()

    def solver(self, theta: Tensor, fixed: Tensor | None, columns: int = 1) -> Solver:
        if self.made is None:
            self.made = make_solver(self.problem(theta, fixed), self.options, columns)
        self._require_same(theta)
        return self.made

    def factors(self, theta: Tensor, fixed: Tensor | None) -> Factored:
        """The solver if it has exact factors, and otherwise one that has."""
        if self._exact is None and self.made is not None and self.made.exact:
            self._exact = self.made
        elif self._exact is None:
            options = Options("direct", nullspace=self.options.nullspace)
            self._exact = make_solver(self.problem(theta, fixed), options)
            if self.made is None and self.options.method in ("direct", "auto"):
                self.made = self._exact
        self._require_same(theta)
        return cast(Factored, self._exact)

    def problem(self, theta: Tensor, fixed: Tensor | None) -> Problem:
        self._require_same(theta)
        count = math.prod(theta.shape[:-1])
        theta = readable(theta).reshape(count, theta.shape[-1])
        require_finite(theta, "theta")
        fixed = None if fixed is None else readable(fixed).reshape(count, fixed.shape[-1])
        return Problem(self.pattern, self.backend, theta, fixed)

    def _require_same(self, theta: Tensor) -> None:
        kind = (theta.numel(), theta.shape[-1], theta.dtype, theta.device)
        self._made_for = self._made_for or kind
        if kind != self._made_for:  # kernels check no bounds
            raise RuntimeError("theta's data was replaced after it was factored. Factor it again.")

    def along(self, tangent: Tensor, x: Tensor, transpose: bool) -> Tensor:
        """dW·x."""
        return product(self.pattern._structure, self.backend, tangent, x, -2, transpose, False)

    def outer(self, g: Tensor, x: Tensor, structure: Structure | None = None, inner: int = 2) -> Tensor:
        """The gradient of gᵀ·W·x in θ, summed over the last `inner` axes."""
        return outer(structure or self.pattern._structure, self.backend, g, x, -2, g.ndim - inner)
