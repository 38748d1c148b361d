"""The CPU's kernels for the fronts of a nested dissection.

Small fronts are assembled and eliminated one at a time, within the cache. BLAS does the large ones' arithmetic.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._util.memory import empty
from ....simd.launch import Doubles, Indices, Lanes, Table, address, inline, kernel
from ....simd.vectors import add, load, store, times, zeros
from .fronts import Group
from .pointers import doubles_at, indices_at, shifted, table_at

# A product is made in tiles of 4 rows and this many columns, which run over into padding.
TILE = 8


@inline
def _tile(out: Any, step: int, a: Any, b: Any, stride: int, count: int, adds: bool, lanes: Any) -> None:
    """One tile of −aᵀ b, for `count` rows of a and b, stored or added."""
    s0 = s1 = s2 = s3 = zeros(lanes)
    for at in range(0, count * stride, stride):
        y = load(b, at, lanes)
        s0, s1 = add(s0, times(-a[at], y)), add(s1, times(-a[at + 1], y))
        s2, s3 = add(s2, times(-a[at + 2], y)), add(s3, times(-a[at + 3], y))
    if adds:
        s0, s1 = add(s0, load(out, 0, lanes)), add(s1, load(out, step, lanes))
        s2, s3 = add(s2, load(out, 2 * step, lanes)), add(s3, load(out, 3 * step, lanes))
    store(out, 0, s0, lanes)
    store(out, step, s1, lanes)
    store(out, 2 * step, s2, lanes)
    store(out, 3 * step, s3, lanes)


@inline
def _reduce_rows(t: Any, stride: int, own: int, size: int, roots: Any, lanes: Any) -> None:
    """[A, B, I] becomes [Lᵀ, L⁻¹ B, L⁻¹]. A pivot that is not positive leaves a root that is not."""
    for top in range(0, own, 4):
        first, stop = top - top % TILE, size + min(top + 4, own)
        for j in range(first, stop if top else 0, TILE):
            _tile(
                shifted(t, top * stride + j), stride, shifted(t, top), shifted(t, j), stride, top, True, lanes
            )
        for i in range(top, min(top + 4, own)):
            pivot = t[i * stride + i]
            for k in range(top, i):
                pivot -= t[k * stride + i] * t[k * stride + i]
            roots[i] = math.sqrt(pivot)
            scale = 1 / roots[i]
            for j in range(first, stop, TILE):
                y = load(t, i * stride + j, lanes)
                for k in range(top, i):
                    y = add(y, times(-t[k * stride + i], load(t, k * stride + j, lanes)))
                store(t, i * stride + j, times(scale, y), lanes)


@inline
def _add_children(
    target: Any, stride: int, low: int, high: int, children: Any, count: int, matrix: int, box: int
) -> None:
    """Add the upper triangles of a box's children to rows `low` to `high` of its front, which start at `target`."""
    for kind in range(count):
        row = shifted(children, 7 * kind)
        spans, ring, step = table_at(row[0]), row[3], row[6]
        for child in range(spans[box], spans[box + 1]):
            above = shifted(indices_at(row[1]), child * ring)
            update = shifted(doubles_at(row[2]), matrix * row[4] + child * row[5])
            for i in range(ring):
                if low <= above[i] < high:
                    line, source = shifted(target, (above[i] - low) * stride - low), shifted(update, i * step)
                    for j in range(i, ring):
                        line[above[j]] += source[j]


