"""The arithmetic of one small front on a CPU, within the cache.

The front lies at `t`, with its rows `stride` apart, and has `own` pivots among `size` rows. The pivots' rows are
followed by those of the identity: [A, B, I]. Products are made in tiles of 4 rows and one vector, which run over
into padding. The results go to the blocks `left` and `right`, whose rows are `wide` apart, and to `update`, whose
rows are `step` apart.
"""

from __future__ import annotations

import math
from typing import Any

from .....simd.launch import inline
from .....simd.vectors import add, limit, load, masked, store, times, width, zeros
from .pointers import broad_lanes, shifted

_BAND = 32  # rows of an update that are made together


@inline
def _sums(a: Any, down: int, across: int, b: Any, stride: int, count: int, lanes: Any) -> Any:
    """One tile of −a b. The rows of a are `down` apart, and its `count` columns `across`."""
    s0 = s1 = s2 = s3 = zeros(lanes)
    for k in range(count):
        y, at = load(b, k * stride, lanes), k * across
        s0, s1 = add(s0, times(-a[at], y)), add(s1, times(-a[at + down], y))
        s2, s3 = add(s2, times(-a[at + 2 * down], y)), add(s3, times(-a[at + 3 * down], y))
    return s0, s1, s2, s3


@inline
def _put(out: Any, step: int, tile: Any, lanes: Any) -> None:
    store(out, 0, tile[0], lanes)
    store(out, step, tile[1], lanes)
    store(out, 2 * step, tile[2], lanes)
    store(out, 3 * step, tile[3], lanes)


@inline
def _add(out: Any, step: int, tile: Any, rows: int, lanes: Any) -> None:
    store(out, 0, add(tile[0], load(out, 0, lanes)), lanes)
    if rows > 1:
        store(out, step, add(tile[1], load(out, step, lanes)), lanes)
    if rows > 2:
        store(out, 2 * step, add(tile[2], load(out, 2 * step, lanes)), lanes)
    if rows > 3:
        store(out, 3 * step, add(tile[3], load(out, 3 * step, lanes)), lanes)


@inline
def _finish_row(t: Any, stride: int, top: int, i: int, j: int, scale: float, lanes: Any) -> None:
    """One vector of row i, from which the rows before `top` have been taken already."""
    y = load(t, i * stride + j, lanes)
    for k in range(top, i):
        y = add(y, times(-t[k * stride + i], load(t, k * stride + j, lanes)))
    store(t, i * stride + j, times(scale, y), lanes)


@inline
def _factor_pivots(t: Any, stride: int, own: int, roots: Any, scales: Any, lanes: Any) -> None:
    """A becomes Lᵀ, in whole vectors. A pivot that is not positive leaves a root that is not."""
    w = width(lanes)
    for top in range(0, own, 4):
        first = top - top % w
        for j in range(first, own if top else 0, w):
            tile = _sums(shifted(t, top), 1, stride, shifted(t, j), stride, top, lanes)
            _add(shifted(t, top * stride + j), stride, tile, 4, lanes)
        for i in range(top, min(top + 4, own)):
            pivot = t[i * stride + i]
            for k in range(top, i):
                pivot -= t[k * stride + i] * t[k * stride + i]
            roots[i] = math.sqrt(pivot)
            scales[i] = 1 / roots[i]
            for j in range(first, own, w):
                _finish_row(t, stride, top, i, j, scales[i], lanes)


@inline
def _divide_strip(front: Any, scales: Any, j: int, lanes: Any) -> int:
    """L⁻¹ times the strip of [B, I] that starts at column j. Like the next two, it returns the next strip's."""
    t, stride, own, size = front
    first = max(0, j - size) // 4 * 4  # above that it is zero
    rows = shifted(t, first * stride)
    for top in range(first, own, 4):
        tile = _sums(shifted(rows, top), 1, stride, shifted(rows, j), stride, top - first, lanes)
        _add(shifted(t, top * stride + j), stride, tile, 4, lanes)
        for i in range(top, min(top + 4, own)):
            _finish_row(t, stride, top, i, j, scales[i], lanes)
    return j + width(lanes)


@inline
def _solve_strip(front: Any, right: Any, wide: int, j: int, lanes: Any) -> int:
    """A strip of −A⁻¹ B, from L⁻¹ and L⁻¹ B."""
    t, stride, own, size = front
    part = limit(masked(lanes), size - j)
    for top in range(0, own, 4):
        rows, out = shifted(t, top * stride), shifted(right, top * wide + j)
        tile = _sums(shifted(rows, size + top), 1, stride, shifted(rows, j), stride, own - top, lanes)
        for i in range(4):
            if top + i < own:
                store(out, i * wide, tile[i], part)
    return j + width(lanes)


@inline
def _update_strip(front: Any, update: Any, step: int, low: int, high: int, j: int, lanes: Any) -> int:
    """A strip of −Bᵀ A⁻¹ B, in the rows from `low` to `high` that reach the upper triangle."""
    t, stride, own, _ = front
    for i in range(low, min(high, j + width(lanes)), 4):
        tile = _sums(shifted(t, own + i), 1, stride, shifted(t, own + j), stride, own, lanes)
        _put(shifted(update, i * step + j), step, tile, lanes)
    return j + width(lanes)


