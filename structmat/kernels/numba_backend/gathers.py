"""Copying and summing values by index."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array, index_type, offsets_of, sort_order
from ...pattern.terms import are_ones
from ...simd.launch import (
    MANY_TASKS,
    Doubles,
    Indices,
    Lanes,
    Launcher,
    Reals,
    Table,
    address,
    inline,
    kernel,
)
from ...simd.vectors import add, gather, single, store, width
from .shares import BLOCK_WORK, count_blocks, rows_of

_TALLIES = 16

#: Called with the source, the output and the number of matrices.
Gather = Callable[[Tensor, Tensor, int], None]


@kernel
def _pick(
    begin: int,
    end: int,
    index: Indices,
    n_out: int,
    n_source: int,
    source: Reals,
    out: Reals,
    lanes: Lanes,
    pairs: bool,
) -> None:
    """Output `i` is item `i`, plus item `n_out + i` with `pairs`. The index -1 gives 0."""
    n_blocks = (n_out + BLOCK_WORK - 1) // BLOCK_WORK
    for task in range(begin, end):
        matrix, block = divmod(task, n_blocks)
        origin, i, stop = matrix * n_source, block * BLOCK_WORK, min(n_out, (block + 1) * BLOCK_WORK)
        while i + width(lanes) <= stop:
            store(out, matrix * n_out + i, _picked(source, origin, index, i, n_out, pairs, lanes), lanes)
            i += width(lanes)
        one = single(lanes)
        for k in range(i, stop):
            store(out, matrix * n_out + k, _picked(source, origin, index, k, n_out, pairs, one), one)


@inline
def _picked(source: Any, origin: int, index: Any, i: int, n_out: int, pairs: Any, lanes: Any) -> Any:
    items = gather(source, origin, index, i, lanes)
    return add(items, gather(source, origin, index, n_out + i, lanes)) if pairs else items


@kernel
def _place(
    begin: int,
    end: int,
    n_items: int,
    n_out: int,
    targets: Table,
    sources: Table,
    index: Indices,
    most: Table,
) -> None:
    """Fills `_pick`'s two rows, which arrive as -1. `most` gets the most items of one target, or 3 for more."""
    seconds = thirds = 0
    for k in range(n_items):
        is_taken = index[targets[k]] >= 0
        place = targets[k] + n_out * is_taken
        seconds, thirds = seconds | is_taken, thirds | (index[place] >= 0)
        index[place] = sources[k]
    most[0] = 1 + seconds + thirds


