"""The CPU's kernels for the fronts of a nested dissection.

Small fronts are assembled and eliminated one at a time, within the cache. BLAS does the large ones' arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....._util.memory import empty
from .....simd.launch import Indices, Lanes, Launcher, Reals, Table, address, inline, kernel
from .....simd.registers import CACHE_LINE
from .....simd.vectors import add, load, store, width, zeros
from ..groups import Group
from . import schedule as at
from . import tiles
from .pointers import indices_at, one_register, shifted, take_next, values_at
from .schedule import Schedule, Wave


@inline
def _update_of(row: Any, updates: Any, matrix: int, stack: Any) -> Any:
    """Where a box's update lies, and how far apart its rows are. It is on the stack unless its group has a tensor."""
    tensor = shifted(updates, 4 * row[at.GROUP])
    if tensor[0]:
        return shifted(values_at(tensor[0], stack), matrix * tensor[1] + row[at.BOX] * tensor[2]), tensor[3]
    return shifted(stack, row[at.STACK]), -((row[at.OWN] - row[at.SIZE]) // at.ALIGNMENT) * at.ALIGNMENT


@inline
def _add_children(target: Any, stride: int, low: int, high: int, source: Any, whole: int) -> None:
    """Add a box's children to rows `low` to `high` of its front, whose row and column `low` meet at `target`.

    Unless they are wanted `whole`, only their upper triangles are read.
    """
    table, box, updates, matrix, stack = source
    child, lanes = box - 1, one_register(target)
    w = width(lanes)
    while child >= table[box * at.COLUMNS + at.LOWEST]:
        row = shifted(table, child * at.COLUMNS)
        above, ring, child = indices_at(row[at.ABOVE]), row[at.SIZE] - row[at.OWN], row[at.LOWEST] - 1
        update, step = _update_of(row, updates, matrix, stack)
        for i in range(ring):
            if low <= above[i] < high:
                line, given = shifted(target, (above[i] - low) * stride - low), shifted(update, i * step)
                start = 0 if whole else i
                rest = start + (ring - start) % w
                for j in range(start, rest):
                    line[above[j]] += given[j]
                for j in range(rest, ring, w):
                    place = np.int64(above[j])
                    if above[j + w - 1] == place + w - 1:
                        store(line, place, add(load(line, place, lanes), load(given, j, lanes)), lanes)
                    else:
                        for k in range(w):
                            line[above[j + k]] += given[j + k]


@inline
def _stride(columns: int, tile: int) -> int:
    """An odd number of cache lines per row keeps a column's values from evicting one another."""
    return tile * (-(-columns // tile) + 1 | 1)


def _elimination(finish: Any, whole: bool) -> Callable[..., Launcher]:
    """The kernel that assembles each front, `whole` or only its pivots' rows, and lets `finish` factor it."""

    @inline
    def front(t: Any, source: Any, given: Any, diagonal: Any, left: Any, right: Any, lanes: Any) -> None:
        table, box, updates, matrix, stack = source
        row, w = shifted(table, box * at.COLUMNS), width(lanes)
        own, size, wide, first = row[at.OWN], row[at.SIZE], row[at.WIDE], row[at.FIRST]
        stride, rows, diagonal = (
            _stride(size + own, w),
            size if whole else own,
            shifted(diagonal, row[at.SLOT]),
        )
        spare = (rows + 3) * stride
        for j in range(0, spare, w):
            store(t, j, zeros(lanes), lanes)
        for i in range(own):
            t[i * stride + i], t[i * stride + size + i] = diagonal[i], 1.0
        corner, spots = (row[at.BOX] * wide + first) * wide + first, indices_at(row[at.SPOTS])
        places, mirrors = indices_at(row[at.PLACES]), indices_at(row[at.MIRRORS])
        for e in range(row[at.ENTRIES]):
            down, across = divmod(np.uint32(spots[e] - corner), np.uint32(wide))
            t[np.int64(down) * stride + np.int64(across)] += given[places[e]]
            if whole:
                t[np.int64(across) * stride + np.int64(down)] += given[mirrors[e]]
        _add_children(t, stride, first, first + rows, source, whole)

        for j in range((first + own) * wide if size < wide else 0):
            right[j] = 0.0
            if whole:
                left[j] = 0.0
        (update, step), start = _update_of(row, updates, matrix, stack), first * wide + first
        results = shifted(left, start), shifted(right, start), wide, update, step
        finish((t, stride, own, size), diagonal, shifted(t, spare), results, lanes)
        if not whole:
            _add_children(update, step, first + own, first + size, source, whole)

    def eliminate(
        begin: int,
        end: int,
        values: Reals,
        diagonal: Reals,
        left: Reals,
        right: Reals,
        work: Reals,
        table: Table,
        updates: Table,
        jobs: Table,
        counter: Table,
        n_jobs: int,
        n_entries: int,
        n_slots: int,
        count: int,
        first_matrix: int,
        matrices: int,
        front_room: int,
        room: int,
        lanes: Lanes,
    ) -> None:
        """A task takes jobs until none is left. Its `room` has a front's rows and 4 spare ones, and then its stack."""
        t = shifted(work, begin * room)
        job, matrix = divmod(take_next(counter), matrices)
        while job < n_jobs:
            lowest, root = jobs[2 * job], jobs[2 * job + 1]
            stack = shifted(t, front_room - table[root * at.COLUMNS + at.STACK])
            given, pivots = shifted(values, matrix * n_entries), shifted(diagonal, matrix * n_slots)
            for box in range(lowest, root + 1):
                row, source = shifted(table, box * at.COLUMNS), (table, box, updates, matrix, stack)
                block = count * row[at.ORIGIN] + (first_matrix + matrix) * row[at.SPACING] + row[at.BLOCK]
                front(t, source, given, pivots, shifted(left, block), shifted(right, block), lanes)
            job, matrix = divmod(take_next(counter), matrices)

    eliminate.__name__ = f"eliminate_{finish.__name__}"
    return kernel(eliminate)


_CHOLESKY, _LU = _elimination(tiles.cholesky, False), _elimination(tiles.lu, True)


@kernel
def _extend(
    begin: int,
    end: int,
    fronts: Reals,
    table: Table,
    updates: Table,
    rows: Table,
    boxes: int,
    size: int,
    bands: int,
    whole: int,
) -> None:
    """A task is one band of rows of one front."""
    for task in range(begin, end):
        front, band = divmod(task, bands)
        # Bands from the top and from the bottom take turns, since the rows of a triangle get shorter.
        band = bands - 1 - band // 2 if band % 2 else band // 2
        low, high = band * size // bands, (band + 1) * size // bands
        target = shifted(fronts, (front * size + low) * size)
        for j in range((high - low) * size):
            target[j] = 0.0
        source = table, rows[front % boxes], updates, front // boxes, fronts
        _add_children(shifted(target, low), size, low, high, source, whole)


class Updates:
    """Those of some matrices' groups, from when they are made until their parents have taken them."""

    def __init__(self, schedule: Schedule, whole: bool) -> None:
        self.schedule, self.whole = schedule, whole
        self.tensors: dict[Group, Tensor] = {}
        self.table = np.zeros((len(schedule.groups), 4), np.int64)
        self.tables = address(schedule.table), address(self.table)

    def keep(self, group: Group, updates: Tensor) -> None:
        self.tensors[group] = updates
        self.table[self.schedule.numbers[group]] = updates.data_ptr(), *updates.stride()[:3]

    def _drop_children(self, group: Group) -> None:
        for child in group.children:
            self.tensors.pop(child, None)

    def eliminate(
        self,
        wave: Wave,
        values: Tensor,
        diagonal: Tensor,
        left: Tensor,
        right: Tensor,
        count: int,
        first: int,
    ) -> None:
        """Factor the wave's small groups, for the matrices from `first` on of the `count` that the blocks hold."""
        for group in wave.small:
            step = -(-group.ring // at.ALIGNMENT) * at.ALIGNMENT
            self.keep(group, empty((len(values), group.count, step, step), values))
        tile, counter = CACHE_LINE // values.itemsize, np.zeros(1, np.int64)
        room = ((wave.size if self.whole else wave.pivots) + 7) * _stride.py_func(
            wave.size + wave.pivots, tile
        )
        work = empty((min(torch.get_num_threads(), len(values) * len(wave.jobs)), room + wave.stack), values)
        (_LU if self.whole else _CHOLESKY)(values.dtype, tile)(
            len(work),
            len(values) * wave.work,
            *(tensor.data_ptr() for tensor in (values, diagonal, left, right, work)),
            *(*self.tables, address(wave.jobs), address(counter), len(wave.jobs)),
            *(values.stride(0), diagonal.stride(0), count, first, len(values), room, work.shape[1]),
        )
        for group in wave.small:
            self._drop_children(group)

    def extend(self, fronts: Tensor, group: Group) -> None:
        """Fill a group's fronts with the sum of their children's updates, whole or their upper triangles."""
        rows, bands = self.schedule.rows[self.schedule.spans[group]], -(-group.size // 32)
        arguments = fronts.data_ptr(), *self.tables, address(rows), group.count, group.size, bands, self.whole
        _extend(fronts.dtype)(len(fronts) * group.count * bands, fronts.numel(), *arguments)
        self._drop_children(group)


@kernel
def _restrict(
    begin: int,
    end: int,
    corner: Reals,
    across: Reals,
    below: Reals,
    rest: Reals,
    rings: Reals,
    parents: Table,
    above: Indices,
    boxes: int,
    own: int,
    others: int,
    count: int,
    ring: int,
) -> None:
    """A task is one row of one ring."""
    for whole in range(begin // ring, (end - 1) // ring + 1):
        matrix, child = divmod(whole, count)
        places, box = shifted(above, child * ring), matrix * boxes + parents[child]
        for task in range(max(begin, whole * ring), min(end, (whole + 1) * ring)):
            row, target = places[task - whole * ring], shifted(rings, task * ring)
            line = box * own + row if row < own else box * others + row - own
            first = shifted(corner if row < own else below, line * own)
            second = shifted(across if row < own else rest, line * others - own)
            for j in range(ring):
                target[j] = (first if places[j] < own else second)[places[j]]


def restrict(blocks: Sequence[Tensor], child: Group) -> Tensor:
    """The parents' fronts at a child's rings. Their four contiguous blocks come row by row."""
    matrices, boxes, own, others = blocks[1].shape
    rings = empty((matrices, child.count, child.ring, child.ring), blocks[0])
    if rings.numel():
        tensors = (tensor.data_ptr() for tensor in (*blocks, rings, child.parents, child.above))
        _restrict(rings.dtype)(
            math.prod(rings.shape[:3]), rings.numel(), *tensors, boxes, own, others, child.count, child.ring
        )
    return rings
