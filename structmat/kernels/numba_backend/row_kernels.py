"""Kernels for compressed rows.

Each walks the rows once. With `multiplies` it writes `out[row] = Σ values[e] · source[cols[e]]`, and with
`dots` it writes `dvalues[e] = other[row] · source[cols[e]]`. Over the transposed rows, the two together
are a whole backward pass for one gather of g.
"""

from __future__ import annotations

from typing import Any

from numba import int64

from ...simd.launch import Columns, Indices, Lanes, Reals, inline, kernel
from ...simd.shuffles import add_gathered, diagonal, totals, zero_block
from ...simd.vectors import (
    SCRATCH_VECTORS,
    add,
    after,
    folded_dot,
    limit,
    load,
    masked,
    prefetch,
    prefetch_value,
    register,
    scratch,
    store,
    times,
    total,
    width,
    without_first,
    zeros,
)
from ...simd.widths import cover, tile
from .shares import rows_of

#: How many entries ahead a node's features are prefetched.
AHEAD = 12
#: How many entries ahead a layer's weights are prefetched. The CPU's own guesses come too late for these loops.
STREAM_AHEAD = 1024
_LONG_ROW = 16


@inline
def _flush(pending: Any, count: int, dvalues: Any, at: int, adds: Any, side: Any) -> None:
    """Finish the dot products that wait as vectors in `pending`."""
    for k in range(0, count, width(side)):
        sums = totals(pending, k * width(side), side)
        if count - k >= width(side):
            store(dvalues, at + k, add(sums, load(dvalues, at + k, side)) if adds else sums, side)
        else:
            part = limit(masked(side), count - k)
            store(dvalues, at + k, add(sums, load(dvalues, at + k, part)) if adds else sums, part)


@inline
def _in_fours(
    values: Any,
    base: int,
    source: Any,
    origin: int,
    stride: int,
    cols: Any,
    first: int,
    stop: int,
    lanes: Any,
) -> Any:
    """Σ values[e] · source[cols[e]], for a multiple of four entries. One narrow sum would wait for each addition."""
    a = b = c = d = zeros(lanes)
    for e in range(first, stop, 4):
        a = add(a, times(values[base + e], load(source, origin + cols[e] * stride, lanes)))
        b = add(b, times(values[base + e + 1], load(source, origin + cols[e + 1] * stride, lanes)))
        c = add(c, times(values[base + e + 2], load(source, origin + cols[e + 2] * stride, lanes)))
        d = add(d, times(values[base + e + 3], load(source, origin + cols[e + 3] * stride, lanes)))
    return add(add(a, b), add(c, d))


