"""How wide a kernel's vectors are, and how they cover a node's features."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .launch import inline
from .registers import CACHE_LINE, REGISTER
from .vectors import limit, width


def tile_width(dtype: torch.dtype) -> int:
    """The lanes that a kernel should hold sums in: four registers' worth, or eight of 128 bits."""
    return max(4 * REGISTER, 128) // dtype.itemsize


@functools.lru_cache(1024)
def padded_width(count: int, dtype: torch.dtype) -> int:
    """The width that covers `count` padded values fastest. A tile costs its cache lines, and two more."""
    widths = [w for w in (4, 8, 16, 32, 64) if w <= tile_width(dtype)]
    return min(widths, key=lambda w: (-(-count // w) * (2 + max(1, w * dtype.itemsize // CACHE_LINE)), w))


@functools.lru_cache(1024)
def lanes_for(features: int, dtype: torch.dtype) -> tuple[int, bool]:
    """The width that covers `features` in few tiles, and whether its last register must be masked.

    Split evenly, as by `cover`, every tile fills all but that register.
    """
    register, usual = REGISTER // dtype.itemsize, tile_width(dtype)
    if features <= register:
        size = max(16 // dtype.itemsize, 1 << (features - 1).bit_length())
    elif features % usual == 0:
        size = usual
    else:
        tiles = -(-features // max(usual, 6 * register))
        size = register * -(-features // (tiles * register))
    return size, features % size != 0


@inline
def cover(features: int, lanes: Any) -> tuple[int, int, int]:
    """For lanes from `lanes_for`: the number of tiles, their size, and how many take one more feature."""
    count = (features + width(lanes) - 1) // width(lanes)
    return count, features // count, features % count


@inline
def tile(tiles: Any, k: int, lanes: Any) -> Any:
    """The first feature and the active lanes of a cover's tile `k`."""
    _, size, longer = tiles
    return k * size + min(k, longer), limit(lanes, size + (k < longer))


def short_width(dtype: torch.dtype) -> int:
    """One register's lanes, but at most eight, for work that grows with their square or has a table per mask."""
    return min(8, REGISTER // dtype.itemsize)
