"""The task that each Krylov method is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ...system import System


class Correction(NamedTuple):
    """The task of finding x with `‖apply(x) − r‖ ≤ goal` in at most `budget` iterations, starting from 0.

    `system` has the inner product. `r` may be overwritten. `precondition` returns a fresh tensor.
    """

    system: System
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
Krylov = Callable[[Correction], tuple[Tensor, int]]


def ratio(a: Tensor, b: Tensor, active: Tensor) -> Tensor:
    """a / b, or 0 in the columns that have finished or broken down."""
    return (a / b).mul_(active).nan_to_num_(0, 0, 0)
