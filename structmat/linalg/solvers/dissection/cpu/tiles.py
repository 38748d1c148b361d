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
from .....simd.vectors import add, load, store, times, width, zeros
from .pointers import shifted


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
def _reduce_rows(t: Any, stride: int, own: int, size: int, roots: Any, lanes: Any) -> None:
    """[A, B, I] becomes [Lᵀ, L⁻¹ B, L⁻¹]. A pivot that is not positive leaves a root that is not."""
    w = width(lanes)
    for top in range(0, own, 4):
        first, stop = top - top % w, size + min(top + 4, own)
        for j in range(first, stop if top else 0, w):
            tile = _sums(shifted(t, top), 1, stride, shifted(t, j), stride, top, lanes)
            _add(shifted(t, top * stride + j), stride, tile, 4, lanes)
        for i in range(top, min(top + 4, own)):
            pivot = t[i * stride + i]
            for k in range(top, i):
                pivot -= t[k * stride + i] * t[k * stride + i]
            roots[i] = math.sqrt(pivot)
            scale = 1 / roots[i]
            for j in range(first, stop, w):
                y = load(t, i * stride + j, lanes)
                for k in range(top, i):
                    y = add(y, times(-t[k * stride + i], load(t, k * stride + j, lanes)))
                store(t, i * stride + j, times(scale, y), lanes)


@inline
def cholesky(front: Any, diagonal: Any, spare: Any, results: Any, lanes: Any) -> None:
    """For a real front of which only the pivots' rows are there. It stores the upper triangle of −Bᵀ A⁻¹ B."""
    (t, stride, own, size), (_, right, wide, update, step), w = front, results, width(lanes)
    ring, coupling = size - own, shifted(t, own)
    _reduce_rows(t, stride, own, size, diagonal, lanes)
    for top in range(0, own, 4):
        inverse = shifted(t, top * stride + size + top)
        for j in range(0, ring, w):
            tile = _sums(inverse, 1, stride, shifted(coupling, top * stride + j), stride, own - top, lanes)
            _put(shifted(spare, j), stride, tile, lanes)
        for i in range(top, min(top + 4, own)):
            for j in range(own):
                right[i * wide + j] = t[j * stride + size + i]
            for j in range(ring):
                right[i * wide + own + j] = spare[(i - top) * stride + j]
    for j in range(0, ring, w):
        for i in range(0, min(j + w, ring), 4):
            tile = _sums(shifted(coupling, i), 1, stride, shifted(coupling, j), stride, own, lanes)
            _put(shifted(update, i * step + j), step, tile, lanes)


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
