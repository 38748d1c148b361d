"""Substitution with the factors of a nested dissection, on a CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._util.memory import empty
from ....simd.launch import Doubles, Lanes, Table, address, inline, kernel
from ....simd.registers import REGISTER
from ....simd.vectors import add, limit, load, masked, store, times, width, zeros
from ..substitution.factors import tile_columns
from .fronts import Group, Plan
from .pointers import doubles_at, indices_at, one_register, shifted, table_at

_WIDEST = max(8, REGISTER // 4)  # so that four sums stay in registers


@inline
def _add_at(x: Any, place: int, value: Any, lanes: Any) -> None:
    store(x, place, add(load(x, place, lanes), value), lanes)


@inline
def _forward(factor: Any, step: int, own: int, size: int, slots: Any, x: Any, t: Any, lanes: Any) -> None:
    """blockᵀ · (x at the pivots) replaces x at the pivots and is added to it on the ring.

    The block's rows are `step` apart. From row `own` on, and from column `size` on, it is padding.
    """
    w, first = width(lanes), slots[0]
    if w == 1:
        row = one_register()
        v = width(row)
        if size < 2 * v:
            for j in range(size):
                t[j] = 0.0
                for i in range(own):
                    t[j] += x[first + i] * factor[i * step + j]
        else:
            for start in range(0, size, 2 * v):
                j = min(start, size - 2 * v)  # the last columns overlap those before
                left = right = zeros(row)
                for i in range(min(own, j + 2 * v)):
                    a, p = x[first + i], i * step + j
                    left = add(left, times(a, load(factor, p, row)))
                    right = add(right, times(a, load(factor, p + v, row)))
                store(t, j, left, row)
                store(t, j + v, right, row)
        for j in range(own):
            x[first + j] = t[j]
        for j in range(own, size):
            x[slots[j]] += t[j]
        return
    for i in range(own):
        store(t, i * w, load(x, (first + i) * w, lanes), lanes)
        store(x, (first + i) * w, zeros(lanes), lanes)
    for j in range(0, size, 4):
        # Past the last column, that column is computed again, and dropped.
        j1, j2, j3 = min(j + 1, size - 1), min(j + 2, size - 1), min(j + 3, size - 1)
        s0 = s1 = s2 = s3 = zeros(lanes)
        for i in range(min(own, j + 4)):
            y, p = load(t, i * w, lanes), i * step
            s0, s1 = add(s0, times(factor[p + j], y)), add(s1, times(factor[p + j1], y))
            s2, s3 = add(s2, times(factor[p + j2], y)), add(s3, times(factor[p + j3], y))
        _add_at(x, slots[j] * w, s0, lanes)
        if j + 1 < size:
            _add_at(x, slots[j1] * w, s1, lanes)
        if j + 2 < size:
            _add_at(x, slots[j2] * w, s2, lanes)
        if j + 3 < size:
            _add_at(x, slots[j3] * w, s3, lanes)


@inline
def _backward(factor: Any, step: int, own: int, size: int, slots: Any, x: Any, t: Any, lanes: Any) -> None:
    """x at the pivots = block · (x on the front)."""
    w, first = width(lanes), slots[0]
    for j in range(size):
        store(t, j * w, load(x, slots[j] * w, lanes), lanes)
    for i in range(0, own, 4):
        # Past the last row, that row is computed again.
        i1, i2, i3 = min(i + 1, own - 1), min(i + 2, own - 1), min(i + 3, own - 1)
        p0, p1, p2, p3 = i * step, i1 * step, i2 * step, i3 * step
        if w == 1:
            a = b = c = d = 0.0
            for j in range(size):
                a, b = a + factor[p0 + j] * t[j], b + factor[p1 + j] * t[j]
                c, d = c + factor[p2 + j] * t[j], d + factor[p3 + j] * t[j]
            x[first + i], x[first + i1], x[first + i2], x[first + i3] = a, b, c, d
        else:
            s0 = s1 = s2 = s3 = zeros(lanes)
            for j in range(i, size):
                y = load(t, j * w, lanes)
                s0, s1 = add(s0, times(factor[p0 + j], y)), add(s1, times(factor[p1 + j], y))
                s2, s3 = add(s2, times(factor[p2 + j], y)), add(s3, times(factor[p3 + j], y))
            store(x, (first + i) * w, s0, lanes)
            store(x, (first + i1) * w, s1, lanes)
            store(x, (first + i2) * w, s2, lanes)
            store(x, (first + i3) * w, s3, lanes)


@kernel
def _substitute(
    begin: int,
    end: int,
    b: Doubles,
    out: Doubles,
    work: Doubles,
    node_slots: Table,
    table: Table,
    groups: int,
    n: int,
    n_slots: int,
    room: int,
    columns: int,
    tiles: int,
    both_ways: int,
    lanes: Lanes,
) -> None:
    """A task is one matrix, and as many right-hand sides as there are lanes."""
    w = width(lanes)
    x = shifted(work, begin * room * w)
    t = shifted(x, n_slots * w)
    for task in range(begin, end):
        matrix, tile = divmod(task, tiles)
        origin, part = matrix * n * columns + tile * w, limit(masked(lanes), columns - tile * w)
        for j in range(n_slots):
            store(x, j * w, zeros(lanes), lanes)
        for j in range(n):
            store(x, node_slots[j] * w, load(b, origin + j * columns, part), lanes)
        for step in range(-groups if both_ways else 0, groups):
            row = shifted(table, 6 * (step if step >= 0 else -1 - step))
            boxes, pivots, stride = row[0], row[1], row[2]
            for box in range(boxes):
                block = shifted(doubles_at(row[4]), (matrix * boxes + box) * pivots * stride)
                slots, extent = shifted(indices_at(row[3]), box * stride), shifted(table_at(row[5]), 2 * box)
                if step < 0:
                    _forward(block, stride, extent[0], extent[1], slots, x, t, lanes)
                else:
                    _backward(block, stride, extent[0], extent[1], slots, x, t, lanes)
        for j in range(n):
            store(out, origin + j * columns, load(x, node_slots[j] * w, lanes), part)


class Sweeps:
    """Substitution with one factor, whose `blocks` are `(matrices, count, pivots, size)`, one per group."""

    def __init__(self, plan: Plan, blocks: dict[Group, Tensor]) -> None:
        self.blocks, self.room = blocks, plan.n_slots + plan.widest
        self.matrices = len(blocks[plan.groups[0]])
        self.entries = self.matrices * plan.n_values
        rows = [
            (g.count, g.pivots, g.size, g.slots.data_ptr(), blocks[g].data_ptr(), address(g.extents))
            for g in plan.groups
        ]
        self.plan, self.table = plan, np.array(rows, np.int64)
        self.is_small = self.entries <= 1 << 20
        self.spare: dict[int, tuple[Any, int, int, Tensor]] = {}
        addresses = plan.slots.data_ptr(), address(self.table)
        self.arguments = (*addresses, len(rows), len(plan.slots), plan.n_slots, self.room)

    def __call__(self, b: Tensor, both_ways: bool) -> Tensor:
        b, columns = b.contiguous(), b.shape[-1]
        # A loop of small solves finds its kernel and workspace here. A call takes them, so threads share none.
        launch, tasks, tiles, work = ready = self.spare.pop(columns, None) or self._prepare(columns)
        out = torch.empty_like(b) if self.is_small else empty(b.shape, b)
        pointers = b.data_ptr(), out.data_ptr(), work.data_ptr()
        launch(
            tasks, self.entries * columns * (tasks > 1), *pointers, *self.arguments, columns, tiles, both_ways
        )
        if self.is_small:
            self.spare = {columns: ready}
        return out

    def _prepare(self, columns: int) -> tuple[Any, int, int, Tensor]:
        lanes, tiles = tile_columns(columns, self.matrices, _WIDEST)
        tasks, like = self.matrices * tiles, self.blocks[self.plan.groups[0]]
        return _substitute(torch.float64, lanes), tasks, tiles, empty((tasks * self.room * lanes,), like)