@kernel
def rows_by_vector(
    begin: int,
    end: int,
    n_blocks: int,
    starts: Indices,
    cols: Columns,
    n_rows: int,
    n_cols: int,
    params: Indices,  # if `indirect`: each entry's place in `values`
    n_values: int,  # from one matrix's `values` to the next's
    batch: int,
    features: int,
    source_sample: int,  # the strides of the two inputs
    source_node: int,
    other_sample: int,
    other_node: int,
    continues: int,  # `dvalues` holds the sums of earlier samples
    other: Reals,
    dvalues: Reals,
    values: Reals,
    source: Reals,
    out: Reals,
    lanes: Lanes,
    multiplies: bool,
    dots: bool,
    indirect: bool,
    steady: bool,  # the rows are long enough to repay unrolling
    far: bool,  # the source lies beyond the nearest caches
    packed: bool,  # the source's nodes lie one vector apart, which saves a multiplication per entry
) -> None:
    side, pending, tiles = register(lanes), scratch(register(lanes)), cover(features, lanes)
    stride, last = width(lanes) if packed else source_node, starts[n_rows] - AHEAD
    is_narrow = width(lanes) <= 2 * width(side) and not (dots or indirect or far)
    for matrix in range(begin // n_blocks, (end - 1) // n_blocks + 1):
        top, bottom = rows_of(starts, n_rows, n_blocks, matrix, begin, end)
        base = matrix * starts[n_rows]
        # A tile of the source stays in cache while all of this thread's rows pass over it.
        for sample in range(matrix * batch, (matrix + 1) * batch):
            for k in range(tiles[0]):
                (f, part), adds = tile(tiles, k, lanes), continues != 0 or sample > matrix * batch or k > 0
                origin, e, flushed = sample * source_sample + f, int64(starts[top]), int64(starts[top])
                place, own_place = (
                    (sample * n_rows + top) * features + f,
                    sample * other_sample + top * other_node + f,
                )
                for row in range(top, bottom):
                    sums, stop = zeros(lanes), starts[row + 1]
                    own = load(other, own_place, part) if dots else zeros(lanes)
                    if is_narrow and stop - e >= _LONG_ROW:
                        head, e = e, stop - (stop - e) % 4
                        sums = _in_fours(
                            values, matrix * n_values, source, origin, stride, cols, head, e, part
                        )
                    ahead = AHEAD if stop <= last else 0
                    while True:
                        pause = min(stop, flushed + SCRATCH_VECTORS) if dots else stop
                        while e < pause:
                            if far:
                                prefetch(source, origin + cols[e + ahead] * stride, lanes)
                            node = load(source, origin + cols[e] * stride, part)
                            if multiplies:
                                at = matrix * n_values + (params[e] if indirect else e)
                                sums = add(sums, times(values[at], node))
                            if dots:
                                store(pending, (e - flushed) * width(side), folded_dot(own, node), side)
                            e = e + 1 if steady else after(e)
                        if pause == stop:
                            break
                        _flush(pending, SCRATCH_VECTORS, dvalues, base + flushed, adds, side)
                        flushed = pause
                    if multiplies:
                        store(out, place, sums, part)
                    place, own_place = place + features, own_place + other_node
                if dots:
                    _flush(pending, e - flushed, dvalues, base + flushed, adds, side)


@kernel
def rows_spreading(
    begin: int,
    end: int,
    n_chunks: int,
    starts: Indices,
    cols: Columns,
    n_rows: int,
    n_cols: int,
    values: Reals,
    x: Reals,
    copies: Reals,
    g: Reals,
    dvalues: Reals,
    lanes: Lanes,
) -> None:
    """A backward pass of one tile over W's own rows. Each chunk of rows adds into its own copy of dx."""
    side, pending, size = register(lanes), scratch(register(lanes)), width(lanes)
    for task in range(begin, end):
        matrix = task // n_chunks
        top, bottom = rows_of(starts, n_rows, n_chunks, matrix, task, task + 1)
        base, origin, copy = matrix * starts[n_rows], matrix * n_cols * size, task * n_cols * size
        for col in range(n_cols):
            store(copies, copy + col * size, zeros(lanes), lanes)
        for row in range(top, bottom):
            own = load(g, (matrix * n_rows + row) * size, lanes)
            for first in range(starts[row], starts[row + 1], SCRATCH_VECTORS):
                count = min(SCRATCH_VECTORS, starts[row + 1] - first)
                for k in range(count):
                    place, term = cols[first + k] * size, times(values[base + first + k], own)
                    store(pending, k * width(side), folded_dot(own, load(x, origin + place, lanes)), side)
                    store(copies, copy + place, add(load(copies, copy + place, lanes), term), lanes)
                _flush(pending, count, dvalues, base + first, False, side)


@inline
def _row_sums(
    values: Any, base: int, source: Any, origin: int, cols: Any, first: int, stop: int, lanes: Any
) -> Any:
    """A vector whose total is Σ values[e] · source[cols[e]]. `stop` is at least a vector's width.

    The last vector ends with the row, and so reaches back over entries that are then left out.
    """
    size, sums, e = width(lanes), zero_block(lanes), first
    while e + size < stop:
        prefetch_value(values, base + e + STREAM_AHEAD)
        prefetch_value(cols, e + STREAM_AHEAD)
        sums = add_gathered(sums, load(values, base + e, lanes), source, origin, cols, e)
        e += size
    last = add_gathered(
        zero_block(lanes), load(values, base + stop - size, lanes), source, origin, cols, stop - size
    )
    return add(diagonal(sums), without_first(diagonal(last), size - (stop - e)))


@kernel
def rows_by_scalar(
    begin: int,
    end: int,
    n_blocks: int,
    starts: Indices,
    cols: Columns,
    n_rows: int,
    n_cols: int,
    are_long: int,  # whether the rows repay vectors
    other: Reals,
    dvalues: Reals,
    values: Reals,
    source: Reals,
    out: Reals,
    lanes: Lanes,
    multiplies: bool,
    dots: bool,
) -> None:
    """One value per node."""
    for matrix in range(begin // n_blocks, (end - 1) // n_blocks + 1):
        top, bottom = rows_of(starts, n_rows, n_blocks, matrix, begin, end)
        base, origin = matrix * starts[n_rows], matrix * n_cols
        for row in range(top, bottom):
            place, first, stop = matrix * n_rows + row, starts[row], starts[row + 1]
            if multiplies and are_long and stop >= width(lanes):
                out[place] = total(_row_sums(values, base, source, origin, cols, first, stop, lanes))
            elif multiplies:
                out[place] = 0
                result = out[place]
                for e in range(first, stop):
                    result += values[base + e] * source[origin + cols[e]]
                out[place] = result
            if dots:
                own = other[place]
                for e in range(first, stop):
                    dvalues[base + e] = own * source[origin + cols[e]]
