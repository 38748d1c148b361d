"""Sums of products of small matrices, which are all three contractions of a block-sparse matrix."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..._util.arrays import index_type
from ..._util.memory import empty
from ...pattern.terms import are_ones
from ...simd.launch import Doubles, Indices, Lanes, Reals, Table, address, inline, kernel
from ...simd.products import ROWS, add_product, product_lanes, row_places, zero_rows
from ...simd.registers import CACHE_LINE, REGISTER
from ...simd.vectors import add, load, prefetch_value, store, times, total
from ...simd.widths import cover, tile
from ..plan import BlockSums, Segments
from .shares import count_blocks, rows_of
from .transposition import contiguous, copy

_AHEAD = 8  # how many items ahead the factors are prefetched. The indices are padded by as many.
_PREFETCHED_BYTES = 1024  # the CPU foresees the rest of a longer item
# In multiply-adds of one register: the cost of copying a value, of a register's total, and of a cache line.
_COPY, _TOTAL, _LINE = 5, 6, 8


@inline
def _add_dots(sums: Any, a: Any, rows: Any, at: int, b: Any, first: int, tiles: Any, lanes: Any) -> Any:
    s0, s1, s2, s3 = sums
    for t in range(tiles[0]):
        k, part = tile(tiles, t, lanes)
        vector = load(b, first + k, part)
        s0 = add(s0, times(load(a, at + rows[0] + k, part), vector))
        s1 = add(s1, times(load(a, at + rows[1] + k, part), vector))
        s2 = add(s2, times(load(a, at + rows[2] + k, part), vector))
        s3 = add(s3, times(load(a, at + rows[3] + k, part), vector))
    return s0, s1, s2, s3


@inline
def _add_scaled(sums: Any, coef: Any, more: Any) -> Any:
    return (
        add(sums[0], times(coef, more[0])),
        add(sums[1], times(coef, more[1])),
        add(sums[2], times(coef, more[2])),
        add(sums[3], times(coef, more[3])),
    )


@inline
def _prefetch(values: Any, first: int, span: int, line: int) -> None:
    prefetch_value(values, first)
    place = first + line
    while place < first + span:
        prefetch_value(values, place)
        place += line


@kernel
def _block_sums(
    begin: int,
    end: int,
    n_blocks: int,
    n_segments: int,
    starts: Table,
    coefs: Doubles,
    coef_step: int,  # 0 if there is one for all
    of_a: Indices,
    of_b: Indices,
    height: int,
    depth: int,
    length: int,
    out: Reals,
    out_matrix: int,  # each tensor's four strides
    out_item: int,
    out_row: int,
    out_col: int,
    a: Reals,
    a_matrix: int,
    a_item: int,
    a_row: int,
    a_col: int,
    b: Reals,
    b_matrix: int,
    b_item: int,
    b_row: int,
    b_col: int,
    a_span: int,  # how many values of an item are prefetched
    b_span: int,
    line: int,  # the values in a cache line
    lanes: Lanes,
    dots: bool,
) -> None:
    """Vectors run along the rows of `b` and `out`, or with `dots` along the axis that is summed over."""
    tiles = cover(depth if dots else length, lanes)
    for matrix in range(begin // n_blocks, (end - 1) // n_blocks + 1):
        top, bottom = rows_of(starts, n_segments, n_blocks, matrix, begin, end)
        for segment in range(top, bottom):
            for t in range(length if dots else tiles[0]):
                col, part = (t, lanes) if dots else tile(tiles, t, lanes)
                origin = matrix * b_matrix + col * b_col
                for row in range(0, height, ROWS):
                    rows, sums = (
                        row_places(matrix * a_matrix + row * a_row, a_row, height - row),
                        zero_rows(lanes),
                    )
                    for e in range(starts[segment], starts[segment + 1]):
                        if t == 0 and row == 0:
                            _prefetch(a, matrix * a_matrix + of_a[e + _AHEAD] * a_item, a_span, line)
                            _prefetch(b, matrix * b_matrix + of_b[e + _AHEAD] * b_item, b_span, line)
                        at, first = of_a[e] * a_item, origin + of_b[e] * b_item
                        if dots:
                            term = _add_dots(zero_rows(lanes), a, rows, at, b, first, tiles, lanes)
                        else:
                            term = add_product(
                                zero_rows(lanes), a, rows, at, a_col, b, first, b_row, depth, part
                            )
                        sums = _add_scaled(sums, coefs[e * coef_step], term)
                    place = matrix * out_matrix + segment * out_item + row * out_row + col * out_col
                    for r in range(ROWS):
                        if row + r < height and dots:
                            out[place + r * out_row] = total(sums[r])
                        elif row + r < height:
                            store(out, place + r * out_row, sums[r], part)


class _Form(NamedTuple):
    """A tensor of matrices, of which a product reads or writes `uses`."""

    uses: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def transposed(self) -> _Form:
        return _Form(self.uses, *((*axes[:2], axes[3], axes[2]) for axes in self[1:]))

    def traffic(self, per_line: int, needs_rows: bool) -> float:
        """The cost of its cache lines, and of a copy if its rows must be contiguous and are not."""
        (_, items, height, length), lines = self.shape, _LINE * self.uses * self.shape[2] * self.shape[3]
        if needs_rows and not _has_rows(self.shape, self.strides):
            return _COPY * items * height * length + lines / per_line
        down, across = (step < self.strides[1] for step in self.strides[2:])  # within an item's memory
        return lines / min(per_line, (height if down else 1) * (length if across else 1))


def _has_rows(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return strides[3] == 1 or shape[3] == 1


def _cost(itemsize: int, dots: bool, out: _Form, a: _Form, b: _Form) -> float:
    (_, segments, height, length), depth, per_line = out.shape, a.shape[3], CACHE_LINE // itemsize
    along, across = (depth, length) if dots else (length, depth)
    registers = max(-(-along * itemsize // REGISTER), 1.5)  # one alone waits for its sums
    per_row = across * (1.5 * registers + 1) if dots else (across + 1) * registers
    arithmetic = a.uses * -(-height // ROWS) * ROWS * per_row + _TOTAL * segments * height * length * dots
    vectors = b.transposed() if dots else b
    return (
        arithmetic
        + out.traffic(per_line, not dots)
        + a.traffic(per_line, dots)
        + vectors.traffic(per_line, True)
    )


@functools.lru_cache(1024)
def _cheapest(itemsize: int, out: _Form, a: _Form, b: _Form) -> tuple[bool, ...]:
    """Whether to take the transposed product, and whether by dots."""
    forms = (out, a, b), (out.transposed(), b.transposed(), a.transposed())
    return min(
        itertools.product((False, True), repeat=2), key=lambda way: _cost(itemsize, way[1], *forms[way[0]])
    )


def _with_rows(tensor: Tensor) -> Tensor:
    return tensor if _has_rows(tensor.shape, tensor.stride()) else contiguous(tensor)


class CpuBlockSums(BlockSums):
    def __init__(self, segments: Segments) -> None:
        starts, a, b, coefs = segments
        dtype = index_type(int(a.max()) + 1, int(b.max()) + 1)
        self.n_items, self.wide, is_plain = len(a), dtype is np.int64, are_ones(coefs)
        self.indices = [np.pad(index.astype(dtype), (0, _AHEAD)) for index in (a, b)]
        self.arrays = starts, np.ones(1) if is_plain else np.array(coefs)
        self.n_blocks = count_blocks(len(a), len(starts) - 1, 1)
        self.table = self.n_blocks, len(starts) - 1, *map(address, self.arrays), not is_plain

    def __call__(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        uses = out.shape[1], self.n_items, self.n_items
        forms = (_Form(count, t.shape, t.stride()) for count, t in zip(uses, (out, a, b), strict=True))
        transpose, dots = _cheapest(out.itemsize, *forms)
        if transpose:
            out, a, b = out.mT, b.mT, a.mT
        a, b = (_with_rows(a), _with_rows(b.mT).mT) if dots else (a, _with_rows(b))
        result = out if dots or _has_rows(out.shape, out.stride()) else empty(out.shape, out)
        (matrices, _, height, length), depth = out.shape, a.shape[3]
        lanes = product_lanes(min(depth, REGISTER // out.itemsize) if dots else length, out.dtype)
        if dots:
            lanes = lanes[0], depth % lanes[0] != 0
        _block_sums(out.dtype, *lanes, self.wide, dots=dots)(
            matrices * self.n_blocks,
            matrices * self.n_items * (8 + height * depth * length // 4),
            *self.table,
            *map(address, self.indices[:: -1 if transpose else 1]),
            height,
            depth,
            length,
            *(number for t in (result, a, b) for number in (t.data_ptr(), *t.stride())),
            *(min(t.stride(1), _PREFETCHED_BYTES // t.itemsize) for t in (a, b)),
            CACHE_LINE // out.itemsize,
        )
        if result is not out:
            copy(out, result)
