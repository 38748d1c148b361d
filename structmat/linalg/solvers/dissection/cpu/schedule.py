"""The order in which a CPU takes a plan's boxes: whole subtrees on one thread, so that updates stay in its cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ....._util.arrays import Array, group_starts, offsets_of
from ..groups import Group

#: The columns of `Schedule.table`.
(
    OWN,  # the box's pivots, without padding
    SIZE,  # the rows of its front, without padding
    WIDE,  # and with it
    FIRST,  # the padding before its pivots
    ORIGIN,  # where its group's blocks start, and
    SPACING,  # their values, in the factors of one matrix
    BLOCK,  # where its own starts among them
    MEMBERS,  # where its slots start in `Pieces.slots`, past the padding
    SLOT,  # its first pivot's
    GROUP,  # its group's number,
    BOX,  # and its own in that
    LOWEST,  # the first row of its subtree
    STACK,  # where its update lies on a stack, above those of its ancestors and of their earlier children
    ENTRIES,  # how many it has
    SPOTS,  # the addresses of its parts of the group's tables
    PLACES,
    MIRRORS,
    ABOVE,
    COLUMNS,
) = range(19)

#: The rows of an update are padded to a multiple of this.
ALIGNMENT = 8
# A subtree on one thread has at most this share of the work.
_SHARE = 1 / 12
# Less than this is not worth a second thread: of the work of a factorisation, and of the values of a substitution.
_LEAST_WORK, _LEAST_VALUES = 200_000, 1 << 19


class Wave(NamedTuple):
    """Groups that need only the updates of earlier waves."""

    small: list[Group]  # for one launch of the kernel
    large: list[Group]  # for BLAS
    jobs: Array  # (boxes, 2): the first and the last row that each box of `small` takes, the longest first
    work: int
    pivots: int  # the most of any box of the jobs
    size: int
    stack: int  # the values that one job's updates take


class Pieces(NamedTuple):
    """Subtrees that threads substitute in side by side. Each has a copy of its ring, in slots of its own."""

    order: Array  # the table's rows, children first: piece by piece, and then the rest
    bounds: Array  # of the pieces in `order`
    slots: Array  # those of all fronts
    copied: Array  # for each further slot, the one that it stands for


class Schedule:
    """`table` has a row per box, each just after those of its subtree. Other arrays go group by group."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups, self.n_slots = groups, groups[-1].own_slots.stop
        self.numbers = {group: number for number, group in enumerate(self.groups)}
        starts = offsets_of(np.array([group.count for group in self.groups]))
        self.spans = {group: slice(*starts[k : k + 2].tolist()) for group, k in self.numbers.items()}
        self.counts, self.parents = np.diff(starts), np.zeros(starts[-1], np.int64)
        for group in self.groups:
            for child in group.children:
                self.parents[self.spans[child]] = self.spans[group].start + child.parents.numpy()[:, 0]

        box = np.arange(starts[-1]) - starts[:-1].repeat(self.counts)
        first, stop = np.concatenate([group.extents for group in self.groups]).T
        self.pivots, self.wide = pivots, wide = self._each(lambda g: g.pivots), self._each(lambda g: g.size)
        own, size = pivots - first, stop - first
        self.work = own * size**2 + 4 * size**2 + 500
        self.totals = self._up(np.add, np.stack([np.ones_like(box), self.work, own * size], 1))
        lowest = self._down(self._before(self.totals[:, 0]))
        self.rows = lowest + self.totals[:, 0] - 1
        room = (-(-(size - own) // ALIGNMENT) * ALIGNMENT) ** 2
        stack = self._down(self._before(room) + room[self.parents])
        self.peaks = self._up(np.maximum, np.stack([own, size, stack + room], 1))
        self.peaks[:, 2] -= stack
        entries = np.concatenate([group.entry_starts[:-1] for group in self.groups])

        self.table = np.empty((len(box), COLUMNS), np.int64)
        for column, values in {
            OWN: own,
            SIZE: size,
            WIDE: wide,
            FIRST: first,
            ORIGIN: self._each(lambda g: g.first_value),
            SPACING: self._each(lambda g: g.n_values),
            BLOCK: box * pivots * wide,
            MEMBERS: offsets_of(wide)[:-1] + first,
            SLOT: offsets_of(pivots)[:-1] + first,
            GROUP: self._each(self.numbers.get),
            BOX: box,
            LOWEST: lowest,
            STACK: stack,
            ENTRIES: np.concatenate([np.diff(group.entry_starts) for group in self.groups]),
            SPOTS: self._each(lambda g: g.spots.data_ptr()) + 4 * entries,
            PLACES: self._each(lambda g: g.places.data_ptr()) + 4 * entries,
            MIRRORS: self._each(lambda g: g.mirrors.data_ptr()) + 4 * entries,
            ABOVE: self._each(lambda g: g.above.data_ptr()) + 4 * box * (wide - pivots),
        }.items():
            self.table[self.rows, column] = values
        self._waves: dict[int, list[Wave]] = {}

    def _each(self, of_group: Callable[[Group], Any]) -> Array:
        return np.array([of_group(group) for group in self.groups], np.int64).repeat(self.counts)

    def _up(self, combine: np.ufunc, values: Array) -> Array:
        """Over each box's subtree, in place."""
        for span in list(self.spans.values())[:0:-1]:
            combine.at(values[: span.start], self.parents[span], values[span].copy())
        return values

    def _down(self, values: Array) -> Array:
        """The sums over each box and its ancestors, in place."""
        for span in list(self.spans.values())[1:]:
            values[span] += values[self.parents[span]]
        return values

    def _before(self, values: Array) -> Array:
        """The sums over each box's earlier siblings."""
        order, result = np.argsort(self.parents[1:], kind="stable") + 1, np.zeros_like(values)
        sums = offsets_of(values[order])[:-1]
        result[order] = sums - np.maximum.accumulate(sums * group_starts(self.parents[order]))
        return result

    def waves(self, most_pivots: int) -> list[Wave]:
        """For a kernel that takes fronts of up to so many pivots. The first has whole subtrees."""
        if most_pivots not in self._waves:
            share = max(_SHARE * self.totals[0, 1], _LEAST_WORK)
            heights: dict[Group, int] = {}
            fits = {group: group.pivots <= most_pivots and group.is_narrow for group in self.groups}
            for group in reversed(self.groups):
                below = max((heights[child] for child in group.children), default=0)
                is_low = fits[group] and not below and self.totals[self.spans[group], 1].max() <= share
                heights[group] = 0 if is_low else below + 1
            levels: list[list[Group]] = [[] for _ in range(heights[self.groups[0]] + 1)]
            for group in [self.groups[0], *(c for g in self.groups if heights[g] for c in g.children)]:
                levels[heights[group]].append(group)
            self._waves[most_pivots] = [
                self._wave([g for g in groups if fits[g]], [g for g in groups if not fits[g]], not height)
                for height, groups in enumerate(levels)
            ]
        return self._waves[most_pivots]

    def _wave(self, small: list[Group], large: list[Group], with_subtrees: bool) -> Wave:
        if not small:
            return Wave(small, large, np.zeros((0, 2), np.int64), 0, 0, 0, 0)
        boxes = np.r_[tuple(self.spans[group] for group in small)]
        work = self.totals[boxes, 1] if with_subtrees else self.work[boxes]
        rows = self.rows[boxes[np.argsort(-work)]]
        jobs = np.stack([self.table[rows, LOWEST] if with_subtrees else rows, rows], 1)
        peaks = self.peaks[boxes].max(0) if with_subtrees else (*self.table[rows][:, [OWN, SIZE]].max(0), 0)
        return Wave(small, large, jobs, int(work.sum()), *map(int, peaks))

    @cached_property
    def pieces(self) -> Pieces:
        values = self.totals[:, 2]
        share = _SHARE * values[0] if values[0] >= _LEAST_VALUES else -1
        roots = np.flatnonzero((values[self.parents] > share) & (values <= share) & (values > share / 32))
        piece = np.zeros_like(values)
        piece[roots[np.argsort(-values[roots])]] = np.arange(-len(roots), 0)
        piece = self._down(piece).astype(np.int32)  # 0 outside them
        order = np.lexsort((self.rows, piece))
        bounds = np.searchsorted(piece[order], np.arange(-len(roots), 1))

        slots, users = np.concatenate([g.slots.numpy().ravel() for g in self.groups]), piece.repeat(self.wide)
        outside = np.flatnonzero(users != piece.repeat(self.pivots)[slots])
        keys, copies = np.unique(
            users[outside] * np.int64(self.n_slots) + slots[outside], return_inverse=True
        )
        slots[outside] = self.n_slots + copies
        return Pieces(self.rows[order], bounds, slots, keys % self.n_slots)
