"""Counting sorts, for keys that are known to lie in a range not much longer than their list."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._util.arrays import Array, index_type
from .launch import Indices, Table, address, inline, kernel


@inline
def find_places(keys: Any, count: int, size: int, places: Any, first: int) -> None:
    """`places[first + key]` becomes the number of lower keys, for each key below `size`."""
    for key in range(size):
        places[first + key] = 0
    for k in range(count):
        places[first + keys[k]] += 1
    total = 0
    for key in range(first, first + size):
        places[key], total = total, total + places[key]


@inline
def next_place(places: Any, at: int) -> int:
    places[at] += 1
    return places[at] - 1


@kernel
def _number_pairs(
    begin: int,
    end: int,
    count: int,
    n_major: int,
    n_minor: int,
    major: Table,
    minor: Table,
    room: Indices,
    groups: Table,
    pairs: Table,
) -> None:
    """`room` has two orders of the items, and then places. Its first value ends as the number of groups."""
    by_both, places = count, 2 * count
    find_places(minor, count, n_minor, room, places)
    for k in range(count):
        room[next_place(room, places + minor[k])] = k
    find_places(major, count, n_major, room, places)
    for e in range(count):
        room[by_both + next_place(room, places + major[room[e]])] = room[e]
    group = a = b = -1
    for e in range(count):
        k = room[by_both + e]
        group += (major[k] != a) | (minor[k] != b)
        a, b = major[k], minor[k]
        groups[k], pairs[group], pairs[count + group], pairs[2 * count + group] = group, a, b, group
    room[0] = group + 1


def number_pairs(major: Array, minor: Array, sizes: tuple[int, int]) -> tuple[Array, Array]:
    """Number the distinct pairs in sorted order: each item's group, and the groups' two keys and their numbers.

    There is at least one item, and no key is checked against its size.
    """
    count, kind = len(major), index_type(len(major))
    keys = np.ascontiguousarray(major, np.int64), np.ascontiguousarray(minor, np.int64)
    room, groups = np.empty(2 * count + max(sizes), kind), np.empty(count, np.int64)
    pairs = np.empty((3, count), np.int64)
    _number_pairs(torch.float32, wide=kind is np.int64)(
        1, 0, count, *sizes, *map(address, (*keys, room, groups, pairs))
    )
    return groups, pairs[:, : room.item(0)]
