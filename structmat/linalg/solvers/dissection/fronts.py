"""The plan of a nested dissection: boxes padded to one size in groups, with index tables on the device."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._util.arrays import Array, index_type, offsets_of, ragged_range
from ....operator.arithmetic import split
from ....pattern import Pattern
from ...entries import mirror_places
from .cpu.schedule import Schedule
from .grid_cuts import cut_grid
from .groups import Group
from .ordering import Level, Tree, dissect


class Limits(NamedTuple):
    """Of a group."""

    values: int  # in its fronts: what a CPU keeps in its cache, or what makes few launches
    fronts: int  # ROCm's batched routines take no more
    padding: int  # stored values that cost as much as one more group


def limits(device: torch.device) -> Limits:
    return Limits(1 << 20, 1 << 20, 1 << 13) if device.type == "cpu" else Limits(1 << 27, 65_535, 1 << 18)


class Plan:
    """All that a factorisation needs of the pattern. `groups` has parents before their children.

    Without a `tree` the pattern's grid is cut. The root takes in the top levels, up to `root` nodes.
    """

    def __init__(self, pattern: Pattern, tree: Tree | None, device: torch.device, root: int) -> None:
        entries, grid = split(pattern)[0]._structure, pattern._metadata.grid
        mirrors, self.n_entries = mirror_places(pattern, torch.device("cpu")).numpy(), entries.n_params
        terms, kind = entries.terms.listed(), index_type(self.n_entries + 1, 4 * pattern.shape[0])
        is_single = mirrors[terms.params] == self.n_entries
        #: Whether an entry lacks its mirror image.
        self.has_gaps, once = bool(is_single.any()), (terms.rows >= terms.cols) | is_single
        rows, cols, places = (index[once].astype(kind) for index in (terms.rows, terms.cols, terms.params))
        del terms
        if tree is None:
            assert grid is not None
            tree = cut_grid(grid, rows, cols)
        levels = dissect(tree.with_wide_root(root), rows, cols)
        self.device, self.limits, self.n_slots, self.n_values = device, limits(device), 0, 0
        self.groups: list[Group] = []
        slots, pairs = np.empty(pattern.shape[0], np.int64), np.stack([places, mirrors[places].astype(kind)])
        pairs[1, rows == cols] = self.n_entries
        self._add(levels, np.zeros(1, np.int64), None, pairs, slots)
        #: Each node's slot.
        self.slots = torch.from_numpy(slots).to(device)
        if self.n_slots >= 2**30:
            raise MemoryError(
                f"Nested dissection takes under 2**30 rows, not {self.n_slots}. Use method='iterative'."
            )
        self.largest = max(group.count * group.size**2 for group in self.groups)
        self.flops = sum(2 * group.count * group.pivots * group.size**2 for group in self.groups)
        self.widest = max(group.size for group in self.groups)
        #: How many matrices at a time keep each group within the limits.
        most = max(group.count for group in self.groups)
        self.batch = max(1, min(self.limits.values // self.largest, self.limits.fronts // most))

    @cached_property
    def schedule(self) -> Schedule:
        """For a CPU's kernels."""
        return Schedule(self.groups)

    @cached_property
    def staged_slots(self) -> dict[Group, Tensor]:
        """Each group's `slots`, flattened, with its own in a second set of slots after the first."""
        return {
            g: torch.cat([g.slots[:, : g.pivots] + self.n_slots, g.slots[:, g.pivots :]], 1).flatten()
            for g in self.groups
        }

    def _add(self, levels: list[Level], boxes: Array, parent: Any, pairs: Array, slots: Array) -> Group:
        """Make one group of these boxes of `levels[0]`, and those below it.

        `parent` has, for each box, its parent's position in its group and where that one's front starts.
        `pairs` has the places of each entry and of its mirror image.
        """
        level = levels[0]
        own, rest, starts = (sizes[boxes, None] for sizes in (level.separators, level.rings, level.starts))
        count, pivots, ring = len(boxes), max(1, int(own.max())), int(rest.max())
        size, first = pivots + ring, pivots - own

        own_slots = self.n_slots + np.arange(count * pivots).reshape(count, pivots)
        real = np.arange(pivots) >= first
        slots[level.nodes[(starts - first + np.arange(pivots))[real]]] = own_slots[real]
        real = np.arange(ring) < rest
        members = (starts + own + np.arange(ring))[real]
        ring_slots, above = np.repeat(own_slots[:, :1], ring, 1), np.zeros((count, ring), np.int64)
        ring_slots[real], above[real] = slots[level.nodes[members]], level.above[members]
        parents, parents_first = parent or (0 * own, 0)
        above = above + parents_first * real
        np.maximum.accumulate(above, 1, out=above)  # the padding too must stay in the upper triangle

        counts = level.entry_starts[boxes + 1] - level.entry_starts[boxes]
        (box, k), entry_starts = ragged_range(counts), offsets_of(counts)
        entry = level.entry_starts[boxes][box] + k
        corners = np.arange(count) * size**2 + first[:, 0] * (size + 1)
        spots = corners[box] + level.earlier[entry].astype(np.int64) * size + level.later[entry]
        both = pairs.take(level.entries[entry], 1)
        both = np.where(level.is_upper[entry], both, both[::-1])

        front_slots, above = np.hstack([own_slots, ring_slots]).astype(np.int32), above.astype(np.int32)
        tables = front_slots, parents, above, spots.astype(index_type(count * size**2)), *both
        extents = np.hstack([first, pivots + rest]).astype(np.int64)
        tensors = (torch.from_numpy(table).to(self.device) for table in tables)
        group = Group(count, pivots, ring, self.n_slots, self.n_values, *tensors, extents, entry_starts)  # type: ignore[arg-type,call-arg]
        self.groups.append(group)
        self.n_slots += count * pivots
        self.n_values += group.n_values

        if len(levels) > 1:
            below, position = levels[1], np.full(len(level.rings), -1)
            position[boxes] = np.arange(count)
            children = np.flatnonzero(position[below.parents] >= 0)
            for part in _parts(below, children, self.limits):
                part = part[np.argsort(position[below.parents[part]], kind="stable")]
                at = position[below.parents[part]]
                group.children.append(self._add(levels[1:], part, (at[:, None], first[at]), pairs, slots))
        return group


