"""What the Krylov methods share. Their data is `(matrices, n, k)`, and each column is a system of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Correction(NamedTuple):
    """The task of finding x with `‖apply(x) − r‖ ≤ goal` in at most `budget` iterations, starting from 0.

    `r` may be overwritten. `precondition` returns a fresh tensor.
    """

    apply: Callable[[Tensor], Tensor]
    precondition: Callable[[Tensor], Tensor]
    r: Tensor
    goal: Tensor
    budget: int
    stride: int

    def is_due(self, iteration: int) -> bool:
        """Whether to wait for the device and test for the end: at 1, 2, 4 and so on, up to every `stride`."""
        return iteration % self.stride == 0 or (iteration < self.stride and iteration.bit_count() == 1)


#: Returns x and the number of iterations. It may stop early, since the caller checks the true residual.
Method = Callable[[Correction], tuple[Tensor, int]]


def dot(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[0] == a.shape[-1] == 1:
        return torch.dot(a.flatten(), b.flatten()).view(1, 1, 1)
    return (a * b).sum(-2, keepdim=True)


def norm(a: Tensor) -> Tensor:
    return dot(a, a).sqrt()


def ratio(a: Tensor, b: Tensor, active: Tensor) -> Tensor:
    """a / b, or 0 in the columns that have finished or broken down."""
    return (a / b).mul_(active).nan_to_num_(0, 0, 0)
