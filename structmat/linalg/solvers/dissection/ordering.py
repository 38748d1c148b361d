"""From a tree of cuts to fronts: which nodes are eliminated together, and which others they then touch.

A *box* is a part of the graph. Its *separator* is the nodes that part the boxes within it, and its *ring* is the
nodes outside it that it touches.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...._util.arrays import Array, number_groups, offsets_of, sort_order


class Tree(NamedTuple):
    """An entry joins two nodes only if one's box lies within the other's. All boxes lie within one root."""

    boxes: Array  # for each node, the box in whose separator it is
    depths: Array  # and that box's depth
    parents: Array  # for each box, the one around it

    def with_wide_root(self, most: int) -> Tree:
        """With as many of the top levels in the root as have at most `most` nodes together."""
        levels = np.searchsorted(np.bincount(self.depths).cumsum(), most, "right")
        return self._replace(depths=np.maximum(0, self.depths - max(0, levels - 1)))


class Level(NamedTuple):
    """The boxes at one depth. A box's *front* is its separator and then its ring, in the order of elimination."""

    separators: Array  # each box's count of them
    rings: Array
    parents: Array  # each box's, in the level above
    starts: Array  # where each box's front starts, in the next two
    nodes: Array
    above: Array  # for a ring's node, its position in the parent's front
    entry_starts: Array  # where each box's entries start, in the next four
    entries: Array  # those whose earlier node is in the separator
    is_upper: Array  # whether that node is the entry's row
    earlier: Array  # the positions of an entry's two nodes in the front
    later: Array


def dissect(tree: Tree, rows: Array, cols: Array) -> list[Level]:
    """The levels, root first, for a symmetric pattern with one of each mirrored pair of entries given."""
    n, depths, depth = len(tree.boxes), tree.depths, int(tree.depths.max())
    boxes = tree.boxes * (depths > 0)
    order = sort_order(depth - depths, boxes)
    rank = np.empty(n, rows.dtype)
    rank[order] = np.arange(n)
    boxes, bounds = boxes[order], offsets_of(np.bincount(depth - depths, minlength=depth + 1))
    earlier, later = np.minimum(rank[rows], rank[cols]), np.maximum(rank[rows], rank[cols])
    entries = sort_order(earlier).astype(rows.dtype)
    earlier, later, is_upper = earlier[entries], later[entries], (earlier == rank[rows])[entries]

    # From the leaves up, a front is a separator, its neighbours and the children's rings. A key is (box, rank).
    levels: list[Level] = []
    names, rings, in_ring = np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, bool)
    for low, high in zip(bounds[:-1], bounds[1:], strict=True):
        parents = tree.parents if len(levels) < depth else np.zeros_like(tree.parents)
        own = slice(*np.searchsorted(earlier, [low, high]))
        parts = [
            boxes[low:high] * n + np.arange(low, high),
            boxes[earlier[own]] * n + later[own],
            parents[rings // n] * n + rings % n,
        ]
        keys = np.concatenate(parts)
        place, first = number_groups(keys)
        keys, children = keys[first], names
        names = np.union1d(boxes[low:high], parents[children])
        box = np.searchsorted(names, keys // n)
        starts = offsets_of(np.bincount(box, minlength=len(names)))
        position = (place - starts[box[place]]).astype(np.int32)
        pivots, partners, inherited = np.split(position, np.cumsum([len(part) for part in parts[:2]]))
        if levels:
            levels[-1].parents[:] = np.searchsorted(names, parents[children])
            levels[-1].above[in_ring] = inherited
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
                is_upper=is_upper[own],
                earlier=pivots[earlier[own] - low],
                later=partners.copy(),
            )
        )
    return levels[::-1]
