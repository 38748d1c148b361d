"""Panels times a few vectors. BLAS first rearranges the matrix, which for so few costs as much as the arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..._util.arrays import Array, offsets_of
from ..._util.memory import empty
from ...simd.launch import Lanes, Reals, Table, address, inline, kernel
from ...simd.products import ROWS, add_product, row_places, zero_rows
from ...simd.registers import REGISTER
from ...simd.shuffles import totals
from ...simd.vectors import (
    SCRATCH_VECTORS,
    add,
    limit,
    load,
    masked,
    prefetch,
    register,
    scratch,
    store,
    times,
    width,
    zeros,
)
from ..layouts.panels import PanelPlan
from ..plan import Panels, Sizes, joined
from .shares import count_blocks, rows_of
from .transposition import contiguous, copy

# Up to this many vectors the kernel is quicker than BLAS: as they lie, and where they must be transposed for it.
_MOST, _MOST_FEATURES = 64, 16
_JOINED = 128  # enough vectors for BLAS's full speed
# Twelve sums fill the registers: `ROWS` vectors of x, each with this many rows of W or registers of one row.
_SIDE = 3
_BAND = 8 * _SIDE  # the rows whose sums are totalled together
_GRAIN = 16  # tasks begin at multiples of this, so that they share no cache line of the output


@inline
def _three_more(sums: Any, weights: Any, x: Any) -> Any:
    return (
        add(sums[0], times(weights[0], x)),
        add(sums[1], times(weights[1], x)),
        add(sums[2], times(weights[2], x)),
    )


@inline
def _add_dots(sums: Any, values: Any, rows: Any, x: Any, vectors: Any, k: int, lanes: Any) -> Any:
    weights = (
        load(values, rows[0] + k, lanes),
        load(values, rows[1] + k, lanes),
        load(values, rows[2] + k, lanes),
    )
    return (
        _three_more(sums[0], weights, load(x, vectors[0] + k, lanes)),
        _three_more(sums[1], weights, load(x, vectors[1] + k, lanes)),
        _three_more(sums[2], weights, load(x, vectors[2] + k, lanes)),
        _three_more(sums[3], weights, load(x, vectors[3] + k, lanes)),
    )


@inline
def _keep(pending: Any, place: int, sums: Any, lanes: Any) -> None:
    store(pending, place * width(lanes), sums[0], lanes)
    store(pending, (place + 1) * width(lanes), sums[1], lanes)
    store(pending, (place + 2) * width(lanes), sums[2], lanes)


@inline
def _band_of_dots(
    pending: Any, values: Any, first: int, height: int, length: int, x: Any, vectors: Any, lanes: Any
) -> None:
    """`pending[v * _BAND + r]` becomes the product of vector `v` and the row at `first + r * length`."""
    size, three = width(lanes), (zeros(lanes), zeros(lanes), zeros(lanes))
    for r in range(0, height, _SIDE):
        rows, sums = row_places(first + r * length, length, height - r), (three, three, three, three)
        whole = length - length % size
        for k in range(0, whole, size):
            sums = _add_dots(sums, values, rows, x, vectors, k, lanes)
        if whole < length:
            sums = _add_dots(sums, values, rows, x, vectors, whole, limit(masked(lanes), length - whole))
        _keep(pending, r, sums[0], lanes)
        _keep(pending, r + _BAND, sums[1], lanes)
        _keep(pending, r + 2 * _BAND, sums[2], lanes)
        _keep(pending, r + 3 * _BAND, sums[3], lanes)
    for k in range(0, ROWS * _BAND, size):
        store(pending, k, totals(pending, k * size, lanes), lanes)


@inline
def _along_rows(
    values: Any, first: int, height: int, length: int, x: Any, of_x: Any, out: Any, of_out: Any, lanes: Any
) -> None:
    """`out[v, r] = Σ panel[r, c] · x[v, c]`. `of_x` and `of_out` are each a first place, a stride and a count."""
    pending, count = scratch(register(lanes)), of_x[2]
    for top in range(0, height, _BAND):
        rows = min(_BAND, height - top)
        for v in range(0, count, ROWS):
            vectors = row_places(of_x[0] + v * of_x[1], of_x[1], count - v)
            _band_of_dots(pending, values, first + top * length, rows, length, x, vectors, register(lanes))
            for k in range(min(ROWS, count - v)):
                for r in range(rows):
                    out[of_out[0] + (v + k) * of_out[1] + top + r] = pending[k * _BAND + r]


@inline
def _add_to(out: Any, place: int, sums: Any, lanes: Any) -> None:
    store(out, place, add(load(out, place, lanes), sums), lanes)


@inline
def _down_columns(
    values: Any, first: int, shape: Any, stride: int, x: Any, of_x: Any, out: Any, of_out: Any, lanes: Any
) -> None:
    """`out[v, c] += Σ x[v, r] · panel[r, c]`. A strip is copied first, since rows far apart evict each other."""
    strip, size, count = scratch(lanes), width(lanes), of_x[2]
    for top in range(0, shape[0], SCRATCH_VECTORS):
        depth = min(SCRATCH_VECTORS, shape[0] - top)
        for col in range(0, shape[1], size):
            part = limit(masked(lanes), shape[1] - col)
            for r in range(depth):
                place = first + (top + r) * stride + col
                prefetch(values, place + 2 * size, lanes)
                store(strip, r * size, load(values, place, part), lanes)
            for v in range(0, count, ROWS):
                vectors = row_places(of_x[0] + v * of_x[1], of_x[1], count - v)
                sums = add_product(zero_rows(lanes), x, vectors, top, 1, strip, 0, size, depth, lanes)
                place = of_out[0] + v * of_out[1] + col
                _add_to(out, place, sums[0], part)
                if v + 1 < count:
                    _add_to(out, place + of_out[1], sums[1], part)
                if v + 2 < count:
                    _add_to(out, place + 2 * of_out[1], sums[2], part)
                if v + 3 < count:
                    _add_to(out, place + 3 * of_out[1], sums[3], part)


@kernel
def _few_vectors(
    begin: int,
    end: int,
    work: Table,  # before each grain of outputs
    n_tasks: int,
    panels: Table,  # top, bottom, left, right and first value
    n_panels: int,
    n_values: int,
    n_in: int,
    n_out: int,
    count: int,
    values: Reals,
    x: Reals,
    out: Reals,
    lanes: Lanes,
    transpose: bool,
) -> None:
    for matrix in range(begin // n_tasks, (end - 1) // n_tasks + 1):
        start, stop = rows_of(work, -(-n_out // _GRAIN), n_tasks, matrix, begin, end)
        start, stop = min(start * _GRAIN, n_out), min(stop * _GRAIN, n_out)
        here, there = matrix * count * n_in, matrix * count * n_out
        for v in range(count):
            for i in range(start, stop):
                out[there + v * n_out + i] = 0
        for p in range(0, 5 * n_panels, 5):
            top, bottom, left, right = panels[p], panels[p + 1], panels[p + 2], panels[p + 3]
            first, length = matrix * n_values + panels[p + 4], right - left
            low, high = (
                (max(left, start), min(right, stop)) if transpose else (max(top, start), min(bottom, stop))
            )
            of_x, of_out = (here + (top if transpose else left), n_in, count), (there + low, n_out, count)
            if low < high and transpose:
                shape = bottom - top, high - low
                _down_columns(values, first + low - left, shape, length, x, of_x, out, of_out, lanes)
            elif low < high:
                _along_rows(
                    values, first + (low - top) * length, high - low, length, x, of_x, out, of_out, lanes
                )


def _work_before(starts: Array, stops: Array, work: Array, size: int) -> Array:
    """For each grain and for the end, where each output from `starts[k]` to `stops[k]` takes `work[k]`."""
    steps = np.bincount(starts, work, size + 1) - np.bincount(stops, work, size + 1)
    places = np.append(np.arange(0, size, _GRAIN), size)
    return offsets_of(steps.cumsum().astype(np.int64))[places]


class CpuPanelPlan(PanelPlan):
    def __init__(self, panels: Panels, shape: tuple[int, int]) -> None:
        super().__init__(panels, shape)
        self.table, self.n_values = np.array(self.blocks, np.int64), int(panels.offsets[-1])
        top, bottom, left, right = panels.blocks.T
        self.work = (
            _work_before(top, bottom, right - left, shape[0]),
            _work_before(left, right, bottom - top, shape[1]),
        )
        self.arguments = [
            (
                address(work),
                count_blocks(self.n_values, len(work) - 1),
                address(self.table),
                len(self.table),
                self.n_values,
                *sizes,
            )
            for work, sizes in zip(self.work, (shape[::-1], shape), strict=True)
        ]

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        (matrices, batch, features), y = sizes, out
        count, arguments = batch * features, self.arguments[transpose]
        is_one_stream = count == 1 and transpose and self.is_whole  # BLAS then reads the matrix as it lies
        if count > (_MOST if features == 1 else _MOST_FEATURES) or is_one_stream or x.itemsize < 4:
            super().product(theta, x, out, sizes, transpose, constants)
            return
        if features > 1:
            x, y = contiguous(sizes.view(x).mT), empty((*sizes, self.shape[transpose]), x)
        _few_vectors(x.dtype, _SIDE * REGISTER // x.itemsize, transpose=transpose)(
            matrices * arguments[1],
            matrices * self.n_values * max(count, ROWS) // 8,
            *arguments,
            count,
            theta.data_ptr(),
            x.data_ptr(),
            y.data_ptr(),
        )
        if features > 1:
            copy(sizes.view(out), y.mT)

    def outers(self, gs: Sequence[Tensor], xs: Sequence[Tensor], out: Tensor, sizes: Sizes) -> None:
        """A few pairs at a time, whose copies stay in the cache."""
        step = -(-_JOINED // (sizes.batch * sizes.features))
        for first in range(0, len(xs), step):
            some = gs[first : first + step], xs[first : first + step]
            g, x = (joined(side, sizes) if step > 1 else side[0] for side in some)
            self._outer(g, x, out, sizes._replace(batch=len(some[0]) * sizes.batch), first > 0)
