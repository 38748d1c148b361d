"""The plan for compressed rows: graphs, masks and anything else without regular structure."""

from __future__ import annotations

import copy
import functools
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..._util.memory import empty
from ...pattern.terms import Explicit, Listed, ones
from ...simd.launch import MANY_TASKS, Launcher, address
from ...simd.widths import lanes_for, padded_width, tile_width
from ..gathered import CachedValues, ValueMap, groups
from ..plan import Plan, Sizes, Slots
from .compress import compress
from .gathers import balanced_blocks
from .row_kernels import AHEAD, rows_by_scalar, rows_by_vector, rows_spreading
from .tiles import Tiling
from .values import CpuValueMap

# A source tile larger than this does not stay in a core's own cache, and is prefetched.
NEAR_BYTES = 1 << 18
# A batch is repacked about this many bytes a thread at a time. Larger copies fall out of the cache, and the
# allocator returns their pages to the system after each step.
REPACK_BYTES = 1 << 19
# With fewer features than this, vectors are filled from the batch too.
FEW_FEATURES = 8
# A backward pass that spreads keeps this many copies of dx, so it needs long columns to pay for them.
SPREAD_CHUNKS = 16
# Small blocks give a small pattern with a large batch enough tasks. They cost nothing: a thread takes a range.
ROW_BLOCK_WORK = 128
# Up to this many parameters stay in cache, however they are read.
NEAR_PARAMS = 1 << 18


def can_spread(n_entries: int, shape: tuple[int, int]) -> bool:
    return n_entries >= 8 * SPREAD_CHUNKS * shape[1] and n_entries >= 16 * shape[0]


