"""Nested dissection of a grid: which nodes are eliminated together, and which others they then touch.

The image is halved again and again, into a tree of boxes. A box's *separator* is the nodes that part its two
halves, and its *ring* is the nodes outside it that it touches. Both follow from the pattern's entries, so masks,
periodic axes and any reach need no rule of their own: the geometry only says where to cut.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...._util.arrays import Array, number_groups, offsets_of, sort_order
from ....pattern.geometry import Geometry


class Level(NamedTuple):
    """The boxes at one depth. A box's *front* is its separator and then its ring, in the order of elimination."""

    separators: Array  # each box's count of them
    rings: Array
    parents: Array  # each box's, in the level above
    starts: Array  # where each box's front starts, in the next two
    nodes: Array
    above: Array  # for a ring's node, its position in the parent's front
    entry_starts: Array  # where each box's entries start, in the next three
    entries: Array  # those whose earlier node is in the separator
    earlier: Array  # the positions of an entry's two nodes in the front
    later: Array


def dissect(grid: Geometry, rows: Array, cols: Array) -> list[Level]:
    """The levels, root first, for a symmetric pattern with one of each mirrored pair of entries given."""
    n = grid.n_nodes
    paths, depth = _paths(_coordinates(grid, rows, cols))
    depths = _separate(paths, depth, rows, cols)
    boxes = paths >> (depth - depths)
    order = sort_order(depth - depths, boxes)
    rank = np.empty(n, rows.dtype)
    rank[order] = np.arange(n)
    boxes, bounds = boxes[order], offsets_of(np.bincount(depth - depths, minlength=depth + 1))
    earlier, later = np.minimum(rank[rows], rank[cols]), np.maximum(rank[rows], rank[cols])
    entries = sort_order(earlier).astype(rows.dtype)
    earlier, later = earlier[entries], later[entries]

    # From the leaves up, a front is a separator, its neighbours and the children's rings. A key is (box, rank).
    levels: list[Level] = []
    names, rings, in_ring = np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, bool)
    for low, high in zip(bounds[:-1], bounds[1:], strict=True):
        own = slice(*np.searchsorted(earlier, [low, high]))
        parts = [
            boxes[low:high] * n + np.arange(low, high),
            boxes[earlier[own]] * n + later[own],
            rings // n // 2 * n + rings % n,
        ]
        keys = np.concatenate(parts)
        place, first = number_groups(keys)
        keys, children = keys[first], names
        names = np.union1d(boxes[low:high], children // 2)
        box = np.searchsorted(names, keys // n)
        starts = offsets_of(np.bincount(box, minlength=len(names)))
        position = (place - starts[box[place]]).astype(np.int32)
        pivots, partners, inherited = np.split(position, np.cumsum([len(part) for part in parts[:2]]))
        if levels:
            levels[-1].parents[:], levels[-1].above[in_ring] = (
                np.searchsorted(names, children // 2),
                inherited,
            )
        in_ring = keys % n >= high
        rings, sizes = keys[in_ring], np.bincount(box[in_ring], minlength=len(names))
        levels.append(
            Level(
                separators=np.diff(starts) - sizes,
                rings=sizes,
                parents=np.zeros(len(names), np.int64),
                starts=starts,
                nodes=order[keys % n].astype(rows.dtype),
                above=np.zeros(len(keys), np.int32),
                entry_starts=offsets_of(np.bincount(box[place[earlier[own] - low]], minlength=len(names))),
                entries=entries[own],
                earlier=pivots[earlier[own] - low],
                later=partners.copy(),
            )
        )
    return [level for level in reversed(levels) if len(level.rings)]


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
