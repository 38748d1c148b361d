"""Each row's largest product, with its place, in one pass over the entries."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from ...simd.launch import Indices, Lanes, Reals, Table, address, kernel
from ...simd.vectors import as_lanes, load, prefetch, prefetch_value, store, take_greater, times, zeros
from ...simd.widths import cover, lanes_for, tile
from ..plan import Extremes, RowTable, Sizes
from .row_kernels import AHEAD
from .shares import count_blocks, rows_of

_STRIP = 16  # features of dx per task, which fill a cache line


@kernel
def _largest(
    begin: int,
    end: int,
    n_blocks: int,
    starts: Table,
    cols: Table,
    params: Table,
    n_rows: int,
    n_cols: int,
    n_params: int,
    batch: int,
    features: int,
    theta: Reals,
    x: Reals,
    out: Reals,
    winners: Reals,
    sign: int,
    lanes: Lanes,
) -> None:
    """`winners` holds integers, which pass through the vectors as bits."""
    tiles = cover(features, lanes)
    for sample in range(begin // n_blocks, (end - 1) // n_blocks + 1):
        top, bottom = rows_of(starts, n_rows, n_blocks, sample, begin, end)
        base, origin = sample // batch * n_params, sample * n_cols * features
        for row in range(top, bottom):
            first, stop = starts[row], starts[row + 1]
            for k in range(tiles[0]):
                f, part = tile(tiles, k, lanes)
                best, place = zeros(lanes), as_lanes(-1, lanes)
                for e in range(first, stop):
                    prefetch(x, origin + cols[e + AHEAD] * features + f, lanes)
                    prefetch_value(theta, base + params[e + AHEAD])
                    value = times(
                        sign * theta[base + params[e]], load(x, origin + cols[e] * features + f, part)
                    )
                    if e == first:
                        best, place = value, as_lanes(0, lanes)
                    else:
                        best, place = take_greater(best, place, value, as_lanes(e - first, lanes))
                at = (sample * n_rows + row) * features + f
                store(out, at, times(sign, best) if stop > first else best, part)
                store(winners, at, place, part)


@kernel
def _weight_gradient(
    begin: int,
    end: int,
    n_blocks: int,
    starts: Table,
    cols: Table,
    params: Table,
    n_rows: int,
    n_cols: int,
    n_params: int,
    batch: int,
    features: int,
    winners: Indices,
    g: Reals,
    x: Reals,
    dtheta: Reals,
) -> None:
    for task in range(begin, end):
        matrix = task // n_blocks
        top, bottom = rows_of(starts, n_rows, n_blocks, matrix, task, task + 1)
        for sample in range(matrix * batch, (matrix + 1) * batch):
            for row in range(top, bottom):
                at = (sample * n_rows + row) * features
                for f in range(features if starts[row + 1] > starts[row] else 0):
                    e = starts[row] + winners[at + f]
                    dtheta[matrix * n_params + params[e]] += (
                        g[at + f] * x[(sample * n_cols + cols[e]) * features + f]
                    )


@kernel
def _input_gradient(
    begin: int,
    end: int,
    n_strips: int,
    starts: Table,
    cols: Table,
    params: Table,
    n_rows: int,
    n_cols: int,
    n_params: int,
    batch: int,
    features: int,
    winners: Indices,
    g: Reals,
    theta: Reals,
    dx: Reals,
) -> None:
    """Rows meet in dx, so a task takes all rows for a strip of features."""
    for sample in range(begin // n_strips, (end - 1) // n_strips + 1):
        low, high = (
            max(begin - sample * n_strips, 0) * _STRIP,
            min((end - sample * n_strips) * _STRIP, features),
        )
        base, origin = sample // batch * n_params, sample * n_cols * features
        for row in range(n_rows):
            at, first, stop = (sample * n_rows + row) * features, starts[row], starts[row + 1]
            for e in range(first + AHEAD, min(stop, first + 2 * AHEAD) + AHEAD):
                prefetch_value(theta, base + params[e])
                for f in range(low, high, _STRIP):
                    prefetch_value(dx, origin + cols[e] * features + f)
            for f in range(low, high if stop > first else low):
                e = first + winners[at + f]
                dx[origin + cols[e] * features + f] += g[at + f] * theta[base + params[e]]


class CpuExtremes(Extremes):
    has_backward = True

    def __init__(self, table: RowTable) -> None:
        self.arrays = (table.starts, *(np.pad(a, (0, AHEAD)) for a in (table.cols, table.params)))
        self.n_blocks = count_blocks(len(table.cols), len(table.starts) - 1)
        self.work = len(table.cols) + len(table.starts)
        self.table = (*map(address, self.arrays), len(table.starts) - 1, table.n_cols)

    def forward(
        self, theta: Tensor, x: Tensor, out: Tensor, winners: Tensor, sizes: Sizes, sign: int
    ) -> None:
        data = (t.data_ptr() for t in (theta, x, out, winners))
        launch = _largest(x.dtype, *lanes_for(sizes.features, x.dtype))
        launch(
            sizes.matrices * sizes.batch * self.n_blocks,
            self.work * math.prod(sizes),
            self.n_blocks,
            *self.table,
            theta.shape[1],
            *sizes[1:],
            *data,
            sign,
        )

    def backward(
        self,
        theta: Tensor,
        x: Tensor,
        winners: Tensor,
        g: Tensor,
        dtheta: Tensor | None,
        dx: Tensor | None,
        sizes: Sizes,
    ) -> None:
        shared = (*self.table, theta.shape[1], *sizes[1:], winners.data_ptr(), g.data_ptr())
        wide, work, strips = winners.itemsize == 8, 4 * g.numel(), -(-sizes.features // _STRIP)
        if dtheta is not None:
            _weight_gradient(x.dtype, wide=wide)(
                sizes.matrices * self.n_blocks, work, self.n_blocks, *shared, x.data_ptr(), dtheta.data_ptr()
            )
        if dx is not None:
            _input_gradient(x.dtype, wide=wide)(
                sizes.matrices * sizes.batch * strips, work, strips, *shared, theta.data_ptr(), dx.data_ptr()
            )
