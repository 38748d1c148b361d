"""Sets of parameters that are equal up to sign."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._util.arrays import Array

if TYPE_CHECKING:
    from ..simd.launch import Table

#: In place of a parameter: the number 0.
ZERO = -1
_FEW_LINKS = 20_000  # for these, Python is quicker than loading Numba


class SignedUnionFind:
    """Node 0 is the number 0, and node `k + 1` is parameter `k`. A set's root is its lowest node."""

    def __init__(self, n_params: int) -> None:
        #: Twice each node's parent, plus 1 if the node is its parent's negative.
        self.parents = np.arange(0, 2 * n_params + 2, 2)
        self.n_links = 0

    def join(self, a: Array, b: Array | int, flips: Array | bool) -> None:
        """θ[a] = θ[b], or −θ[b] where `flips`."""
        ends = np.empty((2, len(a)), np.int64)
        ends[0], ends[1] = 2 * a + 2, 2 * b + 2 + flips
        self.n_links += len(a)
        if self.n_links > _FEW_LINKS and (launch := _compiled()):
            launch(1, 0, len(a), ends.ctypes.data, self.parents.ctypes.data)
        else:
            _join(0, 1, len(a), ends.ravel(), self.parents)

    def roots(self) -> tuple[Array, Array]:
        """For each parameter the lowest of its set, or `ZERO`, and its sign beside that one."""
        while not np.array_equal(above := self.parents[self.parents >> 1] ^ (self.parents & 1), self.parents):
            self.parents = above
        return (self.parents[1:] >> 1) - 1, 1.0 - 2 * (self.parents[1:] & 1)

    def are_roots(self) -> Array:
        """For each parameter, whether it is the lowest of a set that is not 0."""
        return self.parents[1:] == np.arange(2, 2 * len(self.parents), 2)

    def count(self) -> int:
        return int(self.are_roots().sum())


def _join(begin: int, end: int, count: int, ends: Table, parents: Table) -> None:
    for k in range(count):
        a, b = ends[k], ends[count + k]
        for _ in range(2):
            while parents[a >> 1] >> 1 != a >> 1:  # up to the root, halving the path
                above = parents[a >> 1]
                parents[a >> 1] = parents[above >> 1] ^ (above & 1)
                a = parents[a >> 1] ^ (a & 1)
            a, b = b, a
        if a >> 1 != b >> 1:
            parents[max(a, b) >> 1] = min(a, b) ^ (max(a, b) & 1)
        elif a != b:  # the set is its own negative
            parents[a >> 1] = 0


@functools.cache
def _compiled() -> Any:
    import numba

    from ..simd.launch import kernel

    return None if numba.config.DISABLE_JIT else kernel(_join)(torch.float64)
