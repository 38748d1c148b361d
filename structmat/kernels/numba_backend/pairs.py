"""Differences along listed edges. It needs no tables, since such a graph is often made for one step."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...pattern.terms import Listed
from ...simd.launch import Lanes, Reals, Table, address, inline, kernel
from ...simd.vectors import add, folded_dot, load, minus, prefetch, register, store, times, total, zeros
from ...simd.widths import cover, lanes_for, tile
from ..plan import Plan, Sizes

_STRETCH = 1 << 10
_AHEAD = 12  # how many edges ahead a node's features are prefetched


@inline
def _difference(data: Any, here: int, there: int, part: Any) -> Any:
    return minus(load(data, here, part), load(data, there, part))


@kernel
def _multiply_differences(
    begin: int,
    end: int,
    rows: Table,
    cols: Table,
    params: Table,
    n_edges: int,
    n_nodes: int,
    batch: int,
    features: int,
    g: Reals,
    x: Reals,
    out: Reals,
    lanes: Lanes,
) -> None:
    """A task is a stretch of one matrix's edges."""
    tiles, stretches = cover(features, lanes), (n_edges + _STRETCH - 1) // _STRETCH
    for task in range(begin, end):
        matrix, stretch = divmod(task, stretches)
        for e in range(stretch * _STRETCH, min(n_edges, (stretch + 1) * _STRETCH)):
            sums, later = zeros(register(lanes)), min(e + _AHEAD, n_edges - 1)
            for sample in range(matrix * batch, (matrix + 1) * batch):
                origin = sample * n_nodes * features
                here, there = origin + rows[e] * features, origin + cols[e] * features
                for k in range(tiles[0]):
                    f, part = tile(tiles, k, lanes)
                    prefetch(x, origin + rows[later] * features + f, lanes)
                    prefetch(x, origin + cols[later] * features + f, lanes)
                    a, b = (
                        _difference(g, here + f, there + f, part),
                        _difference(x, here + f, there + f, part),
                    )
                    sums = add(sums, folded_dot(a, b))
            out[matrix * n_edges + params[e]] = total(sums)


@kernel
def _add_differences(
    begin: int,
    end: int,
    rows: Table,
    cols: Table,
    params: Table,
    n_edges: int,
    n_nodes: int,
    batch: int,
    features: int,
    parts: int,
    theta: Reals,
    x: Reals,
    out: Reals,
    lanes: Lanes,
) -> None:
    """A task adds to one range of one sample's nodes, in the edges' order. So `parts` does not change a sum."""
    tiles = cover(features, lanes)
    for task in range(begin, end):
        sample, share = divmod(task, parts)
        low, high = share * n_nodes // parts, (share + 1) * n_nodes // parts
        origin, weights = sample * n_nodes * features, sample // batch * n_edges
        for e in range(n_edges):
            if not low <= rows[e] < high:
                continue
            here, there, later = (
                origin + rows[e] * features,
                origin + cols[e] * features,
                min(e + _AHEAD, n_edges - 1),
            )
            for k in range(tiles[0]):
                f, part = tile(tiles, k, lanes)
                prefetch(x, origin + cols[later] * features + f, lanes)
                term = times(theta[weights + params[e]], _difference(x, here + f, there + f, part))
                store(out, here + f, add(load(out, here + f, part), term), part)


class PairPlan(Plan):
    """`Kernels.differences`, for terms that have a parameter each."""

    def __init__(self, terms: Listed, n_nodes: int) -> None:
        self.indices = [np.ascontiguousarray(index, np.int64) for index in terms.first]
        self.n_edges, self.n_nodes, self.addresses = terms.n_terms, n_nodes, tuple(map(address, self.indices))

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        (matrices, batch, features), (rows, cols, params) = sizes, self.addresses
        parts = -(-torch.get_num_threads() // (matrices * batch))
        _add_differences(x.dtype, *lanes_for(features, x.dtype))(
            matrices * batch * parts,
            self.n_edges * matrices * batch * (4 + features),
            *((cols, rows) if transpose else (rows, cols)),
            *(params, self.n_edges, self.n_nodes, batch, features, parts),
            *(t.data_ptr() for t in (theta, x, out.zero_())),
        )

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        matrices, batch, features = sizes
        _multiply_differences(x.dtype, *lanes_for(features, x.dtype))(
            matrices * -(-self.n_edges // _STRETCH),
            self.n_edges * matrices * batch * (4 + features),
            *(*self.addresses, self.n_edges, self.n_nodes, batch, features),
            *(t.data_ptr() for t in (g, x, out)),
        )
