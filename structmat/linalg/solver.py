"""What solvers and preconditioners supply, and what the caller may ask of them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from ..kernels import outer
from ..operator.arithmetic import diagonal, split
from .system import System

OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)


class Preconditioner(NamedTuple):
    #: From residuals, `(matrices, n, k)`, to fresh approximate solutions.
    apply: Callable[[Tensor], Tensor]
    #: The iterations between two tests for the end, each of which waits for the device.
    stride: int = 8
    #: Whether it is within a small factor of W⁻¹ in every direction, so that it turns a residual into an error.
    faithful: bool = False
    #: For the transposed matrices, if they need another.
    transposed: Callable[[Tensor], Tensor] | None = None


class Options(NamedTuple):
    """The caller's choices, checked, and what follows from the call."""

    method: str
    rtol: float | None = None
    maxiter: int | None = None
    #: A name in the table of preconditioners, `"auto"`, or a function that makes one.
    preconditioner: str | Callable[[System], Preconditioner] = "auto"
    nullspace: str | None = None
    #: About how many right-hand sides each matrix has.
    columns: int = 1
    #: Whether many solves will follow, as after `factorize`.
    reused: bool = False
    #: Whether a residual at the level of rounding will do in place of `rtol`, as it does for a direct solver.
    lenient: bool = False
    #: Whether iterations return what they have when they end, unchecked. It is the caller's `strict=False`.
    best_effort: bool = False
    #: Whether only factors that may exchange any two rows will do, since others were too inexact.
    must_pivot: bool = False
    #: The share of `rtol` that this system may use, if it is part of a larger one.
    rtol_share: float = 1.0
    #: The estimated time of the best method of another family. One that runs longer may raise `OutOfTime`.
    seconds: float = math.inf


class Attempt(NamedTuple):
    """A method that was tried and given up, as `Info.attempts` lists it. It unpacks as `(method, reason)`.

    Attributes:
        method: its name, such as `"cg"`.
        reason: why it was given up, in words for a person to read.

    Examples:
        >>> A = sm.Operator(sm.grid(9), torch.ones(8)).laplacian().add_diagonal(0.1)
        >>> x, info = sm.linalg.solve(A, torch.arange(9.0), preconditioner="jacobi", maxiter=1, return_info=True)
        >>> info.method, [attempt.method for attempt in info.attempts]
        ('direct', ['cg'])
    """

    method: str
    reason: str


class _Outcome(NamedTuple):
    method: str
    iterations: int = 0
    #: A solver that does not measure it leaves NaN, and `solve` finds it if it is asked for.
    residual: float = math.nan


class Info(_Outcome):
    """How a solve went, from `solve` or `lstsq` with `return_info=True`.

    It unpacks as `(method, iterations, residual)`, and describes the forward pass only.

    Attributes:
        method (str): the method that gave x, such as `"direct"` or `"cg"`.
        iterations (int): how many it took; 0 if it does not iterate.
        residual (float): the largest relative residual of any right-hand side: `‖b − W x‖ / ‖b‖` for `solve`, and
            `‖Aᵀ(b − A x) − P x‖ / ‖Aᵀb‖` for `lstsq`.
        attempts: one `Attempt` for each method that was given up before, in order.

    Examples:
        >>> A = sm.Operator(sm.grid(3), torch.ones(2)).laplacian().add_diagonal(1.0)
        >>> x, info = sm.linalg.solve(A, torch.ones(3), return_info=True)
        >>> info.method, info.iterations, info.residual < 1e-6, info.attempts
        ('direct', 0, True, ())
    """

    attempts: tuple[Attempt, ...] = ()

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, attempts={self.attempts})"


class Unsolved(LinAlgError):
    """This method failed, though another may succeed."""


class FamilyFailed(Unsolved):
    """The method that suits the matrix best in its family failed, so only another family may succeed."""


class OutOfTime(Unsolved):
    """The method has used up `Options.seconds`. It is tried again, without a limit, if all others fail."""


class Solver(ABC):
    """The inverses of a system's matrices on their free nodes."""

    #: About the last solve.
    info: Info
    #: The methods that it has left.
    attempts: tuple[Attempt, ...] = ()

    @abstractmethod
    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        """A fresh x like b: `(matrices, n, k)`, in θ's dtype. At the fixed nodes b is ignored and x is 0.

        A `strict` solve is the caller's own, and the others serve its derivatives.
        """

    @property
    def factors(self) -> Factored | None:
        """Its exact factors, if it has any."""
        return None


class Factored(Solver):
    """A solver with exact factors. Its results have one row per matrix."""

    system: System
    info = Info("direct")
    #: Why the matrices are not symmetric positive definite, if they are not.
    obstacle: str | None = None
    #: About how much memory the factors of one matrix keep.
    nbytes = 0.0

    @property
    def factors(self) -> Factored | None:
        return self

    @abstractmethod
    def slogdet(self) -> tuple[Tensor, Tensor]:
        """The determinants' signs, and the logarithms of their magnitudes.

        For the real form of a complex W, the signs are W's own, which are complex, and the magnitudes are |det W|².
        """

    def inverse_entries(self) -> Tensor:
        """W⁻ᵀ at W's entries, in the order of `System.values`. Only the next two methods need it.

        It raises `Unsolved` if the factors are good enough only for solves, which can be refined.
        """
        raise NotImplementedError

    def logdet_gradient(self) -> Tensor:
        """That of log |det W| in θ."""
        system, entries = self.system, self.inverse_entries()[..., None]
        ones = entries.new_ones((len(entries), system.n, 1))
        return outer(split(system.pattern)[1], system.backend, entries, ones, -2, 1)

    def inverse_diagonal(self) -> Tensor:
        """For definite matrices, which have all entries of the diagonal: `(matrices, n)`."""
        return diagonal(self.system.entries, self.inverse_entries(), self.system.backend)

    @abstractmethod
    def sample(self, noise: Tensor) -> Tensor:
        """For definite matrices: R·noise, `(matrices, n, k)`, where R·Rᵀ = W⁻¹."""


class Method(NamedTuple):
    """A row of the table of solvers. `method=` selects rows by their `name` or their `family`.

    Its functions take the kind of `System` that its table is for.
    """

    name: str
    #: Rows that fail for like reasons, such as `"direct"` and `"iterative"`. Determinants take a direct one.
    family: str
    #: Whether it is worth trying. A row that the caller names is made anyway, and says what is wrong.
    applies: Callable[[Any, Options], bool]
    #: The seconds for one matrix's forward and backward pass on a small CPU. With 0 no other row is estimated.
    cost: Callable[[Any, Options], float]
    make: Callable[[Any, Options], Solver]
    #: Whether it needs no values on the host and does not wait for them. On an accelerator it is tried first.
    stays_on_device: bool = False
