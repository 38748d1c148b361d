"""One side of a product with channels, in a single pass that keeps a tile's sums in the nearest cache."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import index_type, offsets_of
from ..._util.memory import empty
from ...pattern.terms import Listed, are_ones
from ...simd.launch import MANY_TASKS, Launcher, address
from ...simd.products import product_lanes
from ...simd.registers import CACHE_LINE
from ..plan import ChannelSide, Pair
from .channel_kernels import AHEAD, TILE, find_pairs, multiply_tiles, order_by_row
from .transposition import contiguous, copy

# Blocks have this many pairs per parameter, or down to the second number where that gives the threads more tasks.
_GROUP, _SHORT_GROUP = 128, 24
# Each task has its own copy of the weights' gradient, and should add this many pairs to each of its matrices.
_PAIRS_PER_COPY = 256
# The copies together take at most this many values, unless that would leave fewer copies than the second number.
_COPIED_VALUES, _FEW_COPIES = 1 << 22, 4
_MANY_SAMPLES = 16  # these give the threads enough tasks
_KEPT_SHAPES = 64


def _power_of_two_below(count: int) -> int:
    return 1 << max(count, 1).bit_length() - 1


def _pitch(count: int, itemsize: int) -> int:
    """Whole cache lines for a row, and an odd number of them, so that a column spreads over all of the cache."""
    return (-(-count * itemsize // CACHE_LINE) | 1) * CACHE_LINE // itemsize


class _Pairs:
    """The tables of `multiply_tiles`."""

    def __init__(self, terms: Listed, shape: tuple[int, int], n_params: int, needs_tasks: bool) -> None:
        n, given = terms.n_terms, [np.ascontiguousarray(index, np.int64) for index in terms.first]
        counts = np.bincount(given[0], minlength=shape[0])
        most_pairs = np.minimum(counts, n_params)
        self.per_param = int(most_pairs.sum()) // n_params
        for_threads = (
            min(MANY_TASKS, _power_of_two_below(self.per_param // _SHORT_GROUP)) if needs_tasks else 1
        )
        self.n_blocks = count = max(self.per_param // _GROUP, for_threads)
        work, places = offsets_of(4 * most_pairs + counts + 1), offsets_of(counts)
        blocks = work.searchsorted(np.arange(count + 1) * work[-1] // count)
        firsts, groups = places[blocks], np.zeros((count, n_params + 1), np.int64)
        dtype = index_type(*shape, n + count + AHEAD)
        self.wide = dtype is np.int64
        (order, items), (starts, targets) = np.empty((2, n), dtype), np.empty((2, n + count), dtype)
        sources, pairs = np.zeros((2, n + AHEAD), dtype)
        order_by_row(torch.float32, wide=self.wide)(1, 0, n, *map(address, (given[0], places, order)))
        tables = map(address, (*given, order, items, groups, starts, targets, sources, pairs))
        find_pairs(torch.float32, wide=self.wide)(count, 8 * n, address(firsts), n_params, *tables)
        self.scaled = not are_ones(terms.coefs)
        coefs = terms.coefs[items if self.scaled else items[:0]]
        self.arrays = blocks, groups, starts, targets, sources, pairs, coefs
        self.table = count, *map(address, self.arrays), *shape, n_params


class _Launch(NamedTuple):
    """All that follows from a call's sizes."""

    kernel: Launcher
    leading: tuple[int, ...]  # its arguments up to the tensors
    n_tasks: int  # per matrix
    stride: int
    room: tuple[int, ...]


class FusedTiles(ChannelSide):
    def __init__(self, terms: Listed, shape: tuple[int, int], n_params: int, n_out: int) -> None:
        self.terms, self.shape, self.n_params, self.n_out = terms, shape, n_params, n_out
        self.pairs: dict[bool, _Pairs] = {}
        self.launches: dict[tuple[Any, ...], _Launch] = {}

    def _launch(self, shape: torch.Size, dtype: torch.dtype, dots: bool) -> _Launch:
        (matrices, batch, _, n_in), n_out, lanes = shape, self.n_out, product_lanes(self.n_out, dtype)
        needs_tasks = batch < _MANY_SAMPLES
        pairs = self.pairs.get(needs_tasks) or self.pairs.setdefault(
            needs_tasks, _Pairs(self.terms, self.shape, self.n_params, needs_tasks)
        )
        stride = _pitch(n_out, dtype.itemsize) if n_out > TILE else n_out
        pitch, n_tasks = (
            _pitch(n_in + -n_in % lanes[0], dtype.itemsize),
            min(MANY_TASKS, batch * pairs.n_blocks),
        )
        if dots:
            affordable = max(_FEW_COPIES, _COPIED_VALUES // (matrices * self.n_params * n_in * stride))
            worthwhile = max(2, batch * pairs.per_param // _PAIRS_PER_COPY)
            n_tasks = _power_of_two_below(min(n_tasks, affordable, worthwhile))
        n_tasks = min(n_tasks, -(-MANY_TASKS // matrices))
        work = matrices * batch * self.terms.n_terms * (4 + n_in * n_out // 8)
        return _Launch(
            multiply_tiles(dtype, *lanes, pairs.wide, scaled=pairs.scaled, ragged=n_in % lanes[0] != 0),
            (matrices * n_tasks, work, n_tasks, *pairs.table, batch, n_in, n_out, stride, pitch),
            n_tasks,
            stride,
            (matrices * n_tasks, TILE, pitch + lanes[0]),
        )

    def run(self, source: Tensor, product: Pair | None, outer: Pair | None) -> None:
        launch = self.launches.get(key := (source.shape, source.dtype, outer is not None))
        if launch is None:
            if len(self.launches) >= _KEPT_SHAPES:
                self.launches.clear()
            launch = self.launches[key] = self._launch(*key)
        (matrices, _, _, n_in), is_padded = key[0], launch.stride > self.n_out
        shape, source = (self.n_params, n_in, launch.stride), contiguous(source)
        weights = out = other = copies = None
        if product is not None:
            weights, out = product[0].mT, product[1]
            out = out if out.is_contiguous() else empty(out.shape, out)
            if is_padded:
                weights = copy(empty((matrices, *shape), source)[..., : self.n_out], weights)
            else:
                weights = contiguous(weights)
        if outer is not None:
            other, copies = contiguous(outer[0]), empty((matrices, launch.n_tasks, *shape), source)
        tensors = source, weights, out, other, copies, source.new_empty(launch.room)
        launch.kernel(
            *launch.leading, *[0 if t is None else t.data_ptr() for t in tensors], bool(product), bool(outer)
        )
        if product is not None and out is not None and out is not product[1]:
            copy(product[1], out)
        if outer is not None and copies is not None:
            copy(outer[1].mT, copies.sum(1)[..., : self.n_out] if is_padded else copies.sum(1))
