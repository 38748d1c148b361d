"""A Laplacian-like matrix on the host, as weights between nodes and leaks to the ground.

In that form merging nodes only adds positive numbers, so the weakest edge keeps all its digits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from scipy.sparse.csgraph import connected_components

from ...._util.arrays import Array, index_type, offsets_of, sort_order
from ...._util.cache import cached
from ....kernels import resolve
from ....pattern import Pattern
from ...entries import indices_of
from ...system import System


class Network(NamedTuple):
    """The weights by rows, without the diagonal. A node's mass is the sum of its members' diagonal entries."""

    starts: Array
    cols: Array
    weights: Array
    leaks: Array
    masses: Array

    def matrix(self) -> Any:
        n = len(self.leaks)
        links = csr_array((self.weights, self.cols, self.starts), (n, n))
        matrix = (diags_array(links @ np.ones(n) + self.leaks) - links).tocsr()
        matrix.sort_indices()
        return matrix

    def is_anchored(self, growth: Array) -> bool:
        """From a factor's solution for the masses. W⁻¹ gives at least 1, and a component that floats, mean zero."""
        if (growth > 0.01).all():
            return True
        labels = connected_components(self.matrix() != 0, directed=False)[1]
        return bool((np.bincount(labels, growth) > 0.01 * np.bincount(labels)).all())

    def shrunk(self, merges: int) -> tuple[Network, Array | None]:
        """A smaller network, with each node's number in it plus one; or this one, if it hardly shrinks."""
        small, groups = self, np.arange(1, len(self.leaks) + 1)
        for _ in range(merges):
            small, labels = small._merged()
            groups = np.append(0, labels + 1)[groups]
        return (small, groups) if merges and len(small.cols) < len(self.cols) / 2 else (self, None)

    def around(self, solve: Callable[[Array], Array], groups: Array) -> Callable[[Array], Array]:
        """From a solver of the shrunk network, one of this. Two sweeps damp what varies within the groups."""
        from ....simd.launch import address
        from .merging import sweep_down, sweep_up

        down, up = (sweep(torch.float64, wide=self.cols.itemsize == 8) for sweep in (sweep_down, sweep_up))
        arrays, count = (*self[:3], 1 / self.masses, groups.astype(self.cols.dtype)), groups.max() + 1

        def cycle(r: Array) -> Array:
            z, coarse = np.empty_like(r), np.zeros(count)
            arguments = (1, 0, len(r), *map(address, (*arrays, r, z, coarse)))
            down(*arguments)
            coarse[0], coarse[1:] = 0, solve(coarse[1:])
            up(*arguments)
            return z

        return cycle

    def _merged(self) -> tuple[Network, Array]:
        """A network of about half the size, and each node's number in it, or −1."""
        resolve("numba", "cpu")
        from ....simd.launch import address
        from .merging import contract, pair_up

        n, wide = len(self.leaks), self.cols.itemsize == 8
        labels, paired = np.full(n, -2, np.int64), np.zeros(n, np.int64)
        pair_up(torch.float64, wide=wide)(1, 0, n, *map(address, (*self, labels, paired)))
        count, members = labels.max(initial=-1) + 1, sort_order(labels)[np.count_nonzero(labels < 0) :]
        leaks, masses = (np.bincount(labels + 1, values, count + 1)[1:].astype(float) for values in self[3:])
        seen, starts = np.full(count, -1, np.int64), np.zeros(count + 1, np.int64)
        cols, weights = np.empty_like(self.cols), np.empty_like(self.weights)
        arrays = (members, labels, *self[:3], seen, starts, cols, weights, leaks)
        contract(torch.float64, wide=wide)(1, 0, len(members), *map(address, arrays))
        return Network(starts, cols[: starts[-1]], weights[: starts[-1]], leaks, masses), labels


def _links(pattern: Pattern) -> tuple[Array, Array, Array]:
    rows, cols, places = indices_of(pattern)
    off, n = rows != cols, pattern.shape[0]
    return offsets_of(np.bincount(rows[off], minlength=n)), cols[off].astype(index_type(n)), places[off]


def networks_of(system: System) -> list[Network]:
    """One per matrix. A fixed node has only a leak, and what rounding left below zero is zero."""
    starts, cols, places = cached(system.pattern, _links)
    parts = (system.symmetric_values, system.sums[..., 0].clamp(min=0), system.diagonal[..., 0])
    return [
        Network(starts, cols, np.maximum(-values[places], 0), leaks, masses)
        for values, leaks, masses in zip(*(t.cpu().double().contiguous().numpy() for t in parts), strict=True)
    ]
