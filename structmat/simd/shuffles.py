"""Transposing, summing and gathering into square blocks whose rows are one register each."""

from __future__ import annotations

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .registers import I64, Lanes, Vector, join, load_parts, numbers, place_of, splat, split, store_parts

# Numba lets LLVM reorder a sum that has no flags. A total must not depend on the lane that it lands in,
# because that depends on the thread count.
_IN_ORDER = ("nsz",)


def _exchange(lanes: Lanes, level: int) -> list[list[int]]:
    """The two shuffles of a pair of registers that are step `level` of a transposition.

    They move groups of `2**level` lanes, and keep within 128 bits while they can: crossing costs more.
    """
    width, size = lanes.width, 1 << level
    if level == 0 and lanes.dtype.bitwidth == 32:
        return [
            [k // 4 * 4 + k // 2 % 2 + width * (k % 2) + 2 * half for k in range(width)] for half in (0, 1)
        ]
    return [[k + (width - size) * (k // size % 2) + size * half for k in range(width)] for half in (0, 1)]


@intrinsic
def totals(typing: Any, pointer: Any, index: Any, lanes: Lanes) -> Any:
    """The totals of `width` consecutive vectors, as one vector: three operations each, not eight."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        size = lanes.width
        places = [builder.add(args[1], I64(k * size)) for k in range(size)]
        rows = [load_parts(builder, lanes, args[0], place, args[2])[0] for place in places]
        for level in range(size.bit_length() - 1):
            low, high = map(numbers, _exchange(lanes, level))
            rows = [
                builder.fadd(
                    builder.shuffle_vector(a, b, low), builder.shuffle_vector(a, b, high), flags=_IN_ORDER
                )
                for a, b in zip(rows[::2], rows[1::2], strict=True)
            ]
        return join(builder, rows)

    return lanes.vector(pointer, types.int64, lanes), generate


@intrinsic
def transpose_block(
    typing: Any,
    source: Any,
    start: Any,
    stride: Any,
    target: Any,
    to: Any,
    step: Any,
    reads: Lanes,
    writes: Lanes,
) -> Any:
    """Row `k` is read at `start + k * stride`, and column `k` is written at `to + k * step`.

    Masked `reads` and `writes` give the source's active columns and rows.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, start, stride, target, to, step, n_cols, n_rows = args
        size, rows = reads.width, []

        def active(k: int, count: Any, length: Any) -> Any:
            return builder.select(builder.icmp_signed("<", I64(k), count), length, I64(0))

        for k in range(size):
            place = builder.add(start, builder.mul(stride, I64(k)))
            rows += load_parts(builder, reads, source, place, active(k, n_rows, n_cols))
        columns = [list(range(size))] * size  # for each register, the source column of each lane
        for level in range(size.bit_length() - 1):
            orders = _exchange(reads, level)
            for a, b in ((k, k + (1 << level)) for k in range(size) if not k >> level & 1):
                rows[a], rows[b] = [builder.shuffle_vector(rows[a], rows[b], numbers(o)) for o in orders]
                columns[a], columns[b] = [[(columns[a] + columns[b])[k] for k in o] for o in orders]
        for (k, *_), row in zip(columns, rows, strict=True):
            place = builder.add(to, builder.mul(step, I64(k)))
            store_parts(builder, writes, target, place, [row], active(k, n_cols, n_rows))

    index = types.int64
    return types.void(source, index, index, target, index, index, reads, writes), generate


@intrinsic
def zero_block(typing: Any, lanes: Lanes) -> Any:
    block = types.UniTuple(lanes.vector, lanes.width)
    return block(lanes), lambda context, builder, signature, args: context.get_value_type(block)(None)


@intrinsic
def add_gathered(
    typing: Any, block: Any, value: Vector, pointer: Any, offset: Any, indices: Any, at: Any
) -> Any:
    """Adds `value * pointer[offset + indices[at + k]]` to row `k`. No index is negative.

    The block's `diagonal` then gains the product of `value` and a gathered vector. That takes one load and one
    multiply-add for each lane, where putting the vector together would take a shuffle for each too.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (factor,), origin, rows = split(builder, args[1]), builder.gep(args[2], [args[3]]), []
        places = _load_indices(builder, args[4], args[5], indices.dtype.bitwidth, value.width)
        for row, place in zip(cgutils.unpack_tuple(builder, args[0]), places, strict=True):
            item = splat(builder, builder.load(builder.gep(origin, [place])), value.width)
            term = builder.fmul(item, factor, flags=("contract",))
            rows.append(join(builder, [builder.fadd(*split(builder, row), term, flags=("contract",))]))
        return context.make_tuple(builder, block, rows)

    return block(block, value, pointer, types.int64, indices, types.int64), generate


def _load_indices(builder: Any, pointer: Any, at: Any, bits: int, count: int) -> list[Any]:
    """Loads are what limits a gather, so 16-bit indices are read in pairs."""
    word, indices = ir.IntType(max(bits, 32)), []
    shifts = range(0, word.width, bits)[:: 1 if sys.byteorder == "little" else -1]
    for k in range(0, count, len(shifts)):
        loaded = builder.load(place_of(builder, pointer, at, k, word), align=bits // 8, typ=word)
        indices += [builder.trunc(builder.lshr(loaded, word(shift)), ir.IntType(bits)) for shift in shifts]
    return [builder.zext(index, I64) for index in indices]


@intrinsic
def diagonal(typing: Any, block: Any) -> Any:
    """Lane `k` of each row `k`, as one vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, size = [split(builder, row)[0] for row in cgutils.unpack_tuple(builder, args[0])], block.count
        for level in range(size.bit_length() - 1):
            order = numbers(k + size * (k >> level & 1) for k in range(size))
            rows = [builder.shuffle_vector(a, b, order) for a, b in zip(rows[::2], rows[1::2], strict=True)]
        return join(builder, rows)

    return block.dtype(block), generate
