"""The two matrices of an eigenproblem, on vectors that are complex if they are: `(1, n, columns)`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from ..operator import Operator
from ..operator.arithmetic import add_diagonal, concatenated
from ..pattern import Pattern
from .equations import as_real
from .solver import Options, Solver
from .solvers.auto import make_solver
from .system import System


class Hermitian:
    """One matrix, made exactly so. `system` is it in real form. `dtype` is the caller's."""

    refusal = (
        "eigsh needs a symmetric or Hermitian matrix, but this one is not {}. Use a symmetric pattern, or pass "
        "(W + W.T) / 2. For a normalised Laplacian, pass W.laplacian() with mass=W.degree()."
    )

    def __init__(self, pattern: Pattern, backend: str, theta: Tensor, dtype: torch.dtype) -> None:
        self.n, self.dtype, self.is_complex = pattern.shape[0], theta.dtype, theta.is_complex()
        pattern, theta = as_real(pattern, theta[None].clone())
        system = System(pattern, backend, theta, None, dtype)
        system.taps = None  # `combined` lists the entries, so no estimate may count on an FFT
        if not system.traits.symmetric:
            raise ValueError(self.refusal.format("Hermitian" if self.is_complex else "symmetric"))
        if not system.traits.closely_symmetric:
            system = System(system.entries, backend, system.symmetric_values, None, dtype)
        self.system, self.diagonal, self.sizes = (
            system,
            system.diagonal[:, : self.n],
            system.sizes[:, : self.n],
        )

    def split(self, x: Tensor) -> Tensor:
        """As `system` takes it."""
        return torch.cat([x.real, x.imag], -2) if self.is_complex else x

    def join(self, x: Tensor) -> Tensor:
        return torch.complex(*x.tensor_split(2, -2)) if self.is_complex else x

    def apply(self, x: Tensor) -> Tensor:
        return self.join(self.system.apply(self.split(x)))

    def solve(self, solver: Solver, b: Tensor) -> Tensor:
        """With the solver of a matrix of this kind."""
        return self.join(solver.solve(self.split(b), False))

    def to_dense(self) -> Tensor:
        system = self.system
        matrix = Operator(system.pattern, system.theta[0], backend=system.backend).to_dense()
        matrix = self.join(matrix[:, : self.n])
        return (matrix + matrix.mH) / 2

    def combined(self, factor: float, mass: Mass, shift: float) -> System:
        """factor · W − shift · M."""
        system, values = self.system, factor * self.system.symmetric_values
        if mass.is_diagonal:
            pattern, theta = add_diagonal(system.entries, values, -shift * mass.system.diagonal[..., 0])
        else:
            pattern = system.entries + mass.system.entries
            theta = concatenated(values, -shift * mass.system.symmetric_values)
        return System(pattern, system.backend, theta, None, self.dtype)


class Mass(Hermitian):
    """M = D B D, where D is diagonal and B has ones on its diagonal. Most masses are diagonal, so that B = I."""

    refusal = (
        "mass must be symmetric or Hermitian, but is not {}. Use a symmetric pattern, or pass (M + M.T) / 2."
    )

    def __init__(
        self, pattern: Pattern, backend: str, theta: Tensor, dtype: torch.dtype, nodes: Tensor | None
    ) -> None:
        super().__init__(pattern, backend, theta, dtype)
        if not (self.diagonal > 0).all():
            node = self.diagonal.argmin()
            raise ValueError(
                f"mass must be positive, but is {float(self.diagonal.min()):g} at node "
                f"{int(node if nodes is None else nodes[node])}. If it holds degrees, drop the isolated nodes or add "
                "a small number."
            )
        #: D⁻¹.
        self.roots, self.is_diagonal = self.diagonal.rsqrt(), torch.equal(self.sizes, self.diagonal)

    def weigh(self, x: Tensor) -> Tensor:
        """B x, for x of shape `(..., n, columns)`. It may be x itself."""
        return self._scaled(self.apply, self.roots, x)

    def unweigh(self, y: Tensor) -> Tensor:
        """B⁻¹ y."""
        return self._scaled(lambda b: self.solve(self._solver, b), 1 / self.roots, y)

    def _scaled(self, function: Callable[[Tensor], Tensor], scales: Tensor, x: Tensor) -> Tensor:
        if self.is_diagonal or not x.numel():
            return x
        columns = x.movedim(-2, 0)
        result = function(scales * columns.flatten(1)).mul_(scales)
        return result.reshape(columns.shape).movedim(0, -2)

    @cached_property
    def _solver(self) -> Solver:
        """Factors prove that M is definite. Where they do not fit, conjugate gradients find out."""
        options = Options("auto", reused=True)
        try:
            solver = make_solver(self.system, options)
            if solver.factors is None:
                return make_solver(self.system, options._replace(method="cg"))
            obstacle = solver.factors.obstacle and "indefinite"
        except LinAlgError:
            obstacle = "singular"
        if obstacle:
            raise ValueError(f"mass must be positive definite, but is {obstacle}. Add to its diagonal.")
        return solver

    def bounds(self) -> tuple[float, float]:
        """On B's eigenvalues. The lower one is an estimate. It raises unless B is positive definite."""
        if self.is_diagonal:
            return 1.0, 1.0
        x = self.join(self.system.noise())
        for _ in range(5):
            x = self.unweigh(x / x.norm())
        return 0.5 / float(x.norm()), float((self.sizes / self.diagonal).max())

    def forget(self) -> None:
        vars(self).pop("_solver", None)
