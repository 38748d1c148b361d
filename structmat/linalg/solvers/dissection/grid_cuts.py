"""A grid's tree of boxes: the image is halved again and again.

Separators follow from the pattern's entries, so masks, periodic axes and any reach need no rule of their own: the
geometry only says where to cut.
"""

from __future__ import annotations

import numpy as np

from ...._util.arrays import Array
from ....pattern.geometry import Geometry
from .ordering import Tree


def cut_grid(grid: Geometry, rows: Array, cols: Array) -> Tree:
    """Box b has the halves 2 b and 2 b + 1."""
    paths, depth = _paths(_coordinates(grid, rows, cols))
    depths = _separate(paths, depth, rows, cols)
    return Tree((paths + (1 << depth)) >> (depth - depths), depths, np.arange(2 << depth) // 2)


def _coordinates(grid: Geometry, rows: Array, cols: Array) -> list[tuple[Array, int]]:
    """For each direction of cutting: the nodes' positions along it, and the least width of a leaf."""
    pixels = np.nonzero(grid.node_ids() >= 0)
    axes = sorted(range(len(pixels)), key=lambda axis: -np.ptp(pixels[axis]))
    axes = axes[:1] + [axis for axis in axes[1:] if np.ptp(pixels[axis])]
    straight = [(pixels[axis], 8 if len(axes) == 1 else 3) for axis in axes]
    if len(axes) == 1 or np.ptp(pixels[axes[1]]) < 15 or not len(rows):
        return straight
    sample = np.random.default_rng(0).integers(len(rows), size=2000)
    steps = [np.abs(pixels[axis][rows[sample]] - pixels[axis][cols[sample]]) for axis in axes[:2]]
    steps = [np.minimum(step, grid.shape[axis] - step) for step, axis in zip(steps, axes, strict=False)]
    across, down, both = np.quantile([*steps, sum(steps)], 0.99, axis=1, method="lower")
    if both > min(across, down):
        return straight
    # Without diagonal neighbours a slanted cut has as many nodes as a straight one, and encloses twice the area.
    a, b = (pixels[axis] for axis in axes[:2])
    least = 4 if len(a) < 8000 else 3  # a factor that fits the cache is read sooner in larger pieces
    return [(a + b, least), (a - b, least), *straight[2:]]


def _paths(coordinates: list[tuple[Array, int]]) -> tuple[Array, int]:
    """Each node's way from the root to its leaf, one bit per cut, and the number of cuts.

    The image is centred in a frame of equal leaves, so that all inner boxes of a level are alike.
    """
    cuts, cells = [], []
    for axis, (position, least) in enumerate(coordinates):
        extent = int(np.ptp(position)) + 1
        bits = (-(-extent // (2 * least - 1)) - 1).bit_length()
        width = -(-extent // (1 << bits))
        cells.append((position - position.min() + ((width << bits) - extent) // 2) // width)
        cuts += [(width << bit, axis, bit) for bit in range(bits)]
    paths = np.zeros(len(cells[0]), np.int64)
    for _, axis, bit in sorted(cuts, reverse=True):
        paths = 2 * paths + (cells[axis] >> bit & 1)
    return paths, len(cuts)


def _separate(paths: Array, depth: int, rows: Array, cols: Array) -> Array:
    """The depth of each node's box. An entry across a cut puts its first node in the separator."""
    crossed = (depth - np.frexp(paths[rows] ^ paths[cols])[1]).astype(np.int8)
    depths = np.full(len(paths), depth)
    for level in range(depth):
        across = np.flatnonzero(crossed == level)
        a, b = rows[across], cols[across]
        depths[np.where(paths[a] < paths[b], a, b)[np.minimum(depths[a], depths[b]) > level]] = level
    return depths