@kernel
def _eliminate(
    begin: int,
    end: int,
    values: Doubles,
    roots: Doubles,
    factor: Doubles,
    updates: Doubles,
    work: Doubles,
    places: Indices,
    spots: Indices,
    entry_starts: Table,
    children: Table,
    kinds: int,
    n_entries: int,
    n_slots: int,
    n_values: int,
    fronts: int,
    share: int,
    boxes: int,
    own: int,
    ring: int,
    stride: int,
    room: int,
    lanes: Lanes,
) -> None:
    """A task is `share` fronts. It has `room` values to work in: the pivots' rows, and one row of tiles."""
    size, step, t = own + ring, -(-ring // TILE) * TILE, shifted(work, begin * room)
    tiles, coupling = shifted(t, room - 4 * stride), shifted(t, own)
    for front in range(begin * share, min(end * share, fronts)):
        matrix, box = divmod(front, boxes)
        pivots = shifted(roots, matrix * n_slots + box * own)
        for j in range(0, room - 4 * stride, TILE):
            store(t, j, zeros(lanes), lanes)
        for i in range(own):
            t[i * stride + i], t[i * stride + size + i] = pivots[i], 1.0
        for e in range(entry_starts[box], entry_starts[box + 1]):
            row, col = divmod(np.uint32(spots[e] - box * size * size), np.uint32(size))
            t[np.int64(row) * stride + np.int64(col)] += values[matrix * n_entries + places[e]]
        _add_children(t, stride, 0, own, children, kinds, matrix, box)
        _reduce_rows(t, stride, own, size, pivots, lanes)

        block = shifted(factor, matrix * n_values + box * own * size)
        for top in range(0, own, 4):
            inverse = shifted(t, top * stride + size + top)
            for j in range(0, ring, TILE):
                _tile(
                    shifted(tiles, j),
                    stride,
                    inverse,
                    shifted(coupling, top * stride + j),
                    stride,
                    own - top,
                    False,
                    lanes,
                )
            for i in range(top, min(top + 4, own)):
                for j in range(own):
                    block[i * size + j] = t[j * stride + size + i]
                for j in range(ring):
                    block[i * size + own + j] = tiles[(i - top) * stride + j]

        update = shifted(updates, front * step * step)
        for j in range(0, ring, TILE):
            for i in range(0, min(j + TILE, ring), 4):
                _tile(
                    shifted(update, i * step + j),
                    step,
                    shifted(coupling, i),
                    shifted(coupling, j),
                    stride,
                    own,
                    False,
                    lanes,
                )
        _add_children(update, step, own, size, children, kinds, matrix, box)


def _table(group: Group, updates: list[Tensor]) -> Any:
    """Where `_add_children` finds each group of children."""
    rows = [
        (address(child.spans), child.above.data_ptr(), update.data_ptr(), child.ring, *update.stride()[:3])
        for child, update in zip(group.children, updates, strict=True)
    ]
    return np.array(rows, np.int64)


def eliminate(group: Group, updates: list[Tensor], values: Tensor, roots: Tensor, block: Tensor) -> Tensor:
    """Fill in the group's `roots` and `block` of the factor, and return its Schur complements."""
    own, ring, fronts = group.pivots, group.ring, len(values) * group.count
    # An odd number of cache lines per row keeps a column's values from evicting one another.
    stride, step = TILE * (-(-(group.size + own) // TILE) + 1 | 1), -(-ring // TILE) * TILE
    room, share = (-(-own // 4) * 4 + 4) * stride, -(-fronts // torch.get_num_threads())
    result, tasks = empty((len(values), group.count, step, step), values), -(-fronts // share)
    work, children = empty((tasks, room), values), _table(group, updates)
    _eliminate(torch.float64, TILE)(
        tasks,
        fronts * group.size**2,
        *(tensor.data_ptr() for tensor in (values, roots, block, result, work, group.places, group.spots)),
        *(address(group.entry_starts), address(children), len(children)),
        *(
            values.stride(0),
            roots.stride(0),
            block.stride(0),
            fronts,
            share,
            group.count,
            own,
            ring,
            stride,
            room,
        ),
    )
    return result[..., :ring, :ring]


@kernel
def _extend(
    begin: int, end: int, fronts: Doubles, children: Table, kinds: int, boxes: int, size: int
) -> None:
    for front in range(begin, end):
        target = shifted(fronts, front * size * size)
        _add_children(target, size, 0, size, children, kinds, front // boxes, front % boxes)


def extend(fronts: Tensor, group: Group, updates: list[Tensor]) -> None:
    """Add the upper triangles of the children's Schur complements to a group's fronts."""
    children = _table(group, updates)
    arguments = fronts.data_ptr(), address(children), len(children), group.count, group.size
    _extend(torch.float64)(len(fronts) * group.count, fronts.numel(), *arguments)


@kernel
def _restrict(
    begin: int,
    end: int,
    fronts: Doubles,
    rings: Doubles,
    parents: Table,
    above: Indices,
    boxes: int,
    size: int,
    count: int,
    ring: int,
) -> None:
    """A task is one row of one ring."""
    for task in range(begin, end):
        (matrix, child), i = divmod(task // ring, count), task % ring
        places, target = shifted(above, child * ring), shifted(rings, task * ring)
        source = shifted(fronts, ((matrix * boxes + parents[child]) * size + places[i]) * size)
        for j in range(ring):
            target[j] = source[places[j]]


def restrict(fronts: Tensor, child: Group) -> Tensor:
    """The parents' fronts at a child's rings."""
    matrices, boxes, size, _ = fronts.shape
    rings = empty((matrices, child.count, child.ring, child.ring), fronts)
    tensors = (tensor.data_ptr() for tensor in (fronts, rings, child.parents, child.above))
    _restrict(torch.float64)(
        math.prod(rings.shape[:3]), rings.numel(), *tensors, boxes, size, child.count, child.ring
    )
    return rings
