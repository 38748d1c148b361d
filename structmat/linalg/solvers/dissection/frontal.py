"""The CPU's kernels for the fronts of a nested dissection.

Small fronts are assembled and eliminated one at a time, within the cache. BLAS does the large ones' arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._util.memory import empty
from ....simd.launch import Indices, Lanes, Launcher, Reals, Table, address, inline, kernel
from ....simd.registers import CACHE_LINE
from ....simd.vectors import store, width, zeros
from . import tiles
from .fronts import Group
from .pointers import indices_at, shifted, table_at, values_at


@inline
def _add_children(target: Any, stride: int, low: int, high: int, source: Any, whole: int) -> None:
    """Add a box's children to rows `low` to `high` of its front, whose row and column `low` meet at `target`.

    Unless they are wanted `whole`, only their upper triangles are read.
    """
    children, kinds, matrix, box = source
    for kind in range(kinds):
        row = shifted(children, 9 * kind)
        spans, extents, step = table_at(row[0]), table_at(row[1]), row[8]
        for child in range(spans[box], spans[box + 1]):
            above, ring = shifted(indices_at(row[2]), child * row[4]), extents[2 * child + 1] - row[5]
            update = shifted(values_at(row[3], target), matrix * row[6] + child * row[7])
            for i in range(ring):
                if low <= above[i] < high:
                    line, given = shifted(target, (above[i] - low) * stride - low), shifted(update, i * step)
                    for j in range(0 if whole else i, ring):
                        line[above[j]] += given[j]


@inline
def _stride(columns: int, tile: int) -> int:
    """An odd number of cache lines per row keeps a column's values from evicting one another."""
    return tile * (-(-columns // tile) + 1 | 1)


def _elimination(finish: Any, whole: bool) -> Callable[..., Launcher]:
    """The kernel that assembles each front, `whole` or only its pivots' rows, and lets `finish` factor it."""

    def eliminate(
        begin: int,
        end: int,
        values: Reals,
        diagonal: Reals,
        left: Reals,
        right: Reals,
        updates: Reals,
        work: Reals,
        spots: Indices,
        places: Indices,
        mirrors: Indices,
        extents: Table,
        entry_starts: Table,
        children: Table,
        kinds: int,
        n_entries: int,
        n_slots: int,
        fronts: int,
        share: int,
        boxes: int,
        pivots: int,
        wide: int,
        step: int,
        room: int,
        lanes: Lanes,
    ) -> None:
        """A task is `share` fronts. It has `room` values to work in: the front's rows, and 4 spare ones."""
        t, w = shifted(work, begin * room), width(lanes)
        for front in range(begin * share, min(end * share, fronts)):
            matrix, box = divmod(front, boxes)
            first, stop = extents[2 * box], extents[2 * box + 1]
            own, size, given = pivots - first, stop - first, shifted(values, matrix * n_entries)
            stride, rows = _stride(size + own, w), size if whole else own
            spare = (rows + 3) * stride
            for j in range(0, spare, w):
                store(t, j, zeros(lanes), lanes)
            own_diagonal = shifted(diagonal, matrix * n_slots + box * pivots + first)
            for i in range(own):
                t[i * stride + i], t[i * stride + size + i] = own_diagonal[i], 1.0
            corner = (box * wide + first) * wide + first
            for e in range(entry_starts[box], entry_starts[box + 1]):
                row, col = divmod(np.uint32(spots[e] - corner), np.uint32(wide))
                t[np.int64(row) * stride + np.int64(col)] += given[places[e]]
                if whole:
                    t[np.int64(col) * stride + np.int64(row)] += given[mirrors[e]]
            source = children, kinds, matrix, box
            _add_children(t, stride, first, first + rows, source, whole)

            start, update = front * pivots * wide, shifted(updates, front * step * step)
            for j in range(start, start + pivots * wide if size < wide else start):
                right[j] = 0.0
                if whole:
                    left[j] = 0.0
            start += first * wide + first
            results = shifted(left, start), shifted(right, start), wide, update, step
            finish((t, stride, own, size), own_diagonal, shifted(t, spare), results, lanes)
            if not whole:
                _add_children(update, step, pivots, stop, source, whole)

    eliminate.__name__ = f"eliminate_{finish.__name__}"
    return kernel(eliminate)


_CHOLESKY, _LU = _elimination(tiles.cholesky, False), _elimination(tiles.lu, True)


def _table(group: Group, updates: list[Tensor]) -> Any:
    """Where `_add_children` finds each group of children."""
    rows = [
        (
            address(c.spans),
            address(c.extents),
            c.above.data_ptr(),
            u.data_ptr(),
            c.ring,
            c.pivots,
            *u.stride()[:3],
        )
        for c, u in zip(group.children, updates, strict=True)
    ]
    return np.array(rows, np.int64)


def eliminate(
    group: Group,
    updates: list[Tensor],
    values: Tensor,
    diagonal: Tensor,
    left: Tensor,
    right: Tensor,
    whole: bool,
) -> Tensor:
    """Fill in the group's `diagonal` and blocks, by LU if `whole` and else by Cholesky. Returns its updates."""
    own, fronts, tile = group.pivots, len(values) * group.count, CACHE_LINE // values.itemsize
    step, share = -(-group.ring // tile) * tile, -(-fronts // torch.get_num_threads())
    room = ((group.size if whole else own) + 7) * _stride.py_func(group.size + own, tile)
    result, tasks = empty((len(values), group.count, step, step), values), -(-fronts // share)
    work, children = empty((tasks, room), values), _table(group, updates)
    tensors = values, diagonal, left, right, result, work, group.spots, group.places, group.mirrors
    (_LU if whole else _CHOLESKY)(values.dtype, tile)(
        tasks,
        fronts * group.size**2,
        *(tensor.data_ptr() for tensor in tensors),
        *map(address, (group.extents, group.entry_starts, children)),
        *(len(children), values.stride(0), diagonal.stride(0), fronts, share, group.count, own, group.size),
        *(step, room),
    )
    return result


@kernel
def _extend(
    begin: int,
    end: int,
    fronts: Reals,
    children: Table,
    kinds: int,
    boxes: int,
    size: int,
    bands: int,
    whole: int,
) -> None:
    """A task is one band of rows of one front."""
    for task in range(begin, end):
        front, band = divmod(task, bands)
        # Bands from the top and from the bottom take turns, since the rows of a triangle get shorter.
        band = bands - 1 - band // 2 if band % 2 else band // 2
        low, high = band * size // bands, (band + 1) * size // bands
        target = shifted(fronts, (front * size + low) * size)
        for j in range((high - low) * size):
            target[j] = 0.0
        source = children, kinds, front // boxes, front % boxes
        _add_children(shifted(target, low), size, low, high, source, whole)


def extend(fronts: Tensor, group: Group, updates: list[Tensor], whole: bool) -> None:
    """Fill a group's fronts with the sum of their children's updates, whole or their upper triangles."""
    children, bands = _table(group, updates), -(-group.size // 32)
    arguments = fronts.data_ptr(), address(children), len(children), group.count, group.size, bands, whole
    _extend(fronts.dtype)(len(fronts) * group.count * bands, fronts.numel(), *arguments)


@kernel
def _restrict(
    begin: int,
    end: int,
    fronts: Reals,
    rings: Reals,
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
    _restrict(fronts.dtype)(
        math.prod(rings.shape[:3]), rings.numel(), *tensors, boxes, size, child.count, child.ring
    )
    return rings
