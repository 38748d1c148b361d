"""Sums of listed items by target, balanced and in a fixed order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..._util.arrays import Array, group_starts, offsets_of, sort_order, to_tensor
from ...pattern.terms import CONSTANT
from ..plan import Sizes
from .launch import (
    LANES,
    TILE,
    WARP,
    ceil_div,
    gather_items,
    launch,
    power_of_two,
    room_for_sums,
    vector_size,
)
from .levels import levels_for
from .row_kernels import place_items, sum_pieces
from .tables import Tables

#: A program reads no more elements of one piece at once than one warp holds.
WARP_ELEMENTS = 256
#: The most lanes in a block of `Dots`.
DOT_LANES = 128


def dot_lanes(sizes: Sizes) -> int:
    return power_of_two(sizes.batch * sizes.features, DOT_LANES)


def _tile(sizes: Sizes, vector: int, with_dots: bool) -> tuple[int, int, int]:
    """A program's items, lanes and threads. Dots are taken by one warp, which has no other to wait for."""
    if with_dots:
        lanes = dot_lanes(sizes)
        return min(2 * WARP, (2 if vector >= 4 else 1) * WARP_ELEMENTS // lanes), lanes, WARP
    lanes = power_of_two(sizes.batch * sizes.features, LANES)
    return gather_items(lanes), lanes, gather_items(lanes) * lanes


class Dots(NamedTuple):
    """Asks a sum for each item's ⟨source[item], other[target]⟩ too, in `out`: `(matrices, blocks, n_dots)`."""

    out: Tensor
    other: Tensor
    n_dots: int


class Winners(NamedTuple):
    """Limits each term to the lanes in which it is its row's extreme. Both are `None` for no limit."""

    winners: Tensor | None = None
    starts: Tensor | None = None


ALL = Winners()


class Sums:
    """`out[targets[k]] = Σ coefs[k] · θ[params[k]] · source[sources[k]]`, where any factor may be absent.

    With `add` the sums are added to `out`, and nodes that are no target are left alone. `numbers` places the
    items among `Dots`, where `params` does not.
    """

    def __init__(
        self,
        tables: Tables,
        shape: tuple[int, int],
        targets: Array,
        *,
        sources: Array | None = None,
        params: Array | None = None,
        coefs: Array | None = None,
        numbers: Array | None = None,
        add: bool = False,
    ) -> None:
        self.n_out, self.n_source = shape
        self.add, self.has_constants = add, params is not None and bool((params == CONSTANT).any())
        order = sort_order(targets)
        self.items = (
            None if sources is None else tables.indices(sources[order]),
            None if params is None else tables.indices(params[order]),
            None if coefs is None else tables.coefficients(coefs[order]),
        )
        self.numbers = None if numbers is None else tables.indices(numbers[order])
        if add:
            written, counts = np.unique(targets, return_counts=True)
        else:
            written, counts = np.arange(self.n_out), np.bincount(targets, minlength=self.n_out)
        self.levels = levels_for(
            to_tensor(offsets_of(counts)),
            len(targets),
            shape,
            lambda t: tables.indices(t.numpy()),
            to_tensor(written),
        )

    def __call__(
        self,
        out: Tensor,
        sizes: Sizes,
        source: Tensor | None,
        theta: Tensor | None = None,
        constants: bool = True,
        dots: Dots | None = None,
        won: Winners = ALL,
        subtracts: bool = False,
    ) -> None:
        width, items, n_source = sizes.batch * sizes.features, self.items, self.n_source
        vector = vector_size(sizes.features, out)
        for level in self.levels:
            slots, lanes, threads = _tile(sizes, vector, dots is not None)
            step = min(level.step, slots if dots else WARP_ELEMENTS // lanes)
            rows, n_pieces = slots // step, level.pieces.shape[1]
            partial = room_for_sums(out, sizes.matrices, level.n_partial * width) if level.n_partial else None
            launch(
                sum_pieces,
                sizes.matrices * ceil_div(width, lanes) * ceil_div(n_pieces, rows),
                threads,
                *(out, partial, source, theta, level.pieces, *items),
                *((None, None) if dots is None else (dots.out, dots.other)),
                None if dots is None and won is ALL else self.numbers,
                *won,
                *(n_pieces, self.n_out, level.n_partial, n_source),
                0 if theta is None else theta.numel() // sizes.matrices,
                0 if dots is None else dots.n_dots,
                int(constants) if self.has_constants and theta is not None else None,
                *sizes[1:],
                ADD=self.add,
                SUBTRACT=subtracts,
                ALIGN=vector,
                PIECES=rows,
                STEP=step,
                LANES=lanes,
            )
            source, items, n_source = partial, (None, None, None), level.n_partial
            theta, dots, won, subtracts = None, None, ALL, False


class VectorSums:
    """`out[targets[k]] = Σ coefs[k] · source[sources[k]]` for each matrix, where a source of -1 is a constant.

    It maps θ to a layout's values, and gradients back. Where no two items have one target, as in a sparse
    layer's panels, that is one pass over `out` with two bits of table for each place.
    """

    def __init__(
        self,
        tables: Tables,
        shape: tuple[int, int],
        targets: Array,
        sources: Array,
        coefs: Array,
        add: bool = False,
    ) -> None:
        self.n_out, self.n_source = shape
        order = sort_order(targets)
        targets, sources, coefs = targets[order], sources[order], coefs[order]
        n_written = int(group_starts(targets).sum())
        self.sums, self.clears = None, False
        if add or n_written < len(targets):
            self.clears = not add and 2 * n_written < self.n_out  # rather than list each empty place
            self.sums = Sums(tables, shape, targets, params=sources, coefs=coefs, add=add or self.clears)
            return
        masks = ranks = None
        if n_written < self.n_out:
            words, n_words = targets // 32, ceil_div(self.n_out, 32)
            bits = np.bincount(words, 2.0 ** (targets % 32), n_words)
            masks = tables.keep(bits.astype(np.uint32).view(np.int32))
            ranks = tables.indices(offsets_of(np.bincount(words, minlength=n_words)))
        in_order = np.array_equal(sources, np.arange(len(sources)))
        self.table = masks, ranks, None if in_order else tables.indices(sources), tables.coefficients(coefs)

    def __call__(self, out: Tensor, source: Tensor, matrices: int, constants: bool = True) -> None:
        if self.clears:
            out.zero_()
        if self.sums is not None:
            self.sums(out, Sizes(matrices, 1, 1), None, source, constants)
        elif self.n_out:
            launch(
                place_items,
                matrices * ceil_div(self.n_out, TILE),
                TILE,
                *(out, source, *self.table, self.n_out, self.n_source, int(constants)),
                WORDS=TILE // 32,
            )
