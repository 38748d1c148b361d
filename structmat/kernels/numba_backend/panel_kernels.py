"""Panels times a few vectors. BLAS first rearranges the matrix, which for so few costs as much as the arithmetic."""

from __future__ import annotations

from typing import Any

from ...simd.launch import Lanes, Reals, Table, inline, kernel
from ...simd.products import ROWS, add_product, row_places, zero_rows
from ...simd.shuffles import totals
from ...simd.vectors import (
    SCRATCH_VECTORS,
    add,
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
from .shares import rows_of

# Twelve sums fill the registers: `ROWS` vectors of x, each with this many rows of W or registers of one row.
SIDE = 3
_BAND = 8 * SIDE  # the rows whose sums are totalled together
_DEPTH = 1024  # this many rows of a packed strip stay in a core's cache while the vectors pass over them


@inline
def _three_more(sums: Any, weights: Any, x: Any) -> Any:
    return (
        add(sums[0], times(weights[0], x)),
        add(sums[1], times(weights[1], x)),
        add(sums[2], times(weights[2], x)),
    )


@inline
def _add_dots(sums: Any, values: Any, rows: Any, x: Any, vectors: Any, k: int, lanes: Any) -> Any:
    weights = (
        load(values, rows[0] + k, lanes),
        load(values, rows[1] + k, lanes),
        load(values, rows[2] + k, lanes),
    )
    return (
        _three_more(sums[0], weights, load(x, vectors[0] + k, lanes)),
        _three_more(sums[1], weights, load(x, vectors[1] + k, lanes)),
        _three_more(sums[2], weights, load(x, vectors[2] + k, lanes)),
        _three_more(sums[3], weights, load(x, vectors[3] + k, lanes)),
    )


@inline
def _keep(pending: Any, place: int, sums: Any, lanes: Any) -> None:
    store(pending, place * width(lanes), sums[0], lanes)
    store(pending, (place + 1) * width(lanes), sums[1], lanes)
    store(pending, (place + 2) * width(lanes), sums[2], lanes)


@inline
def _band_of_dots(
    pending: Any, values: Any, first: int, height: int, length: int, x: Any, vectors: Any, lanes: Any
) -> None:
    """`pending[v * _BAND + r]` becomes the product of vector `v` and the row at `first + r * length`."""
    size, three = width(lanes), (zeros(lanes), zeros(lanes), zeros(lanes))
    for r in range(0, height, SIDE):
        rows, sums = row_places(first + r * length, length, height - r), (three, three, three, three)
        whole = length - length % size
        for k in range(0, whole, size):
            sums = _add_dots(sums, values, rows, x, vectors, k, lanes)
        if whole < length:
            sums = _add_dots(sums, values, rows, x, vectors, whole, limit(masked(lanes), length - whole))
        _keep(pending, r, sums[0], lanes)
        _keep(pending, r + _BAND, sums[1], lanes)
        _keep(pending, r + 2 * _BAND, sums[2], lanes)
        _keep(pending, r + 3 * _BAND, sums[3], lanes)
    for k in range(0, ROWS * _BAND, size):
        store(pending, k, totals(pending, k * size, lanes), lanes)


@inline
def _along_rows(
    values: Any, first: int, height: int, length: int, x: Any, of_x: Any, out: Any, of_out: Any, lanes: Any
) -> None:
    """`out[v, r] = Σ panel[r, c] · x[v, c]`. `of_x` and `of_out` are each a first place, a stride and a count."""
    pending, count = scratch(register(lanes)), of_x[2]
    for top in range(0, height, _BAND):
        rows = min(_BAND, height - top)
        for v in range(0, count, ROWS):
            vectors = row_places(of_x[0] + v * of_x[1], of_x[1], count - v)
            _band_of_dots(pending, values, first + top * length, rows, length, x, vectors, register(lanes))
            for k in range(min(ROWS, count - v)):
                for r in range(rows):
                    out[of_out[0] + (v + k) * of_out[1] + top + r] = pending[k * _BAND + r]


@inline
def _add_to(out: Any, place: int, sums: Any, lanes: Any) -> None:
    store(out, place, add(load(out, place, lanes), sums), lanes)


@inline
def _add_strip(
    strip: Any, first: int, depth: int, x: Any, of_x: Any, out: Any, of_out: Any, lanes: Any, part: Any
) -> None:
    """`out[v, c] += Σ x[v, r] · strip[r, c]`, for a strip that is one vector wide, and the columns of `part`."""
    count = of_x[2]
    for v in range(0, count, ROWS):
        vectors = row_places(of_x[0] + v * of_x[1], of_x[1], count - v)
        sums = add_product(zero_rows(lanes), x, vectors, 0, 1, strip, first, width(lanes), depth, lanes)
        place = of_out[0] + v * of_out[1]
        _add_to(out, place, sums[0], part)
        if v + 1 < count:
            _add_to(out, place + of_out[1], sums[1], part)
        if v + 2 < count:
            _add_to(out, place + 2 * of_out[1], sums[2], part)
        if v + 3 < count:
            _add_to(out, place + 3 * of_out[1], sums[3], part)


@inline
def _moved(of_data: Any, step: int) -> Any:
    return of_data[0] + step, of_data[1], of_data[2]


@inline
def _down_columns(
    values: Any, first: int, shape: Any, stride: int, x: Any, of_x: Any, out: Any, of_out: Any, lanes: Any
) -> None:
    """`out[v, c] += Σ x[v, r] · panel[r, c]`. A strip is copied first, since rows far apart evict each other."""
    strip, size = scratch(lanes), width(lanes)
    for top in range(0, shape[0], SCRATCH_VECTORS):
        depth = min(SCRATCH_VECTORS, shape[0] - top)
        for col in range(0, shape[1], size):
            part = limit(masked(lanes), shape[1] - col)
            for r in range(depth):
                place = first + (top + r) * stride + col
                prefetch(values, place + 2 * size, lanes)
                store(strip, r * size, load(values, place, part), lanes)
            _add_strip(strip, 0, depth, x, _moved(of_x, top), out, _moved(of_out, col), lanes, part)


@inline
def _down_strips(
    values: Any, first: int, shape: Any, skip: int, x: Any, of_x: Any, out: Any, of_out: Any, lanes: Any
) -> None:
    """The same, for strips that lie one after another. The first `skip` columns of the first are left out."""
    size = width(lanes)
    for top in range(0, shape[0], _DEPTH):
        depth = min(_DEPTH, shape[0] - top)
        for edge in range(0, skip + shape[1], size):
            col = max(edge, skip)
            part = limit(masked(lanes), min(edge + size, skip + shape[1]) - col)
            place = first + edge * shape[0] + top * size + col - edge
            _add_strip(
                values, place, depth, x, _moved(of_x, top), out, _moved(of_out, col - skip), lanes, part
            )


@kernel
def few_vectors(
    begin: int,
    end: int,
    work: Table,  # before each `grain` of outputs
    grain: int,
    n_tasks: int,
    spans: Table,  # each panel's range of inputs, its range of outputs and its first value
    n_panels: int,
    n_values: int,
    n_in: int,
    n_out: int,
    count: int,
    values: Reals,
    x: Reals,
    out: Reals,
    lanes: Lanes,
    transpose: bool,
    packed: bool,  # each panel lies in strips of outputs, cut at multiples of the grain, which is a vector's width
) -> None:
    for matrix in range(begin // n_tasks, (end - 1) // n_tasks + 1):
        start, stop = rows_of(work, -(-n_out // grain), n_tasks, matrix, begin, end)
        start, stop = min(start * grain, n_out), min(stop * grain, n_out)
        here, there = matrix * count * n_in, matrix * count * n_out
        for v in range(count):
            for i in range(start, stop):
                out[there + v * n_out + i] = 0
        for p in range(0, 5 * n_panels, 5):
            depth, left, right = spans[p + 1] - spans[p], spans[p + 2], spans[p + 3]
            first, low, high = matrix * n_values + spans[p + 4], max(left, start), min(right, stop)
            of_x, of_out = (here + spans[p], n_in, count), (there + low, n_out, count)
            if low >= high:
                continue
            if packed:
                first += (low // grain - left // grain) * grain * depth
                _down_strips(values, first, (depth, high - low), low % grain, x, of_x, out, of_out, lanes)
            elif transpose:
                first += low - left
                _down_columns(values, first, (depth, high - low), right - left, x, of_x, out, of_out, lanes)
            else:
                _along_rows(
                    values, first + (low - left) * depth, high - low, depth, x, of_x, out, of_out, lanes
                )