@kernel
def _collect(
    begin: int,
    end: int,
    n_blocks: int,
    starts: Indices,
    index: Indices,
    coefs: Doubles,
    n_out: int,
    n_source: int,
    source: Reals,
    out: Reals,
    sums: bool,
    scales: bool,
) -> None:
    """With `sums`, output `i` adds up items `starts[i]` to `starts[i + 1]`. Without, it is item `i`, or 0."""
    for matrix in range(begin // n_blocks, (end - 1) // n_blocks + 1):
        origin = matrix * n_source
        if sums:
            top, bottom = rows_of(starts, n_out, n_blocks, matrix, begin, end)
        else:
            top = max(begin - matrix * n_blocks, 0) * n_out // n_blocks
            bottom = min(end - matrix * n_blocks, n_blocks) * n_out // n_blocks
        for i in range(top, bottom):
            result = 0.0  # float64: one parameter may collect millions of terms
            if sums:
                for k in range(starts[i], starts[i + 1]):
                    result += source[origin + index[k]] * coefs[k] if scales else source[origin + index[k]]
            elif index[i] >= 0:
                result = source[origin + index[i]] * coefs[i] if scales else source[origin + index[i]]
            out[matrix * n_out + i] = result


@kernel
def _tally(
    begin: int,
    end: int,
    targets: Indices,
    sources: Indices,
    coefs: Doubles,
    n_items: int,
    parts: int,
    n_out: int,
    n_source: int,
    source: Reals,
    copies: Doubles,
    scales: bool,
) -> None:
    """Each of `parts` stretches of the items adds into its own copy of the output."""
    for task in range(begin, end):
        matrix, part = divmod(task, parts)
        for k in range(part * n_items // parts, (part + 1) * n_items // parts):
            value = source[matrix * n_source + sources[k]]
            copies[task * n_out + targets[k]] += value * coefs[k] if scales else value


class _Tally:
    """For a few parameters shared by many entries: reads the source in its own order, not in theirs."""

    def __init__(
        self, targets: Array, sources: Array, coefs: Array | None, n_out: int, n_source: int
    ) -> None:
        dtype = index_type(n_out, n_source)
        self.arrays = targets.astype(dtype), sources.astype(dtype), np.array([] if coefs is None else coefs)
        self.parts = MANY_TASKS if len(targets) >= 32 * MANY_TASKS * n_out else _TALLIES
        self.table = (*map(address, self.arrays), len(targets), self.parts, n_out, n_source)
        self.wide, self.scales, self.n_out, self.work = (
            dtype is np.int64,
            coefs is not None,
            n_out,
            2 * len(targets),
        )

    def __call__(self, source: Tensor, out: Tensor, matrices: int) -> None:
        copies = out.new_zeros((matrices, self.parts, self.n_out), dtype=torch.float64)
        launch = _tally(out.dtype, wide=self.wide, scales=self.scales)
        launch(matrices * self.parts, matrices * self.work, *self.table, source.data_ptr(), copies.data_ptr())
        out.view(matrices, -1).copy_(copies.sum(1))


def gatherer(targets: Array, sources: Array, coefs: Array, n_out: int, n_source: int) -> Gather:
    """`out[targets[k]] += coefs[k] * source[sources[k]]`, in an order that the thread count does not change."""
    scales = not are_ones(coefs)
    if len(targets) >= max(1 << 16, 8 * _TALLIES * n_out):
        return _Tally(targets, sources, coefs if scales else None, n_out, n_source)
    dtype = index_type(n_source, len(targets))
    if 0 < len(targets) <= 2 * n_out and not scales:  # free or symmetric weights
        index, found = np.full((2, n_out), -1, dtype), np.zeros(1, np.int64)
        given = [np.ascontiguousarray(items, np.int64) for items in (targets, sources)]
        _place(torch.float32, wide=dtype is np.int64)(
            1, 0, len(targets), n_out, *map(address, (*given, index, found))
        )
        if found[0] <= 2:
            return picker(index if found[0] == 2 else index[:1].copy(), n_source)
    counts = np.bincount(targets, minlength=n_out)
    most = int(counts.max(initial=0))
    if most > 1:
        order, starts = sort_order(targets), offsets_of(counts)
        index, coefs = sources[order].astype(dtype), coefs[order] if scales else np.empty(0)
        starts = starts.astype(dtype)
    else:
        index, starts, spread = np.full(n_out, -1, dtype), np.empty(0), np.zeros(n_out)
        index[targets], spread[targets] = sources, coefs
        coefs = spread
    arrays, n_tasks = (starts, index, coefs), count_blocks(len(targets), n_out)
    variant = partial(_collect, wide=dtype is np.int64, sums=most > 1, scales=scales)
    table = (n_tasks, *map(address, arrays), n_out, n_source)
    return _Map(variant, arrays, table, n_tasks, 2 * (n_out + len(targets)))


def picker(index: Array, n_source: int) -> Gather:
    """`out[i] = Σ source[index[:, i]]`, for one or two rows of indices, in which -1 gives 0."""
    variant, n_out = partial(_pick_variant, wide=index.itemsize == 8, pairs=len(index) == 2), index.shape[1]
    return _Map(
        variant,
        (index,),
        (address(index), n_out, n_source),
        -(-n_out // BLOCK_WORK),
        2 * (n_out + index.size),
    )


def _pick_variant(dtype: torch.dtype, wide: bool, pairs: bool) -> Launcher:
    return _pick(dtype, 16 // dtype.itemsize, wide=wide, pairs=pairs)


class _Map:
    """A gather's kernel and its arguments. `arrays` keeps alive the memory that `table` points to."""

    def __init__(
        self,
        variant: Callable[[torch.dtype], Launcher],
        arrays: tuple[Array, ...],
        table: tuple[int, ...],
        n_tasks: int,
        work: int,
    ) -> None:
        self.variant, self.arrays, self.table, self.n_tasks, self.work = variant, arrays, table, n_tasks, work
        self.launchers: dict[torch.dtype, Launcher] = {}

    def __call__(self, source: Tensor, out: Tensor, matrices: int) -> None:
        launch = self.launchers.get(dtype := out.dtype) or self.launchers.setdefault(
            dtype, self.variant(dtype)
        )
        launch(matrices * self.n_tasks, matrices * self.work, *self.table, source.data_ptr(), out.data_ptr())
