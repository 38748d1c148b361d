"""Small clouds, or many dimensions, on a CPU: a kernel that scans all pairs, with one query in each lane.

It subtracts before it squares, so a distance in the points' own precision has a small relative error, however far
they are from the origin. Each point that is, within that error, as near as the last of a list is measured again in
float64, and inserted. A first guess, which is sorted in vectors, leaves few of those and little to move.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros

from ..._util.arrays import Array
from ...simd.launch import Doubles, Indices, Lanes, Reals, Table, address, inline, kernel
from ...simd.vectors import add, at_most, higher, load, lower, minus, store, times, width, with_tag, zeros
from ...simd.widths import tile_width
from .clouds import Clouds, Found

_BLOCK = 1024  # points whose distances to a tile are held at a time; a power of two
_GROUPS_PER_NEIGHBOUR = 4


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
def _guess(room: Any, block: int, count: int, guesses: int, k: int, lanes: Any) -> int:
    """Sort the nearest point of each group to `guesses`, as distances with the point in their last bits.

    It keeps `k + 1`, since one may be the query itself, and returns how many there are.
    """
    size, n_groups = width(lanes), min(_GROUPS_PER_NEIGHBOUR * (k + 1) | 1, count)  # odd, for rasters
    for group in range(n_groups):
        key = with_tag(load(room, block + group * size, lanes), group, _BLOCK - 1)
        for j in range(group + n_groups, count, n_groups):
            key = lower(key, with_tag(load(room, block + j * size, lanes), j, _BLOCK - 1))
        for place in range(min(group, k + 1)):
            held = load(room, guesses + place * size, lanes)
            store(room, guesses + place * size, lower(held, key), lanes)
            key = higher(held, key)
        if group <= k:
            store(room, guesses + group * size, key, lanes)
    return min(n_groups, k + 1)


@inline
def _insert(points: Any, dims: int, row: int, j: int, lists: Any, own: int, k: int) -> None:
    """Put point `j` into list `own`, which is that of `row`, unless it is beyond the last place."""
    squares, nearest, lengths = lists
    square = 0.0
    for axis in range(dims):
        difference = np.float64(points[row * dims + axis]) - np.float64(points[j * dims + axis])
        square += difference * difference
    first, last = own * k, own * k + min(lengths[own], k - 1)
    place = last + 1
    while place > first and square <= squares[place - 1]:
        if square == squares[place - 1] and j > nearest[place - 1]:
            break
        place -= 1
        if place < last:
            squares[place + 1], nearest[place + 1] = squares[place], nearest[place]
    if place <= last:
        squares[place], nearest[place] = square, j
        lengths[own] += 1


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
    limits: Doubles,
    room: Reals,
    room_as_integers: Indices,
    squares: Doubles,
    nearest: Table,
    lengths: Table,
    cols: Table,
    lanes: Lanes,
) -> None:
    """Each part has its own share of `room`, and a list for each lane in `squares`, `nearest` and `lengths`.

    `limits` has the first square beyond the radius, and the factor and the summand that cover rounding.
    """
    size, lists = width(lanes), (squares, nearest, lengths)
    beyond, factor, summand = limits[0], limits[1], limits[2]
    for part in range(begin, end):
        block, mine = part * (_BLOCK + dims + k + 2) * size, part * size
        queries, guesses = block + _BLOCK * size, block + (_BLOCK + dims) * size
        bounds = guesses + (k + 1) * size
        for tile in range(part, n_tiles, n_parts):
            first, height = offsets[tile], offsets[tile + 1] - offsets[tile]
            for lane in range(size):
                row = rows[first + min(lane, height - 1)]
                for axis in range(dims):
                    room[queries + axis * size + lane] = points[row * dims + axis]
                room[bounds + lane], lengths[mine + lane] = -1, 0
            for place in range(mine * k, (mine + height) * k):
                squares[place], nearest[place] = beyond, -1
            stop = starts[clouds[tile] + 1]
            for low in range(starts[clouds[tile]], stop, _BLOCK):
                count = min(_BLOCK, stop - low)
                _measure(points, low, low + count, dims, room, queries, block, lanes)
                n_guesses = _guess(room, block, count, guesses, k, lanes)
                for lane in range(height):
                    row, last = rows[first + lane], (mine + lane + 1) * k - 1
                    if squares[last] == 0:  # full of equal points, which no later one displaces
                        room[bounds + lane] = -1
                        continue
                    for guess in range(n_guesses):
                        j = room_as_integers[guesses + guess * size + lane] & _BLOCK - 1
                        if room[block + j * size + lane] > squares[last] * factor + summand:
                            break
                        room[block + j * size + lane] = np.nan  # so that it is passed over below
                        if low + j != row:
                            _insert(points, dims, row, low + j, lists, mine + lane, k)
                    room[bounds + lane] = squares[last] * factor + summand
                reach = load(room, bounds, lanes)
                for j in range(count):
                    hits = at_most(load(room, block + j * size, lanes), reach)
                    while hits:
                        lane = trailing_zeros(hits)
                        hits ^= 1 << lane
                        if low + j != rows[first + lane]:
                            _insert(points, dims, rows[first + lane], low + j, lists, mine + lane, k)
            for place in range(height * k):
                cols[first * k + place] = nearest[mine * k + place]


def scan(clouds: Clouds, rows: Array, count: int) -> Found:
    """The `count` nearest of each row, or all that there are."""
    points, kind = clouds.points, torch.finfo(clouds.points.dtype)
    dims, size = points.shape[1], tile_width(points.dtype)
    offsets, numbers = clouds.tiles(rows, size)
    n_parts = min(torch.get_num_threads(), len(numbers))
    limits = np.array([_square_beyond(clouds.radius), (1 + kind.eps) ** (2 * dims + 8), 4 * dims * kind.tiny])
    room = points.new_empty(n_parts, _BLOCK + dims + count + 2, size)
    squares, nearest = (np.empty((n_parts, size, count), dtype) for dtype in (np.float64, np.int64))
    lengths, cols = np.empty((n_parts, size), np.int64), np.empty((len(rows), count), np.int64)
    _scan(points.dtype, size, wide=points.itemsize == 8)(
        n_parts,
        int(np.diff(clouds.starts)[numbers].sum()) * size * dims,
        n_parts,
        len(numbers),
        *map(address, (offsets, numbers, clouds.starts, rows)),
        points.data_ptr(),
        dims,
        count,
        address(limits),
        room.data_ptr(),
        room.data_ptr(),
        *map(address, (squares, nearest, lengths, cols)),
    )
    return Found(*map(torch.from_numpy, (rows, cols, cols[:, -1] < 0)))


def _square_beyond(radius: float) -> float:
    """The least number whose rounded root exceeds `radius`. So √3 is within a radius of `math.sqrt(3)`."""
    square = max(radius * radius, sys.float_info.min)
    while square < math.inf and math.sqrt(square) <= radius:
        square = math.nextafter(square, math.inf)
    return square
