"""Sorting and grouping of integer arrays, at the speed that ten million edges need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]
NARROW_INDICES = 2**31
_FEW_RUNS = 4  # NumPy's stable sort just merges sorted runs, such as a graph's edges and then its self-loops


def sort_order(*keys: Array) -> Array:
    """The stable order that sorts by the first key, then the second, and so on."""
    order = None
    for key in reversed(_combined(keys)):
        step = _stable_order(key if order is None else key[order])
        if step is not None:
            order = step if order is None else order[step]
    return np.arange(len(keys[0])) if order is None else order


def _combined(keys: tuple[Array, ...]) -> tuple[Array, ...]:
    """Two integer keys as one, if that leaves room in a word for a position."""
    if len(keys) != 2 or not len(keys[0]) or any(key.dtype != np.int64 for key in keys):
        return keys
    (low, high), (first, last) = ((int(key.min()), int(key.max())) for key in keys)
    if (max(-low, high) + 1) * 2 * (last - first + 1) + max(-first, last) >> 62 - len(keys[0]).bit_length():
        return keys
    return (keys[0] * (last - first + 1) + keys[1],)


def _stable_order(key: Array) -> Array | None:
    """`None` if `key` is sorted already."""
    descents = len(key[1:]) - np.count_nonzero(key[1:] >= key[:-1])
    if not descents:
        return None
    low, bits = key.min(), len(key).bit_length()
    if descents < _FEW_RUNS or key.dtype.kind == "f" or (int(key.max()) - int(low)).bit_length() + bits > 63:
        return np.argsort(key, kind="stable")
    # NumPy's vectorised sort of (key, position) words is several times faster than its stable argsort.
    words = np.subtract(key, low, dtype=np.int64)
    words <<= bits
    words |= np.arange(len(key))
    words.sort()
    words &= (1 << bits) - 1
    return words


def group_starts(*keys: Array) -> Array:
    """True where any of the keys differs from its previous value, and at the first place."""
    starts = np.zeros(len(keys[0]), dtype=bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def number_groups(*keys: Array) -> tuple[Array, Array]:
    """Number the distinct key tuples in sorted order: each item's group, and each group's first item."""
    keys = _combined(keys)
    order = sort_order(*keys)
    starts = group_starts(*(key[order] for key in keys))
    group = np.empty(len(order), dtype=np.int64)
    if starts.all():
        group[order] = np.arange(len(order))
        return group, order
    group[order] = starts.cumsum() - 1
    return group, order[starts]


def count_pairs(rows: Array, cols: Array, shape: tuple[int, int]) -> int:
    """How many distinct entries these are, in a matrix with fewer than 2⁶³."""
    keys = (cols * shape[0] + rows).astype(index_type(shape[0] * shape[1]), copy=False)
    if not np.count_nonzero(keys[1:] <= keys[:-1]):  # PyG's order
        return len(keys)
    keys.sort()
    return len(keys) - int(np.count_nonzero(keys[1:] == keys[:-1]))


def offsets_of(counts: Array) -> Array:
    """`[0, counts[0], counts[0] + counts[1], ...]`."""
    offsets = np.zeros(len(counts) + 1, dtype=np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def ragged_range(counts: Array) -> tuple[Array, Array]:
    """All pairs `(i, j)` with `j < counts[i]`, in order."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - offsets_of(counts)[owner]


def find_pairs(rows: Array, cols: Array, wanted_rows: Array, wanted_cols: Array) -> Array:
    """For each wanted pair, its first position in `(rows, cols)`, or -1."""
    group, first = number_groups(np.concatenate([rows, wanted_rows]), np.concatenate([cols, wanted_cols]))
    found = first[group[len(rows) :]]
    return np.where(found < len(rows), found, -1)


def to_tensor(array: Array, device: Any = "cpu", dtype: torch.dtype | None = None) -> torch.Tensor:
    """A contiguous copy that shares no memory with `array`."""
    return torch.from_numpy(np.array(array, order="C")).to(device=device, dtype=dtype)


def index_type(*sizes: int) -> type[np.signedinteger]:
    return np.int32 if max(sizes) < NARROW_INDICES else np.int64


def within_ranges(
    starts: Array, lengths: Array | int, points: Array, allow: Callable[[float], None] | None = None
) -> tuple[Array, Array]:
    """All `(i, j)` with `points[j]` in range `i`, for ascending points. `allow` is first told how many there are."""
    first = np.searchsorted(points, starts)
    counts = np.searchsorted(points, starts + lengths) - first
    if allow is not None:
        allow(float(counts.sum(dtype=np.float64)))
    i, k = ragged_range(counts)
    return i, first[i] + k


def pairs_in_ranges(
    starts: Array, lengths: Array | int, points: Array, allow: Callable[[float], None] | None = None
) -> tuple[Array, Array]:
    """As `within_ranges`, for points in any order."""
    order = sort_order(points)
    i, j = within_ranges(starts, lengths, points[order], allow)
    return i, order[j]


def overlapping_ranges(
    a: Array, a_stops: Array, b: Array, b_stops: Array, allow: Callable[[float], None] | None = None
) -> tuple[Array, Array]:
    """All pairs of ranges that overlap: one of the two starts within the other."""
    i, j = pairs_in_ranges(a, a_stops - a, b, allow)
    j_, i_ = pairs_in_ranges(b + 1, b_stops - b - 1, a, allow)
    return np.concatenate([i, i_]), np.concatenate([j, j_])
