"""Kernels that gather, multiply and scatter a tile of (row, parameter) pairs at a time, and that sort the pairs.

The rows are cut into *blocks*, which stay in cache. A block's pairs are sorted by parameter, into *groups*.
"""

from __future__ import annotations

from typing import Any

from ...simd.launch import Doubles, Indices, Lanes, Reals, Table, inline, kernel
from ...simd.products import ROWS, add_product, row_places, zero_rows
from ...simd.vectors import add, limit, load, masked, prefetch, store, times, width, zeros
from ...simd.widths import cover, tile

#: The most pairs in a tile.
TILE = 64
#: How many terms ahead a source is prefetched. `sources` is padded by as many.
AHEAD = 32
_LONG_PAIR = 3  # from this many terms on, a pair is summed in registers


@kernel
def order_by_row(begin: int, end: int, n_terms: int, rows: Table, places: Table, order: Indices) -> None:
    """`places` arrives with each row's first place, and leaves with its end."""
    for k in range(n_terms):
        place = places[rows[k]]
        order[place], places[rows[k]] = k, place + 1


@kernel
def find_pairs(
    begin: int,
    end: int,
    firsts: Table,  # each block's first term
    n_params: int,
    rows: Table,
    cols: Table,
    params: Table,
    order: Indices,  # the terms by row
    items: Indices,  # gets the terms by block, parameter and row
    groups: Table,  # `(blocks, n_params + 1)`, as zeros
    starts: Indices,  # for each pair, its first term
    targets: Indices,  # and its row
    sources: Indices,  # for each term, its column
    pairs: Indices,  # and its pair
) -> None:
    """Block `b` numbers its pairs from `firsts[b] + b` on, so that it need not wait for the others."""
    for block in range(begin, end):
        own, first, stop = block * (n_params + 1), firsts[block], firsts[block + 1]
        for e in range(first, stop):
            groups[own + 1 + params[order[e]]] += 1
        groups[own] = first
        for param in range(n_params):
            groups[own + param + 1] += groups[own + param]
        for e in range(first, stop):
            group = own + params[order[e]]
            items[groups[group]] = order[e]
            groups[group] += 1
        pair = first + block
        for param in range(n_params):
            last, previous = groups[own + param], -1
            groups[own + param] = pair
            for e in range(first, last):
                row = rows[items[e]]
                starts[pair], targets[pair] = e, row  # kept if the row is new
                pair, previous = pair + (row != previous), row
                sources[e], pairs[e] = cols[items[e]], pair - 1
            first = last
        groups[own + n_params], starts[pair] = pair, stop


@inline
def _add_to(out: Any, place: int, value: Any, lanes: Any) -> None:
    store(out, place, add(value, load(out, place, lanes)), lanes)


# These take each matrix as its memory, its first place there, and the step from row to row.


@inline
def _term(terms: Any, e: int, source: Any, f: int, lanes: Any) -> Any:
    (_, _, sources, coefs, scaled), (nodes, origin, n_in, ragged) = terms, source
    prefetch(nodes, origin + f + sources[e + AHEAD] * n_in, lanes)
    place = origin + f + sources[e] * n_in
    node = load(nodes, place, limit(masked(lanes), n_in - f)) if ragged else load(nodes, place, lanes)
    return times(coefs[e], node) if scaled else node


@inline
def _gather(sums: Any, terms: Any, head: int, count: int, source: Any, lanes: Any) -> None:
    """The sums of `count` pairs, padded to whole vectors."""
    (room, at, pitch), (starts, pairs), n_in = sums, terms[:2], source[2]
    first, stop = starts[head], starts[head + count]
    are_long = stop - first >= _LONG_PAIR * count
    for f in range(0, n_in, width(lanes)):
        for k in range(count):
            total = zeros(lanes)
            if are_long:
                for e in range(starts[head + k], starts[head + k + 1]):
                    total = add(total, _term(terms, e, source, f, lanes))
            store(room, at + k * pitch + f, total, lanes)
        if not are_long:  # a loop over each pair's few terms would be mispredicted
            for e in range(first, stop):
                _add_to(room, at + (pairs[e] - head) * pitch + f, _term(terms, e, source, f, lanes), lanes)


