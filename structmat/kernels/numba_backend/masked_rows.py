"""One value per node through nearly full rows, such as one token through a layer that is pruned by half.

Such a product waits for memory. A bit per column takes less of it than an index per entry, and needs no gather.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..._util.arrays import Array
from ...pattern.terms import Compressed
from ...simd.launch import Bytes, Columns, Indices, Lanes, Launch, Reals, address, inline, kernel
from ...simd.registers import EXPANDS, REGISTER
from ...simd.vectors import (
    add,
    add_expanded,
    count_bits,
    load,
    permuted,
    prefetch_value,
    times,
    total,
    where_present,
    width,
    zeros,
)
from .compress import Rows
from .masked_copy import bits_at, lane_orders
from .row_kernels import STREAM_AHEAD

# From this density and this many entries, masks are quicker than indices.
MIN_DENSITY, MIN_ENTRIES = 0.4, 1 << 15


@inline
def _add_masked(
    sums: Any, values: Any, at: int, nodes: Any, masks: Any, byte: int, orders: Any, lanes: Any
) -> Any:
    """Adds the nodes that a mask picks, times the values from `at` on. It also gives the next value's place."""
    prefetch_value(values, at + STREAM_AHEAD)
    mask, packed = np.int64(masks[byte]), load(values, at, lanes)
    if width(lanes) > 8:
        mask |= np.int64(masks[byte + 1]) << 8
    if EXPANDS:
        return add_expanded(sums, packed, nodes, mask), at + count_bits(mask)
    order = mask * width(lanes)
    terms = times(permuted(nodes, orders, order), where_present(packed, orders, order))
    return add(sums, terms), at + count_bits(mask)


@inline
def _finished(
    result: Any, values: Any, base: int, source: Any, origin: int, cols: Any, at: int, stop: int
) -> Any:
    for e in range(at - base, stop):
        result += values[base + e] * source[origin + cols[e]]
    return result


@kernel
def _rows_by_mask(
    begin: int,
    end: int,
    masks: Bytes,
    orders: Indices,
    starts: Indices,
    cols: Columns,
    n_rows: int,
    n_cols: int,
    values: Reals,
    source: Reals,
    out: Reals,
    lanes: Lanes,
) -> None:
    """A task is two rows, which share each vector of the source. There are 8 or 16 `lanes`, each with a bit.

    The rows lie half the matrix apart. Each then reads on where the last task stopped, which the CPU foresees.
    """
    size, n_pairs, stride = width(lanes), (n_rows + 1) // 2, (n_cols + 7) // 8
    for task in range(begin, end):
        matrix, upper = divmod(task, n_pairs)
        base, origin, lower = matrix * starts[n_rows], matrix * n_cols, upper + n_pairs
        lower = lower if lower < n_rows else upper
        a, i, b, j = zeros(lanes), base + starts[upper], zeros(lanes), base + starts[lower]
        # Columns are read singly where a whole vector would pass the end of the source or of the values.
        for v in range(n_cols // size if starts[lower + 1] + size <= starts[n_rows] else 0):
            nodes, byte = load(source, origin + v * size, lanes), v * (size // 8)
            a, i = _add_masked(a, values, i, nodes, masks, upper * stride + byte, orders, lanes)
            b, j = _add_masked(b, values, j, nodes, masks, lower * stride + byte, orders, lanes)
        out[matrix * n_rows + upper] = _finished(
            total(a), values, base, source, origin, cols, i, starts[upper + 1]
        )
        out[matrix * n_rows + lower] = _finished(
            total(b), values, base, source, origin, cols, j, starts[lower + 1]
        )


class MaskedRows:
    def __init__(self, rows: Rows, shape: tuple[int, int]) -> None:
        self.rows, self.shape, self.short = rows, shape, rows.cols.itemsize == 2

    @staticmethod
    def may_suit(rows: Rows, shape: tuple[int, int]) -> bool:
        return rows.starts.itemsize == 4 and len(rows.cols) >= max(
            MIN_ENTRIES, MIN_DENSITY * shape[0] * shape[1]
        )

    @cached_property
    def _tables(self) -> tuple[Array, tuple[int, ...]] | None:
        """The masks, and the kernel's arguments that point to them. A mask cannot hold columns out of order."""
        (starts, cols, *_), stride = self.rows, -(-self.shape[1] // 8) * 8
        places = Compressed(starts, cols).rows * stride + cols
        if not (places[1:] > places[:-1]).all():
            return None
        masks = bits_at(places, self.shape[0] * stride)
        return masks, (
            address(masks),
            lane_orders(8, True).data_ptr(),
            address(starts),
            address(cols),
            *self.shape,
        )

    def bind(self, dtype: torch.dtype, matrices: int, work: int) -> Launch | None:
        """A product that takes the addresses of the values, the source and the output, if there can be one."""
        if (size := REGISTER // dtype.itemsize) < 8 or (tables := self._tables) is None:
            return None
        n_tasks = matrices * -(-self.shape[0] // 2)
        return _rows_by_mask(dtype, size, short=self.short).bind(
            n_tasks, work, *tables[1], holds=(self.rows, tables)
        )
