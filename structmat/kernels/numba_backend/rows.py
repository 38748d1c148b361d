"""The plan for compressed rows: graphs, masks and anything else without regular structure."""

from __future__ import annotations

import copy
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..._util.memory import empty
from ...pattern.terms import Explicit
from ...simd.launch import MANY_TASKS, Launch, address
from ...simd.registers import CACHE_LINE
from ...simd.widths import lanes_for, padded_width, short_width, tile_width
from ..gathered import CachedValues, ValueMap, groups, is_grouped
from ..plan import BindingPlan, Contraction, Pass, Plan, Sizes, kept_pass
from .compress import compress
from .masked_rows import MaskedRows
from .row_kernels import rows_by_scalar, rows_by_vector, rows_spreading
from .shares import count_blocks
from .tiles import Tiles, Tiling
from .values import CpuValueMap, PickedValues

# A source larger than this lies mostly beyond a core's own caches, and is prefetched. Rows of `STEADY_ROWS` entries
# or more gain from that sooner, from `NEAR_BYTES`.
FAR_BYTES, NEAR_BYTES, STEADY_ROWS = 1 << 20, 1 << 17, 32
# A source tile larger than this crowds a core's second cache. One half as wide is then quicker.
TILE_BYTES = 1 << 19
# A batch is repacked in steps of about this many bytes per thread. Larger copies fall out of the cache, and the
# allocator returns their pages to the system after each step.
REPACK_BYTES = 1 << 18
# With fewer features than this, vectors are filled from the batch too.
FEW_FEATURES = 8
# A backward pass that spreads keeps this many copies of dx, so it needs long columns to pay for them.
SPREAD_CHUNKS = 16
# Small blocks give a small pattern with a large batch enough tasks. They cost nothing, since a thread takes
# its whole range of blocks in one loop.
ROW_BLOCK_WORK = 128
# Up to this many parameters stay in cache, however they are read.
NEAR_PARAMS = 1 << 18
# From this mean length, a row's products with one value per node are taken a vector at a time.
LONG_ROWS = 4


def can_spread(n_entries: int, shape: tuple[int, int]) -> bool:
    return n_entries >= 8 * SPREAD_CHUNKS * shape[1] and n_entries >= 16 * shape[0]


