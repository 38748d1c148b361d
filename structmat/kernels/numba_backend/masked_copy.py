"""θ into values that have it in its own order with gaps between, and back, a register at a time."""

from __future__ import annotations

import functools

import numpy as np
from torch import Tensor

from ..._util.arrays import Array, offsets_of
from ...simd.launch import Indices, Lanes, Reals, Table, address, kernel
from ...simd.registers import REGISTER
from ...simd.vectors import limit, load, masked, permuted, store, width

_TILE = 1 << 12


@kernel
def _expand(
    begin: int,
    end: int,
    n_vectors: int,
    count: int,
    n_params: int,
    firsts: Table,
    masks: Indices,
    orders: Indices,
    theta: Reals,
    values: Reals,
    lanes: Lanes,
    back: bool,
) -> None:
    """Vector `v` of the values has the parameters from `firsts[tile]` on in the lanes of its mask, and else zeros."""
    size, n_tiles = width(lanes), -(-n_vectors // _TILE)
    for task in range(begin, end):
        matrix, tile = divmod(task, n_tiles)
        at, stop = matrix * n_params + firsts[tile], matrix * n_params + firsts[tile + 1]
        for v in range(tile * _TILE, min(n_vectors, (tile + 1) * _TILE)):
            place, order = matrix * count + v * size, masks[v] * (size + 1)
            if at + size <= stop and (v + 1) * size <= count:
                if back:
                    store(theta, at, permuted(load(values, place, lanes), orders, order), lanes)
                else:
                    store(values, place, permuted(load(theta, at, lanes), orders, order), lanes)
            else:
                few, inside = (
                    limit(masked(lanes), orders[order + size]),
                    limit(masked(lanes), count - v * size),
                )
                if back:
                    store(theta, at, permuted(load(values, place, inside), orders, order), few)
                else:
                    store(values, place, permuted(load(theta, at, few), orders, order), inside)
            at += orders[order + size]


@functools.cache
def _orders(size: int, back: bool) -> Array:
    """For each mask: where each lane comes from, or -1, and then the number of lanes that are set."""
    bits = np.arange(1 << size)[:, None] >> np.arange(size) & 1
    order = np.argsort(-bits, 1, kind="stable") if back else np.where(bits, bits.cumsum(1) - 1, -1)
    return np.column_stack([order, bits.sum(1)]).astype(np.int32)


class MaskedCopy:
    """θ in its own order with gaps between, as a dense mask has it in its panels."""

    def __init__(self, places: Array, count: int) -> None:
        self.count, self.n_params = count, len(places)
        self.bits = np.zeros(-(-count // 8) * 8, bool)
        self.bits[places] = True
        self.tables: dict[int, tuple[Array, Array]] = {}

    def __call__(self, back: bool, source: Tensor, out: Tensor, matrices: int) -> None:
        size = min(8, REGISTER // out.itemsize)
        if size not in self.tables:
            bits = self.bits.reshape(-1, size)[: -(-self.count // size)]
            firsts = offsets_of(np.add.reduceat(bits.sum(1), np.arange(0, len(bits), _TILE)))
            self.tables.setdefault(size, (firsts, np.packbits(bits, 1, "little")[:, 0].astype(np.int32)))
        (firsts, masks), (theta, values) = self.tables[size], (out, source) if back else (source, out)
        orders = _orders(size, back)
        _expand(out.dtype, size, back=back)(
            matrices * (len(firsts) - 1),
            matrices * self.count,
            len(masks),
            self.count,
            self.n_params,
            address(firsts),
            address(masks),
            address(orders),
            theta.data_ptr(),
            values.data_ptr(),
        )
