"""Numba kernels over sparse triangular factors, which are stored by columns."""

from __future__ import annotations

from typing import Any

from ....simd.launch import Indices, Lanes, Reals, Table, inline, kernel
from ....simd.vectors import (
    add,
    limit,
    load,
    masked,
    prefetch,
    single,
    store,
    times,
    width,
    zeros,
)

# Four columns that end in the same rows, as those of a supernode do, make a block. Substitution then reads
# each of those rows' indices and unknowns once for all four.
BLOCK = 4
# A factor is read in pieces, and backwards too, which hides it from the CPU's own prefetcher.
AHEAD = 1024


@kernel
def find_blocks(
    begin: int, end: int, n: int, starts: Table, rows: Indices, values: Reals, lower: int, blocks: Table
) -> None:
    """Remove the diagonal in place, and set `blocks` to 1 at each block's first column and −1 at its last."""
    kept, first = 0, 0
    for j in range(n):
        for e in range(first, starts[j + 1]):
            if rows[e] != j:
                rows[kept], values[kept] = rows[e], values[e]
                kept += 1
        first, starts[j + 1] = starts[j + 1], kept
    j = 0
    while lower and j + BLOCK <= n:
        stop = starts[j + BLOCK]
        shared = stop - starts[j + BLOCK - 1]
        for c in range(j, j + BLOCK - 1):
            if starts[c + 1] - starts[c] < shared:
                shared = 0
            for k in range(1, shared + 1):
                if rows[starts[c + 1] - k] != rows[stop - k]:
                    shared = 0
                    break
        if shared:
            blocks[j], blocks[j + BLOCK - 1] = 1, -1
        j += BLOCK if shared else 1


@inline
def _fetch(first: int, stop: int, rows: Any, values: Any, lanes: Any) -> int:
    """Prefetch these entries, which may lie outside the arrays. Returns where it stopped."""
    while first < stop:
        prefetch(rows, first, single(lanes))
        prefetch(values, first, single(lanes))
        prefetch(values, first + 8, single(lanes))
        first += 16
    return first


@inline
def _push(j: int, first: int, stop: int, rows: Any, values: Any, x: Any, at: int, lanes: Any) -> Any:
    """Subtract unknown j, times some entries of its column, from their rows. Returns that unknown."""
    own = load(x, at + j * width(lanes), lanes)
    for e in range(first, stop):
        place = at + rows[e] * width(lanes)
        store(x, place, add(load(x, place, lanes), times(-values[e], own)), lanes)
    return own


@inline
def _pull(
    j: int, total: Any, first: int, stop: int, rows: Any, values: Any, x: Any, at: int, lanes: Any
) -> None:
    """The transpose of `_push`. `total` is what the column's other entries gave."""
    for e in range(first, stop):
        total = add(total, times(values[e], load(x, at + rows[e] * width(lanes), lanes)))
    place = at + j * width(lanes)
    store(x, place, add(load(x, place, lanes), times(-1.0, total)), lanes)


@inline
def _push_block(j: int, starts: Any, rows: Any, values: Any, x: Any, at: int, lanes: Any) -> None:
    e3, shared = starts[j + 3], starts[j + 4] - starts[j + 3]
    e0, e1, e2 = starts[j + 1] - shared, starts[j + 2] - shared, e3 - shared
    x0 = times(-1.0, _push(j, starts[j], e0, rows, values, x, at, lanes))
    x1 = times(-1.0, _push(j + 1, starts[j + 1], e1, rows, values, x, at, lanes))
    x2 = times(-1.0, _push(j + 2, starts[j + 2], e2, rows, values, x, at, lanes))
    x3 = times(-1.0, load(x, at + (j + 3) * width(lanes), lanes))
    for k in range(shared):
        place = at + rows[e3 + k] * width(lanes)
        y = add(add(load(x, place, lanes), times(values[e0 + k], x0)), times(values[e1 + k], x1))
        store(x, place, add(add(y, times(values[e2 + k], x2)), times(values[e3 + k], x3)), lanes)


@inline
def _pull_block(j: int, starts: Any, rows: Any, values: Any, x: Any, at: int, lanes: Any) -> None:
    e3, shared = starts[j + 3], starts[j + 4] - starts[j + 3]
    e0, e1, e2 = starts[j + 1] - shared, starts[j + 2] - shared, e3 - shared
    s0 = s1 = s2 = s3 = zeros(lanes)
    for k in range(shared):
        y = load(x, at + rows[e3 + k] * width(lanes), lanes)
        s0, s1 = add(s0, times(values[e0 + k], y)), add(s1, times(values[e1 + k], y))
        s2, s3 = add(s2, times(values[e2 + k], y)), add(s3, times(values[e3 + k], y))
    _pull(j + 3, s3, e3, e3, rows, values, x, at, lanes)
    _pull(j + 2, s2, starts[j + 2], e2, rows, values, x, at, lanes)
    _pull(j + 1, s1, starts[j + 1], e1, rows, values, x, at, lanes)
    _pull(j, s0, starts[j], e0, rows, values, x, at, lanes)


@kernel
def substitute(
    begin: int,
    end: int,
    n: int,
    count: int,
    b: Reals,
    out: Reals,
    work: Reals,
    reciprocals: Reals,
    sources: Table,
    targets: Table,
    starts: Table,
    rows: Indices,
    values: Reals,
    blocks: Table,
    upper_starts: Table,
    upper_rows: Indices,
    upper_values: Reals,
    from_lower: int,
    to_lower: int,
    lanes: Lanes,
) -> None:
    """Permute, sweep down, divide by the pivots, sweep up and permute, for `count` right-hand sides.

    The way down uses L if `from_lower`, and else Uᵀ. The way up uses Lᵀ if `to_lower`, and else U. A task
    takes as many right-hand sides as there are lanes, so each entry of a factor is read once for all.
    """
    size = width(lanes)
    at = begin * n * size
    for tile in range(begin, end):
        first = tile * size
        part = limit(masked(lanes), count - first)
        for j in range(n):
            store(work, at + j * size, load(b, sources[j] * count + first, part), lanes)
        j = fetched = 0
        while j < n:
            fetched = _fetch(fetched, starts[j] + AHEAD, rows, values, lanes)
            if not from_lower:
                _pull(
                    j,
                    zeros(lanes),
                    upper_starts[j],
                    upper_starts[j + 1],
                    upper_rows,
                    upper_values,
                    work,
                    at,
                    lanes,
                )
            elif blocks[j]:
                _push_block(j, starts, rows, values, work, at, lanes)
                j += BLOCK - 1
            else:
                _push(j, starts[j], starts[j + 1], rows, values, work, at, lanes)
            j += 1
        for j in range(n):
            store(work, at + j * size, times(reciprocals[j], load(work, at + j * size, lanes)), lanes)
        j, fetched = n - 1, starts[n]
        while j >= 0:
            while fetched > starts[j] - AHEAD:
                fetched -= 16
                _fetch(fetched, fetched + 16, rows, values, lanes)
            if not to_lower:
                _push(j, upper_starts[j], upper_starts[j + 1], upper_rows, upper_values, work, at, lanes)
            elif blocks[j]:
                j -= BLOCK - 1
                _pull_block(j, starts, rows, values, work, at, lanes)
            else:
                _pull(j, zeros(lanes), starts[j], starts[j + 1], rows, values, work, at, lanes)
            j -= 1
        for j in range(n):
            store(out, targets[j] * count + first, load(work, at + j * size, lanes), part)
