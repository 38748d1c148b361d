"""What the Krylov methods share. Their data is `(matrices, n, k)`, and each column is a system of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Correction(NamedTuple):
    """The task of finding x with `‖apply(x) − r‖ ≤ goal` in at most `budget` iterations, starting from 0.

    `r` may be overwritten. `jacobi` is the preconditioner's diagonal.
    """

    apply: Callable[[Tensor], Tensor]
    jacobi: Tensor
    r: Tensor
    goal: Tensor
    budget: int


#: Returns x and the number of iterations. It may stop early, since the caller checks the true residual.
Method = Callable[[Correction], tuple[Tensor, int]]


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-2, keepdim=True)


def norm(a: Tensor) -> Tensor:
    return dot(a, a).sqrt()


def ratio(a: Tensor, b: Tensor, active: Tensor) -> Tensor:
    """a / b, or 0 in the columns that have finished or broken down."""
    return torch.where(active, a / b, 0).nan_to_num(0, 0, 0)
