"""Small clouds, or many dimensions, on a CPU: a kernel that scans all pairs, with one query in each lane.

It subtracts before it squares, so a distance in the points' own precision has a small relative error, however far
they are from the origin. Those distances bound the last neighbour's. The few points within that bound, with its
error, are measured again in float64.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros

from ..._util.arrays import Array
from ...simd.launch import Doubles, Lanes, Reals, Table, address, inline, kernel
from ...simd.vectors import add, at_most, load, maximum, minimum, minus, store, times, width, zeros
from ...simd.widths import tile_width
from .clouds import Clouds, Found

_BLOCK = 1024  # points whose distances to a tile are held at a time


@inline
def _measure(
    points: Any, low: int, high: int, dims: int, room: Any, queries: int, block: int, lanes: Any
) -> None:
    """The squared distances of these points from the queries, to `block`. Two at a time hide latency."""
    size = width(lanes)
    for j in range(low, high, 2):
        first, second, other = zeros(lanes), zeros(lanes), min(j + 1, high - 1)
        for axis in range(dims):
            coordinates = load(room, queries + axis * size, lanes)
            a, b = (
                minus(points[j * dims + axis], coordinates),
                minus(points[other * dims + axis], coordinates),
            )
            first, second = add(first, times(a, a)), add(second, times(b, b))
        store(room, block + (j - low) * size, first, lanes)
        store(room, block + (other - low) * size, second, lanes)


@inline
def _tighten(room: Any, block: int, count: int, n_groups: int, least: int, k: int, lanes: Any) -> None:
    """Sort the minimum of each group of distances into the `k + 1` at `least`. As many points lie within the last."""
    size = width(lanes)
    for group in range(min(n_groups, count)):
        value = load(room, block + group * size, lanes)
        for j in range(group + n_groups, count, n_groups):
            value = minimum(value, load(room, block + j * size, lanes))
        for place in range(least, least + (k + 1) * size, size):
            held = load(room, place, lanes)
            store(room, place, minimum(held, value), lanes)
            value = maximum(held, value)


@inline
def _insert(
    points: Any, row: int, j: int, dims: int, squares: Any, at: int, cols: Any, to: int, k: int
) -> None:
    """Put point `j` into a row's list, after those that are as near."""
    square = 0.0
    for axis in range(dims):
        difference = np.float64(points[row * dims + axis]) - np.float64(points[j * dims + axis])
        square += difference * difference
    place = k - 1
    if square < squares[at + place]:
        while place > 0 and square < squares[at + place - 1]:
            squares[at + place], cols[to + place] = squares[at + place - 1], cols[to + place - 1]
            place -= 1
        squares[at + place], cols[to + place] = square, j


@kernel
def _scan(
    begin: int,
    end: int,
    n_parts: int,
    n_tiles: int,
    offsets: Table,
    clouds: Table,
    starts: Table,
    rows: Table,
    points: Reals,
    dims: int,
    k: int,
    n_groups: int,
    limits: Doubles,
    room: Reals,
    squares: Doubles,
    cols: Table,
    lanes: Lanes,
) -> None:
    """`limits` has the first square beyond the radius, and the factor and the summand that cover rounding."""
    size = width(lanes)
    for part in range(begin, end):
        block = part * (_BLOCK + dims + k + 2) * size
        queries, least = block + _BLOCK * size, block + (_BLOCK + dims) * size
        bound = least + (k + 1) * size
        for tile in range(part, n_tiles, n_parts):
            first, height = offsets[tile], offsets[tile + 1] - offsets[tile]
            for lane in range(size):
                row = rows[first + min(lane, height - 1)]
                for axis in range(dims):
                    room[queries + axis * size + lane] = points[row * dims + axis]
            for place in range(least, bound):
                room[place] = limits[0]
            for place in range(height * k):
                squares[part * size * k + place], cols[first * k + place] = limits[0], -1
            stop = starts[clouds[tile] + 1]
            for low in range(starts[clouds[tile]], stop, _BLOCK):
                count = min(_BLOCK, stop - low)
                _measure(points, low, low + count, dims, room, queries, block, lanes)
                _tighten(room, block, count, n_groups, least, k, lanes)
                for lane in range(size):
                    widened = room[bound - size + lane] * limits[1] + limits[2]
                    room[bound + lane] = widened if lane < height else -1
                bounds = load(room, bound, lanes)
                for j in range(count):
                    hits = at_most(load(room, block + j * size, lanes), bounds)
                    while hits:
                        lane = trailing_zeros(hits)
                        hits &= hits - 1
                        row, at = rows[first + lane], (part * size + lane) * k
                        if row != low + j:
                            _insert(points, row, low + j, dims, squares, at, cols, (first + lane) * k, k)


def scan(clouds: Clouds, rows: Array, count: int) -> Found:
    """The `count` nearest of each row, or all that there are."""
    points, kind = clouds.points, torch.finfo(clouds.points.dtype)
    dims, size = points.shape[1], tile_width(points.dtype)
    offsets, numbers = clouds.tiles(rows, size)
    n_parts = min(torch.get_num_threads(), len(numbers))
    limits = np.array([_square_beyond(clouds.radius), (1 + kind.eps) ** (2 * dims + 8), 4 * dims * kind.tiny])
    room, squares = (
        points.new_empty(n_parts, _BLOCK + dims + count + 2, size),
        np.empty((n_parts, size, count)),
    )
    cols = np.empty((len(rows), count), np.int64)
    _scan(points.dtype, size)(
        n_parts,
        int(np.diff(clouds.starts)[numbers].sum()) * size * dims,
        n_parts,
        len(numbers),
        *map(address, (offsets, numbers, clouds.starts, rows)),
        points.data_ptr(),
        dims,
        count,
        3 * count + 3 | 1,  # odd, so that a column of a raster does not fall into one group
        address(limits),
        room.data_ptr(),
        address(squares),
        address(cols),
    )
    return Found(*map(torch.from_numpy, (rows, cols, cols[:, -1] < 0)))


def _square_beyond(radius: float) -> float:
    """The least number whose rounded root exceeds `radius`. So √3 is within a radius of `math.sqrt(3)`."""
    square = max(radius * radius, sys.float_info.min)
    while square < math.inf and math.sqrt(square) <= radius:
        square = math.nextafter(square, math.inf)
    return square
