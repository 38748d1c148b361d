"""From θ to a layout's values, and from their gradient back to θ's."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._arrays import Array, offsets_of, sort_order
from ..._storage import CONSTANT, PARAM, ROW, Runs
from ..layouts import Slots, index_type
from ..memory import empty
from ..plan import Sizes
from .launch import Doubles, Indices, Lanes, Reals, Table, address, kernel
from .sweeps import SweepPlan
from .vectors import gather, store, width

_BLOCK_WORK = 1 << 11
_MAX_BLOCKS = 1 << 10


def balanced_blocks(starts: Array) -> Array:
    """Boundaries that cut rows into blocks of about equal work, where a row costs its entries and two more."""
    work = starts + 2 * np.arange(len(starts))
    count = 2 * int(np.clip(work[-1] // (2 * _BLOCK_WORK), 1, _MAX_BLOCKS // 2))
    return np.append(np.searchsorted(work, np.arange(count) * work[-1] // count), len(starts) - 1)


@kernel
def _gather(
    begin: int,
    end: int,
    blocks: Table,
    n_blocks: int,
    starts: Indices,
    index: Indices,
    coefs: Doubles,
    n_out: int,
    n_source: int,
    source: Reals,
    out: Reals,
    lanes: Lanes,
    sums: bool,
    scales: bool,
) -> None:
    """With `sums`, output `i` adds up items `starts[i]` to `starts[i + 1]`. Without, it is item `i`, or 0."""
    for task in range(begin, end):
        matrix, block = divmod(task, n_blocks)
        origin, first, stop = matrix * n_source, blocks[block], blocks[block + 1]
        while not (sums or scales) and n_source and first + width(lanes) <= stop:
            store(out, matrix * n_out + first, gather(source, origin, index, first, lanes), lanes)
            first += width(lanes)
        for i in range(first, stop):
            result = 0.0  # float64: one parameter may collect millions of terms
            if sums:
                for k in range(starts[i], starts[i + 1]):
                    result += source[origin + index[k]] * coefs[k] if scales else source[origin + index[k]]
            elif index[i] >= 0:
                result = source[origin + index[i]] * coefs[i] if scales else source[origin + index[i]]
            out[matrix * n_out + i] = result


class _Gather:
    """`out[targets[k]] += coefs[k] * source[sources[k]]`, with each output made by one task."""

    def __init__(self, targets: Array, sources: Array, coefs: Array, n_out: int, n_source: int) -> None:
        counts = np.bincount(targets, minlength=n_out)
        self.sums, self.scales = bool(counts.max(initial=0) > 1), not (coefs == 1).all()
        dtype = index_type(n_source, len(targets))
        if self.sums:
            order, starts = sort_order(targets), offsets_of(counts)
            index, coefs = sources[order].astype(dtype), coefs[order] if self.scales else np.empty(0)
            blocks, starts = balanced_blocks(starts), starts.astype(dtype)
        else:
            index, starts, spread = np.full(n_out, -1, dtype), np.empty(0), np.zeros(n_out * self.scales)
            index[targets] = sources
            if self.scales:
                spread[targets] = coefs
            coefs, count = spread, 2 * int(np.clip(n_out // _BLOCK_WORK, 1, _MAX_BLOCKS // 2))
            blocks = np.arange(count + 1) * n_out // count
        self.arrays, self.wide = (blocks, starts, index, coefs), dtype is np.int64
        self.n_blocks, self.work = len(blocks) - 1, 2 * (n_out + len(targets))
        self.table = (address(blocks), self.n_blocks, *map(address, self.arrays[1:]), n_out, n_source)

    def __call__(self, source: Tensor, out: Tensor, matrices: int) -> None:
        launch = _gather(out.dtype, 16 // out.itemsize, wide=self.wide, sums=self.sums, scales=self.scales)
        launch(matrices * self.n_blocks, matrices * self.work, *self.table, source.data_ptr(), out.data_ptr())


class Values:
    """The CPU's `ValueMap`: nothing if θ is in order already, copies of runs, or a gather."""

    def __init__(self, slots: Slots, n_params: int) -> None:
        self.count, self.n_params = slots.size, n_params
        fixed = slots.terms.params == CONSTANT
        self.constants = slots.terms.take(fixed).listed()
        self.terms = terms = slots.terms.take(~fixed) if fixed.any() else slots.terms
        self.copier = None
        if isinstance(terms, Runs) and (terms.step[[ROW, PARAM]] == 1).all() and n_params:
            # Contiguous copies are a product with a constant matrix of diagonal runs.
            runs = Runs.of((terms.start[ROW], terms.params, CONSTANT), (1, 1, 0), terms.length, terms.coefs)
            self.copier = SweepPlan(runs, (self.count, n_params), 0)
            places = terms.start[ROW]
            in_order = np.array_equal(places, offsets_of(terms.length)[:-1])
        else:
            self.terms = terms = terms.listed()
            places = terms.rows
            in_order = len(places) == n_params and np.array_equal(places, np.arange(n_params))
        self.is_identity = bool(
            in_order
            and self.count == n_params == slots.terms.n_terms == terms.n_terms
            and np.array_equal(places, terms.params)
            and (terms.coefs == 1).all()
        )
        if self.is_identity:
            self.terms = self.constants

    def _mapping(self, back: bool) -> Callable[[Tensor, Tensor, int], None]:
        copier = self.copier
        if copier is not None:
            return lambda source, out, matrices: copier.product(
                source, source, out, Sizes(1, matrices, 1), back, True
            )
        terms = self.terms.listed()
        if back:
            return _Gather(terms.params, terms.rows, terms.coefs, self.n_params, self.count)
        return _Gather(terms.rows, terms.params, terms.coefs, self.count, self.n_params)

    @cached_property
    def _forth(self) -> Callable[[Tensor, Tensor, int], None]:
        return self._mapping(False)

    @cached_property
    def _back(self) -> Callable[[Tensor, Tensor, int], None]:
        return self._mapping(True)

    def values(self, theta: Tensor, matrices: int, constants: bool) -> Tensor:
        if self.is_identity:
            return theta
        values = empty((matrices, self.count), theta)
        self._forth(theta, values, matrices)
        if constants and self.constants.n_terms:
            coefs = torch.from_numpy(self.constants.coefs.copy()).to(values.dtype)
            values.index_add_(1, torch.from_numpy(self.constants.rows), coefs.expand(matrices, -1))
        return values

    def gradient(self, dvalues: Tensor, dtheta: Tensor, matrices: int) -> None:
        if not self.is_identity:
            self._back(dvalues, dtheta, matrices)
