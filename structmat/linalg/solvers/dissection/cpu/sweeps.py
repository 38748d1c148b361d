"""Substitution with the factors of a nested dissection, on a CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....._util.memory import empty
from .....simd.launch import Indices, Lanes, Reals, Table, address, inline, kernel
from .....simd.registers import REGISTER
from .....simd.vectors import add, after, limit, load, masked, prefetch, store, times, total, width, zeros
from ...substitution.factors import tile_columns
from ..fronts import Plan
from . import schedule as at
from .pointers import one_register, shifted, take_next

_WIDEST = max(8, REGISTER // 4)  # so that four sums stay in registers
# From this many rows on, a block is read row by row, as it lies in memory.
_STREAMED = 16
_AHEAD = 1024  # values. Blocks are too small and too scattered for the CPU to foresee.
_LOAD, _PIECES_UP, _REST_UP, _REST_DOWN, _PIECES_DOWN, _STORE = range(6)
# The launches of one solve on several threads: their first and last stage, and whether the threads share it.
_SHARED_STAGES = (
    (_LOAD, _LOAD, False),
    (_PIECES_UP, _PIECES_UP, True),
    (_REST_UP, _REST_DOWN, False),
    (_PIECES_DOWN, _PIECES_DOWN, True),
    (_STORE, _STORE, False),
)


@inline
def _add_at(x: Any, place: int, value: Any, lanes: Any) -> None:
    store(x, place, add(load(x, place, lanes), value), lanes)


@inline
def _read_ahead(block: Any, first: int, rows: int) -> None:
    """Ask for the values that are needed some time after these rows, in this block or in the one that follows."""
    factor, step, own, _, _, (following, is_far) = block
    start, row = first * step + min(own * step, _AHEAD), one_register(factor)
    values = shifted(factor, start) if start < own * step else shifted(following, start - own * step)
    for j in range(0, rows * step if is_far else 0, width(row)):
        prefetch(values, j, row)


@inline
def _add_rows(block: Any, y: Any, t: Any, row: Any) -> None:
    """t = blockᵀ · y, four rows at a time."""
    (factor, step, own, size, below, _), v = block, width(row)
    for j in range(0, size, v):
        store(t, j, zeros(row), row)
    for i in range(0, own, 4):
        _read_ahead(block, i, 4)
        # Past the last row, that row is taken again, times zero.
        i1, i2, i3 = min(i + 1, own - 1), min(i + 2, own - 1), min(i + 3, own - 1)
        a, b, c, d = y[i], y[i1] * (i1 > i), y[i2] * (i2 > i1), y[i3] * (i3 > i2)
        for j in range(max(0, i - below) // v * v, size, v):
            p, part = shifted(factor, j), limit(masked(row), size - j)
            sums = add(load(t, j, row), times(a, load(p, i * step, part)))
            sums = add(sums, times(b, load(p, i1 * step, part)))
            sums = add(sums, times(c, load(p, i2 * step, part)))
            store(t, j, add(sums, times(d, load(p, i3 * step, part))), row)


@inline
def _forward(block: Any, slots: Any, x: Any, t: Any, lanes: Any) -> None:
    """blockᵀ · (x at the pivots) replaces x at the pivots and is added to it on the ring.

    The block has `own` rows, `step` apart, of `size` values. Those more than `below` under the diagonal are zero.
    """
    (factor, step, own, size, below, _), w, first = block, width(lanes), slots[0]
    if own < _STREAMED:
        _read_ahead(block, 0, own)
    if w == 1:
        row = one_register(x)
        v = width(row)
        if size < 2 * v:
            for j in range(size):
                t[j] = 0.0
                for i in range(own):
                    t[j] += x[first + i] * factor[i * step + j]
        elif own >= _STREAMED:
            _add_rows(block, shifted(x, first), t, row)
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
def _add_four(sums: Any, factor: Any, rows: Any, t: Any, part: Any) -> Any:
    known = load(t, 0, part)
    return (
        add(sums[0], times(load(factor, rows[0], part), known)),
        add(sums[1], times(load(factor, rows[1], part), known)),
        add(sums[2], times(load(factor, rows[2], part), known)),
        add(sums[3], times(load(factor, rows[3], part), known)),
    )


@inline
def _backward(block: Any, slots: Any, x: Any, t: Any, lanes: Any) -> None:
    """x at the pivots = block · (x on the front)."""
    (factor, step, own, size, below, _), w, first = block, width(lanes), slots[0]
    for j in range(size):
        store(t, j * w, load(x, slots[j] * w, lanes), lanes)
    for i in range(0, own, 4):
        _read_ahead(block, i, 4)
        # Past the last row, that row is computed again.
        i1, i2, i3 = min(i + 1, own - 1), min(i + 2, own - 1), min(i + 3, own - 1)
        p0, p1, p2, p3 = i * step, i1 * step, i2 * step, i3 * step
        if w == 1:
            row = one_register(x)
            four, j = (zeros(row), zeros(row), zeros(row), zeros(row)), max(0, i - below)
            while j + width(row) < size:
                four = _add_four(four, shifted(factor, j), (p0, p1, p2, p3), shifted(t, j), row)
                j = after(j + width(row) - 1)
            four = _add_four(
                four, shifted(factor, j), (p0, p1, p2, p3), shifted(t, j), limit(masked(row), size - j)
            )
            x[first + i], x[first + i1] = total(four[0]), total(four[1])
            x[first + i2], x[first + i3] = total(four[2]), total(four[3])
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


@inline
def _block_of(row: Any, factors: Any) -> Any:
    """Past its padding."""
    blocks, count, matrix, _ = factors
    start = count * row[at.ORIGIN] + matrix * row[at.SPACING] + row[at.BLOCK]
    return shifted(blocks, start + row[at.FIRST] * (row[at.WIDE] + 1))


@inline
def _sweep(
    factors: Any, boxes: Any, low: int, high: int, is_up: bool, x: Any, t: Any, lanes: Any, is_far: bool
) -> None:
    """Through the boxes from `low` to `high` of the order, or back."""
    (table, order, slots), step = boxes, 1 if is_up else -1
    for k in range(low if is_up else high - 1, high if is_up else low - 1, step):
        row = shifted(table, order[k] * at.COLUMNS)
        following = _block_of(shifted(table, order[min(max(k + step, low), high - 1)] * at.COLUMNS), factors)
        ahead = following, is_far
        block = _block_of(row, factors), row[at.WIDE], row[at.OWN], row[at.SIZE], factors[3], ahead
        if row[at.OWN] and is_up:
            _forward(block, shifted(slots, row[at.MEMBERS]), x, t, lanes)
        elif row[at.OWN]:
            _backward(block, shifted(slots, row[at.MEMBERS]), x, t, lanes)


@kernel
def _substitute(
    begin: int,
    end: int,
    b: Reals,
    out: Reals,
    work: Reals,
    up: Reals,
    down: Reals,
    node_slots: Table,
    table: Table,
    order: Table,
    bounds: Table,
    slots: Indices,
    copied: Table,
    boxes: int,
    pieces: int,
    n: int,
    n_slots: int,
    all_slots: int,
    spare: int,
    count: int,
    below: int,
    hermitian: int,
    columns: int,
    tiles: int,
    both_ways: int,
    first_stage: int,
    last_stage: int,
    counter: Table,
    shared: int,
    lanes: Lanes,
    is_far: bool,  # whether the factors are too large to stay in the cache
) -> None:
    """A task is one matrix, and as many right-hand sides as there are lanes.

    If only one is `shared` by the threads, they take its pieces until none is left.
    """
    w = width(lanes)
    x = work if shared else shifted(work, begin * (all_slots + spare) * w)
    t = shifted(x, (all_slots + shared * begin * spare) * w)
    for task in range(begin, end):
        matrix, tile = divmod(0 if shared else task, tiles)
        origin, part = matrix * n * columns + tile * w, limit(masked(lanes), columns - tile * w)
        if first_stage == _LOAD:
            for j in range(all_slots):
                store(x, j * w, zeros(lanes), lanes)
            for j in range(n):
                store(x, node_slots[j] * w, load(b, origin + j * columns, part), lanes)
        for stage in range(first_stage, last_stage + 1):
            # The way up takes the conjugate transpose: conj(blockᵀ · conj(x)).
            if hermitian and both_ways and stage in (_LOAD, _REST_DOWN):
                for j in range(n_slots * w):
                    x[j] = x[j].conjugate()
            is_up, is_rest = stage < _REST_DOWN, _REST_UP <= stage <= _REST_DOWN
            if not _LOAD < stage < _STORE or (is_up and not both_ways):
                continue
            for j in range(n_slots, all_slots if stage == _REST_UP else 0):
                _add_at(x, copied[j - n_slots] * w, load(x, j * w, lanes), lanes)
            piece = take_next(counter) if shared else pieces if is_rest else 0
            while piece < pieces + is_rest:
                low, high = bounds[piece], boxes if is_rest else bounds[piece + 1]
                factors = up if is_up else down, count, matrix, below
                _sweep(factors, (table, order, slots), low, high, is_up, x, t, lanes, is_far)
                piece = take_next(counter) if shared else piece + 1
            for j in range(n_slots, all_slots if stage == _REST_DOWN else 0):
                store(x, j * w, load(x, copied[j - n_slots] * w, lanes), lanes)
        for j in range(n if last_stage == _STORE else 0):
            store(out, origin + j * columns, load(x, node_slots[j] * w, lanes), part)


class Sweeps:
    """Substitution with the blocks of `count` matrices.

    If `left` is `right` they are Cholesky's, and otherwise an LU's, which can also be used transposed.
    """

    def __init__(self, plan: Plan, left: Tensor, right: Tensor, count: int) -> None:
        self.blocks, self.count, schedule = (left, right), count, plan.schedule
        pieces = schedule.pieces
        self.sides = (left.data_ptr(), right.data_ptr()), (right.data_ptr(), left.data_ptr())
        self.entries, self.n_pieces = len(right), len(pieces.bounds) - 1
        self.all_slots, self.widest = plan.n_slots + len(pieces.copied), plan.widest + _WIDEST
        self.is_small = self.entries <= 1 << 20
        self.spare: dict[int, tuple[Any, int, int, int, Tensor]] = {}
        tables = plan.slots.data_ptr(), *map(address, (schedule.table, *pieces))
        sizes = len(schedule.table), self.n_pieces, len(plan.slots), plan.n_slots, self.all_slots, self.widest
        kind = (0, right.is_complex()) if left is right else (plan.widest, False)
        self.arguments = (*tables, *sizes, count, *kind)

    def __call__(self, b: Tensor, transpose: bool, both_ways: bool) -> Tensor:
        b, columns = b.contiguous(), b.shape[-1]
        # A loop of small solves finds its kernel and workspace here. A call takes them, so threads share none.
        launch, tasks, tiles, threads, work = ready = self.spare.pop(columns, None) or self._prepare(columns)
        out = torch.empty_like(b) if self.is_small else empty(b.shape, b)
        pointers = b.data_ptr(), out.data_ptr(), work.data_ptr(), *self.sides[transpose]
        arguments = *pointers, *self.arguments, columns, tiles, both_ways
        if threads == 1:
            launch(tasks, self.entries * columns * (tasks > 1), *arguments, _LOAD, _STORE, 0, False)
        else:
            for first, last, shared in _SHARED_STAGES:
                counter = np.zeros(1, np.int64)
                sizes = (threads, self.entries) if shared else (1, 0)
                launch(*sizes, *arguments, first, last, address(counter), shared)
        if self.is_small:
            self.spare = {columns: ready}
        return out

    def _prepare(self, columns: int) -> tuple[Any, int, int, int, Tensor]:
        like = self.blocks[0]
        lanes, tiles = tile_columns(columns, like.dtype, self.count, _WIDEST)
        tasks = self.count * tiles
        threads = max(1, min(torch.get_num_threads(), self.n_pieces)) if tasks == 1 else 1
        work = empty((tasks * (self.all_slots + threads * self.widest) * lanes,), like)
        return _substitute(like.dtype, lanes, is_far=not self.is_small), tasks, tiles, threads, work
