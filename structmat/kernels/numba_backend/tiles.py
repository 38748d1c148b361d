"""Repacking node data so that each node's values for a tile of the batch lie side by side."""

from __future__ import annotations

from torch import Tensor

from ..._util.memory import empty
from ...simd.launch import Lanes, Reals, kernel
from ...simd.shuffles import transpose_block
from ...simd.vectors import limit, masked, register, store, width, zeros
from ..plan import Sizes

_SPAN = 256  # nodes in a task


@kernel
def _repack(
    begin: int, end: int, plain: Reals, tiled: Reals, batch: int, nodes: int, lanes: Lanes, packs: bool
) -> None:
    """Between `(matrices, batch, nodes)` and `(matrices, tiles, nodes, width)`, padded with zeros."""
    size, side = width(lanes), register(lanes)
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
    """Node data as tiles of `width` values, which are taken from the batch and the features."""

    def __init__(self, sizes: Sizes, width: int) -> None:
        self.sizes, self.count, self.width = sizes, sizes.batch * sizes.features, width
        self.n_tiles = -(-self.count // width)

    def room(self, nodes: int, like: Tensor) -> Tensor:
        return empty((self.sizes.matrices * self.n_tiles, nodes, self.width), like)

    def pack(self, plain: Tensor, nodes: int) -> Tensor:
        if self.width == 1:
            return plain
        tiled = self.room(nodes, plain)
        self._copy(plain if self.sizes.features == 1 else self.sizes.view(plain).mT.contiguous(), tiled, True)
        return tiled

    def unpack(self, tiled: Tensor, plain: Tensor) -> None:
        if self.width == 1:
            plain.copy_(tiled.view(plain.shape))
        elif self.sizes.features == 1:
            self._copy(plain, tiled, False)
        else:
            nodes_last = empty((*self.sizes, tiled.shape[1]), plain)
            self._copy(nodes_last, tiled, False)
            self.sizes.view(plain).copy_(nodes_last.mT)

    def _copy(self, plain: Tensor, tiled: Tensor, packs: bool) -> None:
        tiles, nodes, _ = tiled.shape
        launch = _repack(plain.dtype, self.width, packs=packs)
        launch(
            tiles * -(-nodes // _SPAN), tiled.numel(), plain.data_ptr(), tiled.data_ptr(), self.count, nodes
        )
