"""Kernels for compressed rows.

Each walks the rows once. With `multiplies` it writes `out[row] = Σ values[e] · source[cols[e]]`, and with
`dots` it writes `dvalues[e] = other[row] · source[cols[e]]`. Over the transposed rows, the two together
are a whole backward pass for one gather of g.
"""

from __future__ import annotations

from typing import Any

from ...simd.launch import Indices, Lanes, Reals, Table, inline, kernel
from ...simd.shuffles import totals
from ...simd.vectors import (
    SCRATCH_VECTORS,
    add,
    folded_dot,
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
from ...simd.widths import cover, tile

#: How many entries ahead a node's features are prefetched. `cols` is padded by as many.
AHEAD = 12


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


@kernel
def rows_by_vector(
    begin: int,
    end: int,
    blocks: Table,
    n_blocks: int,
    starts: Table,
    cols: Indices,
    n_rows: int,
    n_cols: int,
    values: Reals,
    source: Reals,
    out: Reals,
    other: Reals,
    dvalues: Reals,
    params: Indices,  # if `indirect`: each entry's place in `values`
    n_values: int,
    batch: int,
    features: int,
    source_sample: int,  # the strides of the two inputs
    source_node: int,
    other_sample: int,
    other_node: int,
    far: int,
    continues: int,  # `dvalues` holds the sums of earlier samples
    lanes: Lanes,
    multiplies: bool,
    dots: bool,
    indirect: bool,
) -> None:
    side, pending, tiles = register(lanes), scratch(lanes), cover(features, lanes)
    for matrix in range(begin // n_blocks, (end - 1) // n_blocks + 1):
        top, bottom = (
            blocks[max(begin - matrix * n_blocks, 0)],
            blocks[min(end - matrix * n_blocks, n_blocks)],
        )
        base = matrix * starts[n_rows]
        # A tile of the source stays in cache while all of this thread's rows pass over it.
        for sample in range(matrix * batch, (matrix + 1) * batch):
            for k in range(tiles[0]):
                (f, part), adds = tile(tiles, k, lanes), continues != 0 or sample > matrix * batch or k > 0
                origin, flushed = sample * source_sample + f, starts[top]
                for row in range(top, bottom):
                    place = (sample * n_rows + row) * features + f
                    sums, own = (
                        zeros(lanes),
                        load(other, sample * other_sample + row * other_node + f, part)
                        if dots
                        else zeros(lanes),
                    )
                    first, stop = starts[row], starts[row + 1]
                    while True:
                        pause = min(stop, flushed + SCRATCH_VECTORS) if dots else stop
                        for e in range(first, pause):
                            if far:
                                prefetch(source, origin + cols[e + AHEAD] * source_node, lanes)
                            node = load(source, origin + cols[e] * source_node, part)
                            if multiplies:
                                at = matrix * n_values + params[e] if indirect else base + e
                                sums = add(sums, times(values[at], node))
                            if dots:
                                store(pending, (e - flushed) * width(side), folded_dot(own, node), side)
                        if pause == stop:
                            break
                        _flush(pending, SCRATCH_VECTORS, dvalues, base + flushed, adds, side)
                        first = flushed = pause
                    if multiplies:
                        store(out, place, sums, part)
                if dots:
                    _flush(pending, starts[bottom] - flushed, dvalues, base + flushed, adds, side)


@kernel
def rows_spreading(
    begin: int,
    end: int,
    chunks: Table,
    n_chunks: int,
    starts: Table,
    cols: Indices,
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
    side, pending, size = register(lanes), scratch(lanes), width(lanes)
    for task in range(begin, end):
        matrix, chunk = divmod(task, n_chunks)
        base, origin, copy = matrix * starts[n_rows], matrix * n_cols * size, task * n_cols * size
        for col in range(n_cols):
            store(copies, copy + col * size, zeros(lanes), lanes)
        for row in range(chunks[chunk], chunks[chunk + 1]):
            own = load(g, (matrix * n_rows + row) * size, lanes)
            for first in range(starts[row], starts[row + 1], SCRATCH_VECTORS):
                count = min(SCRATCH_VECTORS, starts[row + 1] - first)
                for k in range(count):
                    place, term = cols[first + k] * size, times(values[base + first + k], own)
                    store(pending, k * width(side), folded_dot(own, load(x, origin + place, lanes)), side)
                    store(copies, copy + place, add(load(copies, copy + place, lanes), term), lanes)
                _flush(pending, count, dvalues, base + first, False, side)


@kernel
def rows_by_scalar(
    begin: int,
    end: int,
    blocks: Table,
    n_blocks: int,
    starts: Table,
    cols: Indices,
    n_rows: int,
    n_cols: int,
    values: Reals,
    source: Reals,
    out: Reals,
    other: Reals,
    dvalues: Reals,
    multiplies: bool,
    dots: bool,
) -> None:
    """One value a node."""
    for task in range(begin, end):
        matrix, block = divmod(task, n_blocks)
        base, origin = matrix * starts[n_rows], matrix * n_cols
        for row in range(blocks[block], blocks[block + 1]):
            place = matrix * n_rows + row
            if multiplies:
                out[place] = 0
                result = out[place]
                for e in range(starts[row], starts[row + 1]):
                    result += values[base + e] * source[origin + cols[e]]
                out[place] = result
            if dots:
                own = other[place]
                for e in range(starts[row], starts[row + 1]):
                    dvalues[base + e] = own * source[origin + cols[e]]
