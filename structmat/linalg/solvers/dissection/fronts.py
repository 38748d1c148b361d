"""The plan of a nested dissection: boxes padded to one size in groups, with index tables on the device."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._util.arrays import Array, index_type, offsets_of, ragged_range
from ....operator.arithmetic import split
from ....pattern import Pattern
from ...entries import mirror_places
from .ordering import Level, dissect


def group_values(device: torch.device) -> int:
    """How many values a group's fronts may hold: what a CPU keeps in its cache, or what makes few launches."""
    return 1 << 20 if device.type == "cpu" else 1 << 27


@dataclass(eq=False)
class Group:
    """`count` boxes of one level whose parents are in one group, each with `pivots` + `ring` rows.

    The unknowns of all separators, padding included, are numbered consecutively as *slots*. A padded pivot is a
    row of the identity. A padded row of a ring is zero, so it needs no place of its own.
    """

    count: int
    pivots: int
    ring: int
    first_slot: int
    slots: Tensor  # (count, size): those of each front
    parents: Tensor  # (count, 1)
    above: Tensor  # (count, ring): the rows of the parent's front
    places: Tensor  # its entries, in the order of `entries`,
    spots: Tensor  # and where they lie in the upper triangles of the flattened fronts
    extents: Array  # (count, 2): where the padding starts among each box's pivots, and in its front
    entry_starts: Array  # where each box's entries start
    spans: Array  # for each box of the parents' group, where its children start in this one
    children: list[Group] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.pivots + self.ring

    @property
    def is_narrow(self) -> bool:
        return self.places.dtype == self.spots.dtype == torch.int32

    @property
    def own_slots(self) -> slice:
        return slice(self.first_slot, self.first_slot + self.count * self.pivots)


class Plan:
    """All that a factorisation needs of the pattern. `groups` has parents before their children."""

    def __init__(self, pattern: Pattern, device: torch.device) -> None:
        entries = split(pattern)[0]._structure
        mirrors = mirror_places(pattern, torch.device("cpu")).numpy()
        terms, kind = entries.terms.listed(), index_type(entries.n_params, 4 * pattern.shape[0])
        once = (terms.rows >= terms.cols) | (mirrors[terms.params] == entries.n_params)
        rows, cols, places = (index[once].astype(kind) for index in (terms.rows, terms.cols, terms.params))
        del terms
        assert pattern._metadata.grid is not None
        levels = dissect(pattern._metadata.grid, rows, cols)
        self.device, self.n_slots, self.n_values = device, 0, 0
        self.groups: list[Group] = []
        slots = np.empty(pattern.shape[0], np.int64)
        self._add(levels, np.zeros(1, np.int64), None, places, slots)
        #: Each node's slot.
        self.slots = torch.from_numpy(slots).to(device)
        if self.n_slots >= 2**31:
            raise MemoryError(
                f"Nested dissection takes under 2**31 rows, not {self.n_slots}. Use method='iterative'."
            )
        self.largest = max(group.count * group.size**2 for group in self.groups)
        self.flops = sum(2 * group.count * group.pivots * group.size**2 for group in self.groups)
        self.widest = max(group.size for group in self.groups)

    def _add(self, levels: list[Level], boxes: Array, parent: Any, places: Array, slots: Array) -> Group:
        """Make one group of these boxes of `levels[0]`, and those below it.

        `parent` has, for each box, its parent's position in its group and separator's size; then that group's pivots
        and count.
        """
        level = levels[0]
        own, rest, starts = (sizes[boxes, None] for sizes in (level.separators, level.rings, level.starts))
        count, pivots, ring = len(boxes), max(1, int(own.max())), int(rest.max())
        size = pivots + ring

        own_slots = self.n_slots + np.arange(count * pivots).reshape(count, pivots)
        real = np.arange(pivots) < own
        slots[level.nodes[(starts + np.arange(pivots))[real]]] = own_slots[real]
        real = np.arange(ring) < rest
        members = (starts + own + np.arange(ring))[real]
        ring_slots, above = np.repeat(own_slots[:, :1], ring, 1), np.zeros((count, ring), np.int64)
        ring_slots[real], above[real] = slots[level.nodes[members]], level.above[members]
        parents, parents_own, parents_pivots, parents_count = parent or (0 * own, 0 * own, 0, 1)
        above += real * (above >= parents_own) * (parents_pivots - parents_own)
        np.maximum.accumulate(above, 1, out=above)  # the padding too must stay in the upper triangle

        spans = offsets_of(np.bincount(parents[:, 0], minlength=parents_count))

        counts = level.entry_starts[boxes + 1] - level.entry_starts[boxes]
        (box, k), entry_starts = ragged_range(counts), offsets_of(counts)
        entry = level.entry_starts[boxes][box] + k
        later = level.later[entry] + (level.later[entry] >= own[box, 0]) * (pivots - own[box, 0])
        spots = ((box * size + level.earlier[entry]) * size + later).astype(index_type(count * size**2))

        front_slots, above = np.hstack([own_slots, ring_slots]).astype(np.int32), above.astype(np.int32)
        tables = front_slots, parents, above, places[level.entries[entry]], spots
        extents = np.hstack([own, pivots + rest]).astype(np.int64)
        tensors = (torch.from_numpy(table).to(self.device) for table in tables)
        group = Group(count, pivots, ring, self.n_slots, *tensors, extents, entry_starts, spans)  # type: ignore[arg-type,call-arg]
        self.groups.append(group)
        self.n_slots += count * pivots
        self.n_values += count * pivots * size

        if len(levels) > 1:
            below, position = levels[1], np.full(len(level.rings), -1)
            position[boxes] = np.arange(count)
            children = np.flatnonzero(position[below.parents] >= 0)
            for part in _parts(below, children, group_values(self.device)):
                at = position[below.parents[part]]
                group.children.append(
                    self._add(levels[1:], part, (at[:, None], own[at], pivots, count), places, slots)
                )
        return group


def _parts(level: Level, boxes: Array, room: int) -> list[Array]:
    """The boxes in as few parts as fit, with boxes of like size together."""
    own, ring = level.separators[boxes], level.rings[boxes]
    if len(boxes) <= 1 or len(boxes) * int(own.max() + ring.max()) ** 2 <= room:
        return [boxes] if len(boxes) else []
    halves = np.array_split(boxes[np.argsort(own + ring, kind="stable")], 2)
    return [part for half in halves for part in _parts(level, np.sort(half), room)]