class _Side:
    """W or its transpose, by rows."""

    def __init__(self, terms: Listed, shape: tuple[int, int], n_params: int, regular: bool) -> None:
        self.layout = layout = compress(terms, shape, n_params)
        (self.n_rows, self.n_cols), self.n_params, self.regular = shape, n_params, regular
        self.count, self.wide = len(layout.cols) - AHEAD, layout.cols.itemsize == 8
        self.blocks = balanced_blocks(layout.starts, ROW_BLOCK_WORK)
        self.n_blocks = len(self.blocks) - 1
        self.table = (
            address(self.blocks),
            self.n_blocks,
            address(layout.starts),
            address(layout.cols),
            *shape,
        )
        #: Where a kernel can read θ itself: the address of each entry's parameter.
        self.params = (
            address(layout.params)
            if layout.params is not None and n_params <= NEAR_PARAMS and not regular
            else 0
        )

    @cached_property
    def map(self) -> ValueMap:
        slots, params = self.layout.slots, self.layout.params
        if slots is None and params is not None:
            entry = np.arange(self.count)
            slots = Slots(Listed(entry, entry, params[: self.count], ones(self.count)), self.count)
        return CpuValueMap(cast(Slots, slots), self.n_params)

    def run(
        self,
        sizes: Sizes,
        source: Tensor,
        product: tuple[Tensor, Tensor, bool] | None,
        outer: tuple[Tensor, Tensor] | None,
    ) -> None:
        """`product` is (θ, out, constants), and `outer` is (the data on this side's rows, dθ)."""
        matrices, batch, features = sizes
        values = out = other = dvalues = None
        # In a single pass over the entries, reading θ through an index costs less than laying it out.
        indirect = product is not None and self.params != 0 and batch == 1 and 1 < features <= 128
        if product is not None:
            values, out = (
                product[0] if indirect else self.map.values(product[0], matrices, product[2]),
                product[1],
            )
        if outer is not None:
            other = outer[0]
            dvalues = outer[1] if self.map.is_identity else empty((matrices, self.count), source)
        if batch == 1 or features >= FEW_FEATURES:
            self._launch(sizes, values, source, out, other, dvalues, False, indirect)
        else:
            self._launch_tiled(sizes, values, source, out, other, dvalues)
        if outer is not None and dvalues is not None:
            self.map.gradient(dvalues, outer[1], matrices)

    def _launch_tiled(
        self,
        sizes: Sizes,
        values: Tensor | None,
        source: Tensor,
        out: Tensor | None,
        other: Tensor | None,
        dvalues: Tensor | None,
    ) -> None:
        width = padded_width(sizes.batch * sizes.features, source.dtype)
        tile_bytes = width * source.itemsize * max(self.n_rows, self.n_cols)
        step = width * max(1, REPACK_BYTES * torch.get_num_threads() // tile_bytes)
        if sizes.matrices > 1 or sizes.features > 1 or sizes.batch <= step:
            self._launch_tiles(Tiling(sizes, width), values, source, out, other, dvalues, False)
            return
        for first in range(0, sizes.batch, step):
            source_, out_, other_ = (
                None if t is None else t.view(sizes.batch, -1)[first : first + step]
                for t in (source, out, other)
            )
            tiling = Tiling(Sizes(1, min(step, sizes.batch - first), 1), width)
            self._launch_tiles(tiling, values, cast(Tensor, source_), out_, other_, dvalues, first > 0)

    def _launch_tiles(
        self,
        tiling: Tiling,
        values: Tensor | None,
        source: Tensor,
        out: Tensor | None,
        other: Tensor | None,
        dvalues: Tensor | None,
        adds: bool,
    ) -> None:
        tiled = None if out is None else tiling.room(self.n_rows, out)
        other = None if other is None else tiling.pack(other, self.n_rows)
        sizes = Sizes(tiling.sizes.matrices, tiling.n_tiles, tiling.width)
        self._launch(sizes, values, tiling.pack(source, self.n_cols), tiled, other, dvalues, adds)
        if out is not None and tiled is not None:
            tiling.unpack(tiled, out)

    def spread(self, sizes: Sizes, theta: Tensor, g: Tensor, x: Tensor, dtheta: Tensor, dx: Tensor) -> None:
        """A backward pass of at most one tile that leaves θ in its order, which must be this side's.

        Transposing θ and dθ would cost more than the arithmetic.
        """
        count = sizes.batch * sizes.features
        tiling = Tiling(sizes, 1 if count == 1 else max(4, 1 << (count - 1).bit_length()))
        n_chunks = MANY_TASKS if self.count >= 32 * MANY_TASKS * self.n_cols else SPREAD_CHUNKS
        chunks, g, x = (
            self.blocks[np.arange(n_chunks + 1) * self.n_blocks // n_chunks],
            g.contiguous(),
            x.contiguous(),
        )
        copies = empty((sizes.matrices, n_chunks, self.n_cols, tiling.width), x)
        data = theta, tiling.pack(x, self.n_cols), copies, tiling.pack(g, self.n_rows), dtheta
        rows_spreading(x.dtype, tiling.width, wide=self.wide)(
            sizes.matrices * n_chunks,
            4 * theta.numel(),
            address(chunks),
            n_chunks,
            *self.table[2:],
            *(t.data_ptr() for t in data),
        )
        tiling.unpack(torch.sum(copies, 1, out=tiling.room(self.n_cols, x)), dx)

    def _launch(
        self,
        sizes: Sizes,
        values: Tensor | None,
        source: Tensor,
        out: Tensor | None,
        other: Tensor | None,
        dvalues: Tensor | None,
        adds: bool,
        indirect: bool = False,
    ) -> None:
        matrices, batch, features = sizes
        multiplies, dots, dtype = out is not None, other is not None, source.dtype
        data = [0 if t is None else t.data_ptr() for t in (values, source, out, other, dvalues)]
        n_tasks, work = (
            matrices * self.n_blocks,
            (self.count + self.n_rows) * matrices * batch * (4 + features // 2),
        )
        if features == 1:
            rows_by_scalar(dtype, wide=self.wide, multiplies=multiplies, dots=dots)(
                n_tasks, work, *self.table, *data
            )
            return
        _vector_variant(dtype, features, self.wide, multiplies, dots, indirect, self.regular)(
            n_tasks,
            work,
            *self.table,
            *data,
            self.params,
            self.n_params,
            batch,
            features,
            *((self.n_cols * features, features) if source.is_contiguous() else source.stride()[:2]),
            *(
                (self.n_rows * features, features)
                if other is None or other.is_contiguous()
                else other.stride()[:2]
            ),
            not self.regular and self.n_cols * features * dtype.itemsize > NEAR_BYTES,
            adds,
        )


@functools.lru_cache(1024)
def _vector_variant(
    dtype: torch.dtype, features: int, wide: bool, multiplies: bool, dots: bool, indirect: bool, regular: bool
) -> Launcher:
    lanes = lanes_for(features, dtype)
    if regular and multiplies != dots and features % (2 * tile_width(dtype)) == 0:
        lanes = (
            2 * tile_width(dtype),
            False,
        )  # a band's rows read from the nearest cache, so latency is the limit
    return rows_by_vector(dtype, *lanes, wide, multiplies=multiplies, dots=dots, indirect=indirect)


class RowPlan(Plan):
    takes_heads = True

    def __init__(self, terms: Explicit, shape: tuple[int, int], n_params: int) -> None:
        self.terms, self.shape, self.n_params = terms, shape, n_params

    @cached_property
    def by_row(self) -> _Side:
        return _Side(self.terms.listed(), self.shape, self.n_params, bool(self.terms.as_runs()))

    @cached_property
    def by_col(self) -> _Side:
        return _Side(
            self.terms.listed().transposed(), self.shape[::-1], self.n_params, bool(self.terms.as_runs())
        )

    def prepared(self) -> Plan:
        return _PreparedRows(self)

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        side = self.by_col if transpose else self.by_row
        for part, (theta_, x_, out_) in groups(side.count, sizes, theta, x, out):
            side.run(part, x_, (theta_, out_, constants), None)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        side = self.by_row
        for part, (g_, x_, out_) in groups(side.count, sizes, g, x, out):
            side.run(part, x_, None, (g_, out_))

    def backward(
        self,
        theta: Tensor,
        g: Tensor,
        x: Tensor,
        dtheta: Tensor,
        dx: Tensor,
        sizes: Sizes,
        transpose: bool,
        constants: bool,
    ) -> None:
        narrow = sizes.batch * sizes.features <= tile_width(x.dtype)
        if narrow and not transpose and can_spread(self.n_params, self.shape) and self.by_row.map.is_identity:
            self.by_row.spread(sizes, theta, g, x, dtheta, dx)
            return
        side = self.by_row if transpose else self.by_col
        for part, (theta_, g_, x_, dtheta_, dx_) in groups(side.count, sizes, theta, g, x, dtheta, dx):
            side.run(part, g_, (theta_, dx_, constants), (x_, dtheta_))


class _PreparedRows(RowPlan):
    def __init__(self, plan: RowPlan) -> None:
        super().__init__(plan.terms, plan.shape, plan.n_params)
        self.plan = plan

    @cached_property
    def by_row(self) -> _Side:
        return _with_cached_values(self.plan.by_row)

    @cached_property
    def by_col(self) -> _Side:
        return _with_cached_values(self.plan.by_col)


def _with_cached_values(side: _Side) -> _Side:
    value_map, side = side.map, copy.copy(side)
    side.map, side.params = CachedValues(value_map), 0
    return side
