"""Numba kernels over sparse triangular factors, which are stored by columns."""

from __future__ import annotations

from typing import Any

from ..kernels.numba_backend.launch import Doubles, Indices, Lanes, Table, inline, kernel
from ..kernels.numba_backend.vectors import add, limit, load, masked, store, times, width, zeros


@inline
def _eliminate(j: int, starts: Any, rows: Any, values: Any, pulls: int, x: Any, at: int, lanes: Any) -> None:
    """One step of substitution with a unit triangle, or, if it `pulls`, with its transpose."""
    size, e, stop = width(lanes), starts[j], starts[j + 1]
    own = load(x, at + j * size, lanes)
    if pulls:
        other = zeros(lanes)  # two sums, so that neither waits for the other's multiply-add
        while e + 1 < stop:
            own = add(own, times(-values[e], load(x, at + rows[e] * size, lanes)))
            other = add(other, times(-values[e + 1], load(x, at + rows[e + 1] * size, lanes)))
            e += 2
        if e < stop:
            own = add(own, times(-values[e], load(x, at + rows[e] * size, lanes)))
        store(x, at + j * size, add(own, other), lanes)
    else:
        for k in range(e, stop):
            place = at + rows[k] * size
            store(x, place, add(load(x, place, lanes), times(-values[k], own)), lanes)


@kernel
def substitute(
    begin: int,
    end: int,
    n: int,
    count: int,
    b: Doubles,
    out: Doubles,
    work: Doubles,
    reciprocals: Doubles,
    sources: Table,
    targets: Table,
    down_starts: Table,
    down_rows: Indices,
    down_values: Doubles,
    down_pulls: int,
    up_starts: Table,
    up_rows: Indices,
    up_values: Doubles,
    up_pulls: int,
    lanes: Lanes,
) -> None:
    """Permute, sweep down, divide by the pivots, sweep up and permute, for `count` right-hand sides.

    A task takes as many of them as there are lanes, so each entry of a factor is read once for all.
    """
    size = width(lanes)
    at = begin * n * size
    for tile in range(begin, end):
        first = tile * size
        part = limit(masked(lanes), count - first)
        for j in range(n):
            store(work, at + j * size, load(b, sources[j] * count + first, part), lanes)
        for j in range(n):
            _eliminate(j, down_starts, down_rows, down_values, down_pulls, work, at, lanes)
        for j in range(n):
            store(work, at + j * size, times(reciprocals[j], load(work, at + j * size, lanes)), lanes)
        for j in range(n - 1, -1, -1):
            _eliminate(j, up_starts, up_rows, up_values, up_pulls, work, at, lanes)
            store(out, targets[j] * count + first, load(work, at + j * size, lanes), part)


@kernel
def fill_in(
    begin: int,
    end: int,
    n: int,
    starts: Table,
    cols: Table,
    parent: Table,
    seen: Table,
    cursor: Table,
    rows: Table,
    writes: int,
) -> None:
    """The pattern of a symmetric matrix's factor: row i has the elimination tree's paths from its entries.

    Each entry of column j advances `cursor[j]`, and is first recorded there if the kernel `writes`.
    """
    for i in range(n):
        parent[i], seen[i] = -1, i
        for e in range(starts[i], starts[i + 1]):
            j = cols[e]
            while j < i and seen[j] != i:
                if parent[j] < 0:
                    parent[j] = i
                if writes:
                    rows[cursor[j]] = i
                cursor[j] += 1
                seen[j] = i
                j = parent[j]


@kernel
def invert_selected(
    begin: int,
    end: int,
    n: int,
    factor_starts: Table,
    factor_rows: Indices,
    factor_values: Doubles,
    reciprocals: Doubles,
    starts: Table,
    rows: Table,
    spread: Doubles,
    column: Doubles,
    below: Doubles,
    diagonal: Doubles,
) -> None:
    """Takahashi's recurrence for Z = (L D Lᵀ)⁻¹: Z[S, j] = −Z[S, S] · L[S, j] on column j's rows S.

    `starts` and `rows` are the result of `fill_in`. `spread` and `below` arrive as zeros.
    """
    for j in range(n - 1, -1, -1):
        top, count = starts[j], starts[j + 1] - starts[j]
        for e in range(factor_starts[j], factor_starts[j + 1]):
            spread[factor_rows[e]] = factor_values[e]
        for p in range(count):
            column[p] = spread[rows[top + p]]
            spread[rows[top + p]] = 0.0
        result = reciprocals[j]
        for p in range(count):
            k, own = rows[top + p], column[p]
            e, total, rest = starts[k], own * diagonal[k], count - p - 1
            if starts[k + 1] - e == rest:  # the same rows, as within a supernode
                for q in range(rest):
                    z = below[e + q]
                    total += z * column[p + 1 + q]
                    below[top + p + 1 + q] -= z * own
            else:
                for q in range(p + 1, count):
                    while rows[e] != rows[top + q]:
                        e += 1
                    total += below[e] * column[q]
                    below[top + q] -= below[e] * own
                    e += 1
            below[top + p] -= total
            result -= below[top + p] * own
        diagonal[j] = result
