"""Large clouds in few dimensions, on a CPU: SciPy's k-d tree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..._util.arrays import Array, group_starts, sort_order
from .clouds import Clouds, Found, confirmed

_BLOCK = 1 << 19  # candidates at a time
_MARGIN = 1e-12  # the tree's own bounds are rounded


class Trees:
    """One tree per cloud, built when it is first asked."""

    def __init__(self, clouds: Clouds) -> None:
        self.clouds, self.built = clouds, dict[int, Any]()

    def __call__(self, rows: Array, width: int) -> Iterator[Found]:
        offsets, numbers = self.clouds.tiles(rows, len(self.clouds.points))
        for cloud, own in zip(numbers.tolist(), np.split(rows, offsets[1:-1]), strict=False):
            low, high = self.clouds.starts[cloud : cloud + 2].tolist()
            if cloud not in self.built:
                self.built[cloud] = _Tree(self.clouds.points[low:high].double().numpy(), self.clouds.k)
            tree, radius = self.built[cloud], self.clouds.radius
            own = tree.by_leaf(own - low)
            for block in np.array_split(own, min(len(own), 1 + len(own) * width // _BLOCK)):
                # Besides the neighbours: the point itself, and one more to show that the last is not tied.
                cols, distances = tree.nearest(block, width + 2, radius)
                floor = distances[:, -1] * (1 - _MARGIN)
                rows_, cols_ = torch.from_numpy(block + low), torch.from_numpy(cols + low)
                yield confirmed(rows_, cols_, torch.from_numpy(distances), torch.from_numpy(floor), radius)


class _Tree:
    def __init__(self, points: Array, k: int) -> None:
        from scipy.spatial import KDTree

        self.points, self.members = points, _eligible(points, k)
        self.tree = KDTree(points[self.members], leafsize=16, balanced_tree=False)
        self.places = np.zeros(len(points), np.int64)
        self.places[self.members[self.tree.indices]] = np.arange(len(self.members))

    def by_leaf(self, rows: Array) -> Array:
        """In an order in which each query finds the last one's part of the tree in the cache."""
        return rows[sort_order(self.places[rows])]

    def nearest(self, rows: Array, count: int, radius: float) -> tuple[Array, Array]:
        reach = max(radius * (1 + 4 * _MARGIN), 1e-150)  # SciPy's bound is exclusive, and gets squared
        distances, found = self.tree.query(
            self.points[rows], count, distance_upper_bound=reach, workers=torch.get_num_threads()
        )
        return self.members.take(found, mode="clip"), distances


def _eligible(points: Array, k: int) -> Array:
    """Without all but the first `k + 1` of equal points. Nobody takes the others, and a tree cannot split them."""
    first = np.sort(points[:, 0])
    if not (first[k + 1 :] == first[: -k - 1]).any():
        return np.arange(len(points))
    order, places = sort_order(*points.T), np.arange(len(points))
    ranks = places - np.maximum.accumulate(places * group_starts(*points[order].T))
    return order[ranks <= k]
