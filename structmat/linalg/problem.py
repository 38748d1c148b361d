"""What a solver is given and what it supplies."""

from __future__ import annotations

import cmath
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ..pattern import Pattern


class Problem(NamedTuple):
    """Real, finite, square matrices without autograd history.

    `theta` is `(matrices, n_params)`, and `fixed`, if any, is `(matrices, n)`.
    """

    pattern: Pattern
    backend: str
    theta: Tensor
    fixed: Tensor | None

    @property
    def n(self) -> int:
        return self.pattern.shape[0]

    @property
    def condition_limit(self) -> float:
        """From this condition number on, rounding the entries can make a matrix singular."""
        return 1e14 if self.theta.dtype == torch.float64 else 1 / torch.finfo(torch.float32).eps

    def which(self, matrix: int) -> str:
        """One of the matrices, as the subject of an error message."""
        name = "The matrix" if len(self.theta) == 1 else f"Matrix {matrix} of the batch"
        return name if self.fixed is None else f"{name}, less its fixed nodes,"


class Solver(ABC):
    """The inverses of a problem's matrices on their free nodes."""

    @abstractmethod
    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None) -> Tensor:
        """A fresh x like b, `(matrices, n, k)`. At the fixed nodes b is ignored and x is 0."""


class Options(NamedTuple):
    """The caller's choices, checked."""

    method: str
    rtol: float | None = None
    maxiter: int | None = None


def all_finite(tensor: Tensor) -> bool:
    """A sum is several times faster than `isfinite`, and can only err by overflowing."""
    return cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def require_finite(tensor: Tensor, name: str) -> None:
    if not all_finite(tensor):
        bad = tensor[~tensor.isfinite()]
        raise ValueError(
            f"{name} must be finite, but {len(bad)} of its values are NaN or infinite, such as "
            f"{bad[0].item()}. Find the step that made them."
        )


def precise(tensor: Tensor) -> Tensor:
    """In float64, on the devices that have it."""
    return tensor if tensor.is_mps else tensor.double()
