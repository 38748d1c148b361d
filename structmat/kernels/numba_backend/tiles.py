"""Repacking node data so that each node's values for a tile of the batch lie side by side."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..._util.memory import empty
from ...simd.launch import Lanes, Reals, kernel
from ...simd.shuffles import transpose_block
from ...simd.vectors import limit, masked, register, store, width, zeros
from ..plan import Sizes

_SPAN = 256  # nodes in a task


@kernel
def _repack(
    begin: int,
    end: int,
    plain: Reals,
    tiled: Reals,
    n_tiles: int,
    nodes: int,
    first: int,
    per_group: int,
    total: int,
    lanes: Lanes,
    packs: bool,
) -> None:
    """Between `(total, nodes)` and `(groups, n_tiles, nodes, width)`, which is padded with zeros.

    Each group has `per_group` consecutive samples, and its tiles begin at the `first` of them.
    """
    size, side = width(lanes), register(lanes)
    n_spans, step = -(-nodes // _SPAN), width(side)
    for task in range(begin, end):
        tile, span = divmod(task, n_spans)
        origin = tile // n_tiles * per_group
        for lane in range(0, size, step):
            sample = origin + first + tile % n_tiles * size + lane
            samples = max(0, min(origin + per_group, total) - sample)
            for node in range(span * _SPAN, min(nodes, (span + 1) * _SPAN), step):
                here, there = sample * nodes + node, (tile * nodes + node) * size + lane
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


class Tiling(NamedTuple):
    """How a node's values, from all matrices, the batch and the features, are taken in tiles of `width`."""

    sizes: Sizes
    width: int
    groups: int  # a group is one matrix's values, or a part of them
    per_group: int
    n_tiles: int  # those of a group that are repacked at a time


class Tiles:
    """One tensor of node data, and room for the tiles of one step."""

    def __init__(self, data: Tensor, tiling: Tiling, is_output: bool = False) -> None:
        self.data, self.tiling, sizes = data, tiling, tiling.sizes
        self.total = sizes.matrices * sizes.batch * sizes.features
        self.nodes = nodes = data.numel() // self.total
        if sizes.features > 1:
            data = empty((*sizes, nodes), data) if is_output else sizes.view(data).mT.contiguous()
        self.nodes_last, self.launch = data, _repack(data.dtype, tiling.width, packs=not is_output)
        self.room = empty((tiling.groups * tiling.n_tiles, nodes, tiling.width), data)

    def copy(self, first: int, n_tiles: int) -> None:
        """From each group's `first` value on: an input into the room, or an output out of it."""
        (_, size, groups, per_group, _), nodes = self.tiling, self.nodes
        self.launch(
            groups * n_tiles * -(-nodes // _SPAN),
            groups * n_tiles * nodes * size,
            self.nodes_last.data_ptr(),
            self.room.data_ptr(),
            n_tiles,
            nodes,
            first,
            per_group,
            self.total,
        )

    def finish(self) -> None:
        """After an output's last values."""
        if self.nodes_last is not self.data:
            self.tiling.sizes.view(self.data).copy_(self.nodes_last.mT)
