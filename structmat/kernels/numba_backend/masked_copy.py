"""θ into values that have it in its own order with gaps between, and back, a register at a time."""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array
from ..._util.torch_private import plain_tensors
from ...simd.launch import Bytes, Indices, Lanes, Reals, Table, address, kernel
from ...simd.vectors import count_bits, limit, load, masked, permuted, store, width
from ...simd.widths import short_width

_TILE = 1 << 15  # values in a task


@kernel
def _expand(
    begin: int,
    end: int,
    count: int,
    n_params: int,
    firsts: Table,
    bits: Bytes,
    orders: Indices,
    theta: Reals,
    values: Reals,
    lanes: Lanes,
    back: bool,
) -> None:
    """The values whose bits are set have the parameters from `firsts[tile]` on, and the others are zeros."""
    size, n_tiles = width(lanes), -(-count // _TILE)
    for task in range(begin, end):
        matrix, tile = divmod(task, n_tiles)
        at, stop = matrix * n_params + firsts[tile], matrix * n_params + firsts[tile + 1]
        for i in range(tile * _TILE, min(count, (tile + 1) * _TILE), size):
            mask = bits[i >> 3] >> (i & (8 - size)) & ((1 << size) - 1)
            place, order = matrix * count + i, mask * size
            if at + size <= stop and i + size <= count:
                if back:
                    store(theta, at, permuted(load(values, place, lanes), orders, order), lanes)
                else:
                    store(values, place, permuted(load(theta, at, lanes), orders, order), lanes)
            else:
                few, inside = limit(masked(lanes), count_bits(mask)), limit(masked(lanes), count - i)
                if back:
                    store(theta, at, permuted(load(values, place, inside), orders, order), few)
                else:
                    store(values, place, permuted(load(theta, at, few), orders, order), inside)
            at += count_bits(mask)


@functools.cache
def lane_orders(size: int, closes_gaps: bool) -> Tensor:
    """For each mask: where each lane comes from, or -1. It is a tensor for the sake of its alignment."""
    bits = np.arange(1 << size)[:, None] >> np.arange(size) & 1
    if closes_gaps:
        order = np.where(np.arange(size) < bits.sum(1)[:, None], np.argsort(-bits, 1, kind="stable"), -1)
    else:
        order = np.where(bits, bits.cumsum(1) - 1, -1)
    with plain_tensors():
        return torch.tensor(order, dtype=torch.int32, device="cpu")


def bits_at(places: Array, count: int) -> Array:
    """`count` bits, eight to a byte and lowest first, which are set at these places."""
    bits = np.zeros(count, bool)
    bits[places] = True
    return np.packbits(bits, bitorder="little")


class MaskedCopy:
    """θ in its own order with gaps between, as a dense mask has it in its panels. `places` ascend."""

    def __init__(self, places: Array, count: int) -> None:
        self.count, self.n_params, self.bits = count, len(places), bits_at(places, count)
        self.firsts = places.searchsorted(np.arange(0, count + _TILE, _TILE))

    def __call__(self, back: bool, source: Tensor, out: Tensor, matrices: int) -> None:
        size, (theta, values) = short_width(out.dtype), (out, source) if back else (source, out)
        _expand(out.dtype, size, back=back)(
            matrices * (len(self.firsts) - 1),
            matrices * self.count,
            self.count,
            self.n_params,
            address(self.firsts),
            address(self.bits),
            lane_orders(size, back).data_ptr(),
            theta.data_ptr(),
            values.data_ptr(),
        )
