"""Substitution with the factors of a nested dissection, on a CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._util.memory import empty
from ....simd.launch import Lanes, Reals, Table, address, inline, kernel
from ....simd.registers import REGISTER
from ....simd.vectors import add, limit, load, masked, store, times, width, zeros
from ..substitution.factors import tile_columns
from .fronts import Group, Plan
from .pointers import indices_at, one_register, shifted, table_at, values_at

_WIDEST = max(8, REGISTER // 4)  # so that four sums stay in registers


@inline
def _add_at(x: Any, place: int, value: Any, lanes: Any) -> None:
    store(x, place, add(load(x, place, lanes), value), lanes)


@inline
def _forward(
    factor: Any, step: int, own: int, size: int, below: int, slots: Any, x: Any, t: Any, lanes: Any
) -> None:
    """blockᵀ · (x at the pivots) replaces x at the pivots and is added to it on the ring.

    The block has `own` rows, `step` apart, of `size` values. Those more than `below` under the diagonal are zero.
    """
    w, first = width(lanes), slots[0]
    if w == 1:
        row = one_register(x)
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
                for i in range(min(own, j + 2 * v + below)):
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
        for i in range(min(own, j + 4 + below)):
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
def _backward(
    factor: Any, step: int, own: int, size: int, below: int, slots: Any, x: Any, t: Any, lanes: Any
) -> None:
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
            for j in range(max(0, i - below), size):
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
    b: Reals,
    out: Reals,
    work: Reals,
    node_slots: Table,
    table: Table,
    groups: int,
    n: int,
    n_slots: int,
    room: int,
    below: int,
    hermitian: int,
    columns: int,
    tiles: int,
    transpose: int,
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
            # The way up takes the conjugate transpose: conj(blockᵀ · conj(x)).
            if hermitian and both_ways and (step == -groups or step == 0):
                for j in range(n_slots * w):
                    x[j] = x[j].conjugate()
            row = shifted(table, 7 * (step if step >= 0 else -1 - step))
            boxes, pivots, stride, blocks = (
                row[0],
                row[1],
                row[2],
                values_at(row[5 + ((step >= 0) ^ transpose)], b),
            )
            for box in range(boxes):
                first, stop = table_at(row[4])[2 * box], table_at(row[4])[2 * box + 1]
                block = shifted(blocks, ((matrix * boxes + box) * pivots + first) * stride + first)
                slots = shifted(indices_at(row[3]), box * stride + first)
                if first == pivots:
                    continue
                if step < 0:
                    _forward(block, stride, pivots - first, stop - first, below, slots, x, t, lanes)
                else:
                    _backward(block, stride, pivots - first, stop - first, below, slots, x, t, lanes)
        for j in range(n):
            store(out, origin + j * columns, load(x, node_slots[j] * w, lanes), part)


class Sweeps:
    """Substitution with one factorisation. Blocks are `(matrices, count, pivots, size)`, one per group.

    If `left` is `right` they are Cholesky's, and otherwise an LU's, which can also be used transposed.
    """

    def __init__(self, plan: Plan, left: dict[Group, Tensor], right: dict[Group, Tensor]) -> None:
        self.plan, self.blocks, self.room = plan, (left, right), plan.n_slots + plan.widest
        self.like = right[plan.groups[0]]
        self.entries = len(self.like) * plan.n_values
        rows = [
            (
                g.count,
                g.pivots,
                g.size,
                g.slots.data_ptr(),
                address(g.extents),
                left[g].data_ptr(),
                right[g].data_ptr(),
            )
            for g in plan.groups
        ]
        self.table, self.is_small = np.array(rows, np.int64), self.entries <= 1 << 20
        self.spare: dict[int, tuple[Any, int, int, Tensor]] = {}
        sizes = len(rows), len(plan.slots), plan.n_slots, self.room
        kind = (0, self.like.is_complex()) if left is right else (plan.widest, False)
        self.arguments = (plan.slots.data_ptr(), address(self.table), *sizes, *kind)

    def __call__(self, b: Tensor, transpose: bool, both_ways: bool) -> Tensor:
        b, columns = b.contiguous(), b.shape[-1]
        # A loop of small solves finds its kernel and workspace here. A call takes them, so threads share none.
        launch, tasks, tiles, work = ready = self.spare.pop(columns, None) or self._prepare(columns)
        out = torch.empty_like(b) if self.is_small else empty(b.shape, b)
        pointers, effort = (
            (b.data_ptr(), out.data_ptr(), work.data_ptr()),
            self.entries * columns * (tasks > 1),
        )
        launch(tasks, effort, *pointers, *self.arguments, columns, tiles, transpose, both_ways)
        if self.is_small:
            self.spare = {columns: ready}
        return out

    def _prepare(self, columns: int) -> tuple[Any, int, int, Tensor]:
        like = self.like
        lanes, tiles = tile_columns(columns, like.dtype, len(like), _WIDEST)
        tasks = len(like) * tiles
        return _substitute(like.dtype, lanes), tasks, tiles, empty((tasks * self.room * lanes,), like)
