"""What a solver supplies, and what the caller may ask of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.linalg import LinAlgError


class Options(NamedTuple):
    """The caller's choices, checked. A caller's preconditioner is wrapped to take `(matrices, n, k)`."""

    method: str
    rtol: float | None = None
    maxiter: int | None = None
    preconditioner: str | Callable[[Tensor], Tensor] = "auto"
    nullspace: str | None = None
    #: Whether `"auto"` prepares for many solves, as in `factorize`.
    reused: bool = False
    #: Whether a residual at the level of rounding will do in place of `rtol`, as it does for a direct solver.
    lenient: bool = False


class Info(NamedTuple):
    """How a solve went: the `method` that gave x, its `iterations`, and the largest relative `residual`."""

    method: str
    iterations: int = 0
    residual: float = 0.0


class Unsolved(LinAlgError):
    """This method failed, though another may succeed."""


class Solver(ABC):
    """The inverses of a problem's matrices on their free nodes."""

    #: About the last solve. Only iterative methods fill in the numbers.
    info = Info("direct")
    #: Whether it can do all that `Factored` lists.
    exact = False

    @abstractmethod
    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        """A fresh x like b, `(matrices, n, k)`. At the fixed nodes b is ignored and x is 0.

        A `strict` solve is the caller's own, and the others serve its derivatives.
        """

    def solve_columns(self, b: Tensor, count: int, transpose: bool) -> Tensor:
        """`solve` for one matrix and a b of any shape, whose values are in the order of `(n, count)`."""
        return self.solve(b.detach().reshape(1, -1, count), transpose).reshape(b.shape).detach()


class Factored(Solver):
    """A solver with exact factors. Its results are in float64, with one row a matrix."""

    exact = True
    #: Why the matrices are not symmetric positive definite, if they are not.
    obstacle: str | None = None

    @abstractmethod
    def slogdet(self) -> tuple[Tensor, Tensor]:
        """The determinants' signs, and the logarithms of their magnitudes."""

    @abstractmethod
    def inverse_entries(self) -> Tensor:
        """W⁻ᵀ at W's entries, in the order of `entries`: the gradient of log |det W|."""

    @abstractmethod
    def inverse_diagonal(self) -> Tensor:
        """For definite matrices: `(matrices, n)`."""

    @abstractmethod
    def colour(self, noise: Tensor) -> Tensor:
        """For definite matrices: R·noise, `(matrices, n, k)`, where R·Rᵀ = W⁻¹."""
