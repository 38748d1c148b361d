"""Parameters with many terms: the sources of each (row, parameter) pair are summed, and then multiplied in tiles.

A tile holds pairs of one parameter. A backend may have one kernel for all of that. Otherwise the backend's
compressed rows take the sums, and one `bmm` multiplies the tiles.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._util.arrays import Array, number_groups, offsets_of, ragged_range
from ...._util.modes import without_autocast
from ...choice import Workload
from ...plan import ChannelSide, Pair, accumulator
from ...scatter import CHUNK_ELEMENTS, DEVICE_CHUNK_ELEMENTS
from .choice import Method, SideChooser
from .sums import NodeSums

_HEIGHTS = [1 << k for k in range(10)]
_SHORT_TILE = 4  # each parameter and sample costs as much as this many more pairs


def _cost(chooser: SideChooser, workload: Workload) -> float:
    if (rates := workload.rates) is None:
        return 0
    nodes, width = chooser.nodes, workload.width
    n_pairs = min(nodes.n_terms, nodes.shape[0] * nodes.n_params)
    arithmetic = (n_pairs + _SHORT_TILE * nodes.n_params) * chooser.area * rates.blas
    moves = n_pairs * sum(chooser.channels) / 2 * rates.lane * rates.row_term
    return width * (arithmetic + moves) + nodes.n_params * chooser.area * rates.reorder


def _build(chooser: SideChooser) -> ChannelSide:
    nodes = chooser.nodes
    fused = nodes.kernels.channel_tiles(nodes.explicit, nodes.shape, nodes.n_params, chooser.channels[0])
    return fused or TileSide(chooser)


METHOD = Method(_cost, _build)


class Tiles(NamedTuple):
    """Tile `t` is the `height` slots from `t * height` on, and has the parameter `params[t]`."""

    height: int
    params: Array
    slots: Array  # each item's


def in_tiles(params: Array, channels: tuple[int, int]) -> Tiles:
    """For items with these ascending parameters: the tiles in which channels and matrices take the least memory."""
    counts = np.bincount(params)
    height = min(
        _HEIGHTS, key=lambda h: (-(-counts // h)).sum() * (h * sum(channels) + channels[0] * channels[1])
    )
    n_tiles = -(-counts // height)
    slots = height * offsets_of(n_tiles)[params] + ragged_range(counts)[1]
    return Tiles(height, np.repeat(np.arange(len(counts)), n_tiles), slots)


class _Chunk(NamedTuple):
    """Some consecutive tiles."""

    of_sources: NodeSums  # from the columns to the slots
    to_rows: NodeSums  # from the slots
    of_weights: NodeSums  # from the parameters to the tiles


class TileSide(ChannelSide):
    def __init__(self, chooser: SideChooser) -> None:
        nodes, self.channels = chooser.nodes, chooser.channels
        self.kernels, self.shape, self.n_params = nodes.kernels, nodes.shape, nodes.n_params
        self.terms = terms = nodes.explicit.listed()
        self.pair_of, first = number_groups(terms.params, terms.rows)
        self.rows, self.tiles = terms.rows[first], in_tiles(terms.params[first], self.channels)
        self.budget = CHUNK_ELEMENTS.get(self.kernels.device.type, DEVICE_CHUNK_ELEMENTS)
        self.chunks: dict[int, list[_Chunk]] = {}

    def _chunks(self, width: int) -> tuple[list[_Chunk], int]:
        """The chunks, and how many matrices go through them at once. Widths within an octave share their chunks.

        A chunk takes about the memory of the inputs, the outputs and the weights, or else a fixed amount.
        """
        (n_out, n_in), (n_rows, n_cols), n_tiles = self.channels, self.shape, len(self.tiles.params)
        width = 1 << (width - 1).bit_length()
        room = width * (n_rows * n_out + n_cols * n_in) + self.n_params * n_out * n_in
        each = width * self.tiles.height * (n_out + n_in) + n_out * n_in
        step = 1 << min(max(2 * room, self.budget) // each, n_tiles).bit_length()
        if step not in self.chunks:
            self.chunks[step] = [self._chunk(first, step) for first in range(0, n_tiles, step)]
        return self.chunks[step], max(1, self.budget // (min(step, n_tiles) * each))

    def _chunk(self, first: int, count: int) -> _Chunk:
        params, slots = self.tiles.params[first : first + count], self.tiles.slots - first * self.tiles.height
        size = len(params) * self.tiles.height
        inside = (slots >= 0) & (slots < size)
        terms, pairs = self.terms.take(inside[self.pair_of]), self.pair_of[inside[self.pair_of]]
        return _Chunk(
            NodeSums(self.kernels, (size, self.shape[1]), slots[pairs], terms.cols, terms.coefs),
            NodeSums(self.kernels, (self.shape[0], size), self.rows[inside], slots[inside]),
            NodeSums(self.kernels, (len(params), self.n_params), np.arange(len(params)), params),
        )

    def make_tables(self, source: Tensor) -> None:
        self._chunks(source.shape[1])

    def run(self, source: Tensor, product: Pair | None, outer: Pair | None) -> None:
        chunks, count = self._chunks(source.shape[1])
        for first in range(0, len(source), count):
            part = slice(first, first + count)
            pairs = (pair and (pair[0][part], pair[1][part]) for pair in (product, outer))
            self._run(chunks, source[part], *pairs)

    def _run(self, chunks: list[_Chunk], source: Tensor, product: Pair | None, outer: Pair | None) -> None:
        (matrices, width), (n_out, n_in) = source.shape[:2], self.channels
        height, source = self.tiles.height * width, source.transpose(1, 2).contiguous()
        weights = None if product is None else product[0].contiguous()
        other = None if outer is None else outer[0].transpose(1, 2).contiguous()
        total = gradient = None
        with without_autocast(source):
            for chunk in chunks:
                sums = chunk.of_sources(source, 1).view(-1, height, n_in)
                if weights is not None:
                    products = torch.bmm(sums, chunk.of_weights(weights, 1).flatten(0, 1).mT)
                    total = _added(total, chunk.to_rows(products.view(matrices, -1, width, n_out), 1))
                if other is not None:
                    dots = torch.bmm(chunk.to_rows(other, 1, True).view(-1, height, n_out).mT, sums)
                    gradient = _added(
                        gradient, chunk.of_weights(dots.view(matrices, -1, n_out, n_in), 1, True)
                    )
        if product is not None and total is not None:
            product[1].copy_(total.transpose(1, 2))
        if outer is not None and gradient is not None:
            outer[1].copy_(gradient)


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total.to(accumulator(part.dtype)).add_(part)