@inline
def _multiply(
    out: Any, targets: Any, head: int, count: int, sums: Any, weights: Any, n_in: int, lanes: Any
) -> None:
    """Add the sums times the weights to the rows `targets[head:]`."""
    (room, at, pitch), (matrices, first, stride) = sums, weights
    for k in range(0, count, ROWS):
        rows = row_places(k * pitch, pitch, count - k)
        products = add_product(zero_rows(lanes), room, rows, at, 1, matrices, first, stride, n_in, lanes)
        for r in range(ROWS):
            if k + r < count:
                _add_to(out[0], out[1] + targets[head + k + r] * out[2], products[r], lanes)


@inline
def _correlate(out: Any, sums: Any, panel_at: int, count: int, n_in: int, lanes: Any) -> None:
    """Add the transposed sums times the panel, which lies in the same memory."""
    room, at, pitch = sums
    for k in range(0, n_in, ROWS):
        rows = row_places(k, 1, n_in - k)
        products = add_product(
            zero_rows(lanes), room, rows, at, pitch, room, panel_at, width(lanes), count, lanes
        )
        for r in range(ROWS):
            if k + r < n_in:
                _add_to(out[0], out[1] + (k + r) * out[2], products[r], lanes)


@kernel
def multiply_tiles(
    begin: int,
    end: int,
    n_tasks: int,  # per matrix
    n_blocks: int,
    blocks: Table,
    groups: Table,
    starts: Indices,
    targets: Indices,
    sources: Indices,
    pairs: Indices,
    coefs: Doubles,
    n_rows: int,
    n_cols: int,
    n_params: int,
    batch: int,
    n_in: int,
    n_out: int,
    stride: int,
    pitch: int,
    source: Reals,
    weights: Reals,  # `(matrices, n_params, n_in, stride)`
    out: Reals,
    other: Reals,
    copies: Reals,  # each task's share of the weights' gradient, laid out as they are
    room: Reals,  # `(tasks, TILE * (pitch + width))`
    multiplies: int,
    dots: int,
    lanes: Lanes,
    scaled: bool,  # there are coefficients
    ragged: bool,  # `n_in` is no multiple of the lanes
) -> None:
    size, tiles, terms = n_in * stride, cover(n_out, lanes), (starts, pairs, sources, coefs, scaled)
    sums_at = begin * TILE * (pitch + width(lanes))
    sums, panel_at = (room, sums_at, pitch), sums_at + TILE * pitch
    for task in range(begin, end):
        matrix, share = divmod(task, n_tasks)
        for k in range(task * n_params * size, (task + 1) * n_params * size if dots else 0):
            copies[k] = 0
        for unit in range(share * batch * n_blocks // n_tasks, (share + 1) * batch * n_blocks // n_tasks):
            sample, block = matrix * batch + unit // n_blocks, unit % n_blocks
            origin, base = sample * n_cols * n_in, sample * n_rows * n_out
            for k in range(
                base + blocks[block] * n_out, base + blocks[block + 1] * n_out if multiplies else 0
            ):
                out[k] = 0
            for param in range(n_params):
                group = block * (n_params + 1) + param
                for head in range(groups[group], groups[group + 1], TILE):
                    count = min(TILE, groups[group + 1] - head)
                    _gather(sums, terms, head, count, (source, origin, n_in, ragged), lanes)
                    for t in range(tiles[0]):
                        f, part = tile(tiles, t, lanes)
                        if multiplies:
                            matrices = weights, (matrix * n_params + param) * size + f, stride
                            _multiply(
                                (out, base + f, n_out), targets, head, count, sums, matrices, n_in, part
                            )
                        if dots:
                            for k in range(count):
                                node = load(other, base + targets[head + k] * n_out + f, part)
                                store(room, panel_at + k * width(lanes), node, lanes)
                            own = copies, (task * n_params + param) * size + f, stride
                            _correlate(own, sums, panel_at, count, n_in, part)