class _Side:
    """W or its transpose, by rows."""

    def __init__(self, terms: Explicit, shape: tuple[int, int], n_params: int) -> None:
        self.rows = rows = compress(terms, shape, n_params)
        (self.n_rows, self.n_cols), self.n_params, self.regular = shape, n_params, bool(terms.as_runs())
        self.count, self.wide, self.short = len(rows.cols), rows.starts.itemsize == 8, rows.cols.itemsize == 2
        self.n_blocks = count_blocks(self.count, self.n_rows, ROW_BLOCK_WORK)
        self.table = (self.n_blocks, address(rows.starts), address(rows.cols), *shape)
        self.passes: dict[tuple[Any, ...], Pass] = {}
        self.masks = MaskedRows(rows, shape) if MaskedRows.may_suit(rows, shape) else None
        #: Where a kernel can read θ itself: the address of each entry's parameter.
        self.params = (
            address(rows.params)
            if rows.params is not None and n_params <= NEAR_PARAMS and not self.regular
            else 0
        )

    @cached_property
    def map(self) -> ValueMap:
        if self.rows.slots is not None:
            return CpuValueMap(self.rows.slots, self.n_params)
        return PickedValues(self.rows.params, self.count, self.n_params)

    def bind(self, contraction: Contraction) -> Pass:
        """`other` is the data on this side's rows. The pass may refer to this side, which must not keep it."""
        sizes, _, multiplies, dots, _, constants, _ = contraction
        matrices, batch, features = sizes
        if is_grouped(self.count, matrices):
            return partial(self._in_groups, contraction)
        # In a single pass over the entries, reading θ through an index costs less than laying it out.
        indirect = multiplies and self.params != 0 and batch == 1 and 1 < features <= 128
        if batch == 1 or features >= FEW_FEATURES:
            on_values = kept_pass(self.passes, self._pass, contraction, False, indirect, False)
        else:
            on_values = partial(self._launch_tiled, contraction)
        gathers = multiplies and not indirect
        if not (gathers or dots) or self.map.is_identity:
            return on_values
        value_map, room = self.map, (matrices, self.count)

        def on_theta(theta: Any, source: Tensor, out: Any, other: Any, dtheta: Any) -> None:
            values = value_map.values(theta, matrices, constants) if gathers else theta
            dvalues: Any = empty(room, source) if dots else None
            on_values(values, source, out, other, dvalues)
            if dots:
                value_map.gradient(dvalues, dtheta, matrices)

        return on_theta

    def _in_groups(self, contraction: Contraction, *tensors: Any) -> None:
        for sizes, part in groups(self.count, contraction.sizes, *tensors):
            self.bind(contraction._replace(sizes=sizes))(*part)

    def _pass(self, contraction: Contraction, adds: bool, indirect: bool, shared: bool) -> Pass:
        """One launch on values. If `shared`, all matrices read the same values."""
        is_single = contraction.sizes.batch == contraction.sizes.features == 1
        launch = (
            self._by_scalar(contraction)
            if is_single
            else self._by_vector(contraction, adds, indirect, shared)
        )
        return partial(_with_dots if contraction.dots else _without_dots, launch)

    def _by_scalar(self, contraction: Contraction) -> Launch:
        (matrices, _, _), dtype, multiplies, dots, *_ = contraction
        work = 4 * matrices * (self.count + self.n_rows)
        if not dots and self.masks is not None and (launch := self.masks.bind(dtype, matrices, work)):
            return launch
        flags = {"wide": self.wide, "short": self.short, "multiplies": multiplies, "dots": dots}
        are_long, unused = self.count >= LONG_ROWS * self.n_rows, () if dots else (0, 0)
        return rows_by_scalar(dtype, short_width(dtype), **flags).bind(
            matrices * self.n_blocks, work, *self.table, are_long, *unused, holds=self.rows
        )

    def _launch_tiled(
        self,
        contraction: Contraction,
        values: Tensor | None,
        source: Tensor,
        out: Tensor | None,
        other: Tensor | None,
        dvalues: Tensor | None,
    ) -> None:
        sizes, dtype, multiplies, dots, *_ = contraction
        tiling = self._tiling(sizes, dtype, dots)
        _, width, groups, per_group, n_tiles = tiling
        inputs = [Tiles(data, tiling) for data in (source, other) if data is not None]
        output = None if out is None else Tiles(out, tiling, is_output=True)
        rooms = inputs[0].room, output.room if output else None, None if other is None else inputs[1].room
        are_halves = groups > sizes.matrices
        sums = empty((groups, self.count), source) if are_halves and dvalues is not None else dvalues
        for first in range(0, per_group, n_tiles * width):
            count = min(n_tiles, -((first - per_group) // width))
            for tiles in inputs:
                tiles.copy(first, count)
            on_tiles = Contraction(Sizes(groups, count, width), dtype, multiplies, dots)
            kept_pass(self.passes, self._pass, on_tiles, first > 0, False, are_halves)(values, *rooms, sums)
            if output:
                output.copy(first, count)
        if output:
            output.finish()
        if sums is not None and dvalues is not None and are_halves:
            torch.sum(sums, 0, out=dvalues.view(-1))

    def _tiling(self, sizes: Sizes, dtype: torch.dtype, dots: bool) -> Tiling:
        """One matrix's batch is taken in two halves, so that fewer threads share a tile. Two threads share none.

        A tile that one core packs and another reads must move between their caches. Each half has its own copy of
        the values' gradient, which must not outweigh the tiles. So that its sums do not change, the thread count
        has no say in this.
        """
        groups, count = sizes.matrices, sizes.batch * sizes.features
        width = padded_width(count, dtype)
        row_bytes = width * dtype.itemsize
        if row_bytes > 2 * CACHE_LINE and row_bytes * self.n_cols > TILE_BYTES:
            width //= 2
        n_tiles = -(-count // width)
        is_even = n_tiles % 2 == 0 or n_tiles > 8
        if groups == 1 and is_even and (not dots or (self.n_rows + self.n_cols) * count >= self.count):
            groups, n_tiles = 2, -(-n_tiles // 2)
            count = n_tiles * width
        tile_bytes = width * dtype.itemsize * max(self.n_rows, self.n_cols)
        at_once = max(1, REPACK_BYTES * torch.get_num_threads() // (groups * tile_bytes))
        return Tiling(sizes, width, groups, count, min(n_tiles, at_once))

    def spread(self, sizes: Sizes, theta: Tensor, g: Tensor, dx: Tensor, x: Tensor, dtheta: Tensor) -> None:
        """A backward pass of at most one tile that leaves θ in its order, which must be this side's.

        Transposing θ and dθ would cost more than the arithmetic.
        """
        count = sizes.batch * sizes.features
        width = 1 if count == 1 else max(4, 1 << (count - 1).bit_length())
        n_chunks = MANY_TASKS if self.count >= 32 * MANY_TASKS * self.n_cols else SPREAD_CHUNKS
        copies = empty((sizes.matrices, n_chunks, self.n_cols, width), x)
        tiling = Tiling(sizes, width, sizes.matrices, count, 1)

        def tiled(data: Tensor) -> Tensor:
            if count == 1:
                return data
            tiles = Tiles(data.contiguous(), tiling)
            tiles.copy(0, 1)
            return tiles.room

        data = theta, tiled(x), copies, tiled(g), dtheta
        rows_spreading(x.dtype, width, wide=self.wide, short=self.short)(
            sizes.matrices * n_chunks,
            4 * theta.numel(),
            n_chunks,
            *self.table[1:],
            *(t.data_ptr() for t in data),
        )
        if count == 1:
            torch.sum(copies, 1, out=dx.view(sizes.matrices, -1, 1))
            return
        output = Tiles(dx, tiling, is_output=True)
        torch.sum(copies, 1, out=output.room)
        output.copy(0, 1)
        output.finish()

    def _by_vector(self, contraction: Contraction, adds: bool, indirect: bool, shared: bool) -> Launch:
        (matrices, batch, features), dtype, multiplies, dots, _, _, strides = contraction
        of_source = strides[0] or (self.n_cols * features, features)
        lanes = lanes_for(features, dtype)
        if self.regular and multiplies != dots and features % (2 * tile_width(dtype)) == 0:
            # A band's rows read from the nearest cache, so latency is the limit.
            lanes = 2 * tile_width(dtype), False
        steady = self.count >= STEADY_ROWS * self.n_rows
        near = NEAR_BYTES if steady else FAR_BYTES
        flags = {
            "multiplies": multiplies,
            "dots": dots,
            "indirect": indirect,
            "steady": steady,
            "far": not self.regular and self.n_cols * features * dtype.itemsize > near,
            "packed": of_source[1] == lanes[0],
        }
        return rows_by_vector(dtype, *lanes, self.wide, short=self.short, **flags).bind(
            matrices * self.n_blocks,
            (self.count + self.n_rows) * matrices * batch * (4 + features // 2),
            *self.table,
            self.params,
            0 if shared else self.n_params if indirect else self.count,
            batch,
            features,
            *of_source,
            *(strides[1] or (self.n_rows * features, features)),
            adds,
            *(() if dots else (0, 0)),
            holds=self.rows,
        )


def _without_dots(launch: Launch, values: Tensor, source: Tensor, out: Tensor, _: None, __: None) -> None:
    launch(values.data_ptr(), source.data_ptr(), out.data_ptr())


def _with_dots(launch: Launch, values: Any, source: Tensor, out: Any, other: Tensor, dvalues: Tensor) -> None:
    if out is None:
        launch(other.data_ptr(), dvalues.data_ptr(), 0, source.data_ptr(), 0)
    else:
        launch(other.data_ptr(), dvalues.data_ptr(), values.data_ptr(), source.data_ptr(), out.data_ptr())


class RowPlan(BindingPlan):
    takes_heads = True

    def __init__(self, terms: Explicit, shape: tuple[int, int], n_params: int) -> None:
        self.terms, self.shape, self.n_params = terms, shape, n_params
        self.may_spread = can_spread(n_params, shape)
        self.passes: dict[Any, Pass] = {}

    @cached_property
    def by_row(self) -> _Side:
        return _Side(self.terms, self.shape, self.n_params)

    @cached_property
    def by_col(self) -> _Side:
        return _Side(self.terms.transposed(), self.shape[::-1], self.n_params)

    def prepared(self, for_many: bool) -> Plan:
        return _PreparedRows(self)

    def bind(self, contraction: Contraction) -> Pass:
        return kept_pass(self.passes, self._pass, contraction)

    def _pass(self, contraction: Contraction) -> Pass:
        sizes, dtype, multiplies, dots, transpose, _, _ = contraction
        is_narrow = self.may_spread and sizes.batch * sizes.features <= tile_width(dtype)
        if is_narrow and multiplies and dots and transpose and self.by_row.map.is_identity:
            return partial(self.by_row.spread, sizes)
        return (self.by_col if transpose else self.by_row).bind(contraction)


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