@inline
def cholesky(front: Any, diagonal: Any, spare: Any, results: Any, lanes: Any) -> None:
    """For a real front of which only the pivots' rows are there. It stores the upper triangle of −Bᵀ A⁻¹ B.

    Strips of columns stay in the cache while they are worked on. They are `broad` where that many columns are left.
    """
    (t, stride, own, size), (_, right, wide, update, step), broad = front, results, broad_lanes(lanes)
    ring, most = size - own, width(broad)
    _factor_pivots(t, stride, own, diagonal, spare, lanes)
    j = -(-own // width(lanes)) * width(lanes)
    while j < size + own:
        is_broad = j + most <= size + own
        j = _divide_strip(front, spare, j, broad) if is_broad else _divide_strip(front, spare, j, lanes)
    for i in range(own):
        for k in range(own):
            right[i * wide + k] = t[k * stride + size + i]
    j = own
    while j < size:
        is_broad = j + most <= size
        j = (
            _solve_strip(front, right, wide, j, broad)
            if is_broad
            else _solve_strip(front, right, wide, j, lanes)
        )
    for low in range(0, ring, _BAND):
        j, high = low, min(low + _BAND, ring)
        while j < ring:
            if high <= j <= ring - most:
                j = _update_strip(front, update, step, low, high, j, broad)
            else:
                j = _update_strip(front, update, step, low, high, j, lanes)


@inline
def _magnitude(z: Any) -> float:
    return abs(z.real) + abs(z.imag)


@inline
def _pivot(t: Any, stride: int, own: int, size: int, diagonal: Any, sizes: Any) -> None:
    """Exchange the pivots' rows, each judged at its own scale, and leave L and U in A, with U's diagonal inverted."""
    for i in range(own):
        total = 0.0
        for j in range(size):
            total += _magnitude(t[i * stride + j])
        sizes[i] = total
    for k in range(own):
        best, largest = k, 0.0
        for i in range(k, own):
            share = _magnitude(t[i * stride + k]) / sizes[i].real
            if share > largest:
                best, largest = i, share
        row, other = shifted(t, k * stride), shifted(t, best * stride)
        diagonal[k], sizes[best] = other[k] if best == k else -other[k], sizes[k]
        for j in range(0 if best == k else size + own):
            row[j], other[j] = other[j], row[j]
        scale = 1 / _magnitude(row[k])  # Numba's complex division would raise at zero
        unit = row[k].conjugate() * scale
        row[k] = unit * (scale / (unit.real * unit.real + unit.imag * unit.imag))
        for i in range(k + 1, own):
            other = shifted(t, i * stride)
            other[k] = factor = other[k] * row[k]
            for j in range(k + 1, own if factor != 0 else 0):
                other[j] -= factor * row[j]


@inline
def lu(front: Any, diagonal: Any, spare: Any, results: Any, lanes: Any) -> None:
    """For a whole front [[A, B, I], [C, D, 0]]. It stores D − C A⁻¹ B."""
    (t, stride, own, size), (left, right, wide, update, step), w = front, results, width(lanes)
    _pivot(t, stride, own, size, diagonal, spare)
    # Each strip of columns goes down through L, up through U, and then into the rows below.
    for j in range(own, size + own, w):
        x = shifted(t, j)
        for top in range(0, own, 4):
            tile = _sums(shifted(t, top * stride), stride, 1, x, stride, top, lanes)
            _add(shifted(x, top * stride), stride, tile, own - top, lanes)
            for i in range(top + 1, min(top + 4, own)):
                y = load(x, i * stride, lanes)
                for k in range(top, i):
                    y = add(y, times(-t[i * stride + k], load(x, k * stride, lanes)))
                store(x, i * stride, y, lanes)
        for stop in range(own, 0, -4):
            top = max(0, stop - 4)
            known = shifted(x, stop * stride)
            tile = _sums(shifted(t, top * stride + stop), stride, 1, known, stride, own - stop, lanes)
            _add(shifted(x, top * stride), stride, tile, stop - top, lanes)
            for i in range(stop - 1, top - 1, -1):
                y = load(x, i * stride, lanes)
                for k in range(i + 1, stop):
                    y = add(y, times(-t[i * stride + k], load(x, k * stride, lanes)))
                store(x, i * stride, times(t[i * stride + i], y), lanes)
        for top in range(own, size, 4):
            tile = _sums(shifted(t, top * stride), stride, 1, x, stride, own, lanes)
            _add(shifted(x, top * stride), stride, tile, size - top, lanes)
    for i in range(own):
        for j in range(own):
            left[i * wide + j], right[i * wide + j] = i == j, t[i * stride + size + j]
        for j in range(own, size):
            left[i * wide + j], right[i * wide + j] = t[j * stride + size + i], -t[i * stride + j]
    for i in range(size - own):
        for j in range(0, size - own, w):
            store(update, i * step + j, load(t, (own + i) * stride + own + j, lanes), lanes)
