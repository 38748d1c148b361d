"""Repacking node data so that each node's values for a tile of the batch lie side by side."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..memory import empty
from .launch import Lanes, Reals, kernel, tile_width
from .vectors import CACHE_LINE, limit, line, masked, store, transpose_block, width, zeros

_SPAN = 256  # nodes in a task


@functools.lru_cache(1024)
def best_width(count: int, dtype: torch.dtype) -> int:
    """The vector width that covers `count` values fastest. A tile costs its cache lines, and two more."""
    widths = [w for w in (4, 8, 16, 32, 64) if w <= tile_width(dtype)]
    return min(widths, key=lambda w: (-(-count // w) * (2 + max(1, w * dtype.itemsize // CACHE_LINE)), w))


@kernel
def _repack(
    begin: int, end: int, plain: Reals, tiled: Reals, batch: int, nodes: int, lanes: Lanes, packs: bool
) -> None:
    """Between `(matrices, batch, nodes)` and `(matrices, tiles, nodes, width)`, padded with zeros."""
    size, side = width(lanes), line(lanes)
    n_tiles, n_spans, step = -(-batch // size), -(-nodes // _SPAN), width(side)
    for task in range(begin, end):
        tile, span = divmod(task, n_spans)
        matrix, first = tile // n_tiles, tile % n_tiles * size
        for lane in range(0, size, step):
            samples = max(0, batch - first - lane)
            for node in range(span * _SPAN, min(nodes, (span + 1) * _SPAN), step):
                here, there = (
                    (matrix * batch + first + lane) * nodes + node,
                    (tile * nodes + node) * size + lane,
                )
                if packs:
                    if samples >= step and nodes - node >= step:
                        transpose_block(plain, here, nodes, tiled, there, size, side, side)
                    else:
                        for k in range(min(step, nodes - node)):
                            store(tiled, there + k * size, zeros(side), side)
                        across, down = limit(masked(side), nodes - node), limit(masked(side), samples)
                        transpose_block(plain, here, nodes, tiled, there, size, across, down)
                elif samples >= step and nodes - node >= step:
                    transpose_block(tiled, there, size, plain, here, nodes, side, side)
                else:
                    across, down = limit(masked(side), samples), limit(masked(side), nodes - node)
                    transpose_block(tiled, there, size, plain, here, nodes, across, down)


class Tiling:
    """`(matrices, batch, nodes)` data as tiles of `width` samples."""

    def __init__(self, matrices: int, batch: int, width: int) -> None:
        self.matrices, self.batch, self.width = matrices, batch, width
        self.n_tiles = -(-batch // width)

    def room(self, nodes: int, like: Tensor) -> Tensor:
        return empty((self.matrices * self.n_tiles, nodes, self.width), like)

    def pack(self, plain: Tensor, nodes: int) -> Tensor:
        tiled = self.room(nodes, plain)
        self._copy(plain, tiled, True)
        return tiled

    def unpack(self, tiled: Tensor, plain: Tensor) -> None:
        self._copy(plain, tiled, False)

    def _copy(self, plain: Tensor, tiled: Tensor, packs: bool) -> None:
        tiles, nodes, _ = tiled.shape
        launch = _repack(plain.dtype, self.width, packs=packs)
        launch(
            tiles * -(-nodes // _SPAN), tiled.numel(), plain.data_ptr(), tiled.data_ptr(), self.batch, nodes
        )