def _parts(level: Level, boxes: Array, limits: Limits) -> list[Array]:
    """The boxes in as few parts as keep to the limits, with boxes of like size together."""
    own, ring, count = level.separators[boxes], level.rings[boxes], len(boxes)
    if count <= 1:
        return [boxes] if count else []
    size = int(own.max() + ring.max())
    if (padded := count * int(own.max()) * size) > limits.padding:
        stored, order, cut = min((_best_cut(own, ring, key) for key in (own, ring)), key=lambda best: best[0])
    if padded <= limits.padding or padded - stored <= limits.padding:
        if count * size**2 <= limits.values and count <= limits.fronts:
            return [boxes]
        order, cut = np.argsort(own + ring, kind="stable"), count // 2
    return [part for half in np.split(boxes[order], [cut]) for part in _parts(level, np.sort(half), limits)]


def _best_cut(own: Array, ring: Array, key: Array) -> tuple[int, Array, int]:
    """The fewest values that two groups store if `key` parts them; the order by `key`, and where to cut it."""

    def stored(order: Array) -> Array:
        pivots, rings = np.maximum.accumulate(own[order]), np.maximum.accumulate(ring[order])
        return (np.arange(1, len(order) + 1) * pivots * (pivots + rings))[:-1]

    order = np.argsort(key, kind="stable")
    totals = stored(order) + stored(order[::-1])[::-1]
    return int(totals.min()), order, int(totals.argmin()) + 1
