"""The plan for compressed rows: graphs, masks and anything else without regular structure."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import sort_order
from ...pattern.terms import CONSTANT, Listed
from ..gathered import groups
from ..plan import Plan, Sizes
from .launch import (
    FEW_FEATURES,
    LANES,
    WARP,
    WARPS,
    ceil_div,
    gather_items,
    group_weight,
    launch,
    power_of_two,
    room_for_sums,
    share_blocks,
    vector_size,
)
from .row_kernels import term_dots
from .sums import ALL, Dots, Sums, VectorSums, Winners, dot_lanes
from .tables import Tables

#: One chunk of `term_dots` gathers from no more of x than this, so that it stays in the L2 cache.
CACHED_BYTES = 16 << 20
#: A packed batch is padded to a multiple of this many lanes, or to a power of two below it.
PADDING = 16


def coalesced(sizes: Sizes) -> Sizes:
    """The sizes that the kernels see. The batch joins the features where these are too few to read well."""
    if sizes.features >= FEW_FEATURES or sizes.batch == 1:
        return sizes
    width = sizes.batch * sizes.features
    unit = power_of_two(width, PADDING)
    return Sizes(sizes.matrices, 1, ceil_div(width, unit) * unit)


def _unpacked(data: Tensor, sizes: Sizes) -> Tensor:
    """A view of `(matrices, nodes, lanes)` as `(matrices, batch, nodes, features)`, without the padding."""
    return data[..., : sizes.batch * sizes.features].unflatten(-1, sizes[1:]).transpose(1, 2)


def packed(data: Tensor, sizes: Sizes) -> Tensor:
    seen = coalesced(sizes)
    if seen == sizes:
        return data
    data = sizes.view(data)
    make = data.new_empty if seen.features == sizes.batch * sizes.features else data.new_zeros
    result = make((sizes.matrices, data.shape[2], seen.features))
    _unpacked(result, sizes).copy_(data)
    return result


@contextlib.contextmanager
def filled(out: Tensor, sizes: Sizes) -> Iterator[Tensor]:
    """Where a kernel writes `out`: the tensor itself, or a packed one that is copied to it afterwards."""
    seen = coalesced(sizes)
    if seen == sizes:
        yield out
        return
    out = sizes.view(out)
    result = out.new_empty((sizes.matrices, out.shape[2], seen.features))
    yield result
    out.copy_(_unpacked(result, sizes))


class RowPlan(Plan):
    """dθ comes from one *dot* for each term that has a parameter, numbered in row-major order."""

    takes_half, subtracts = True, False

    def __init__(self, tables: Tables, terms: Listed, shape: tuple[int, int], n_params: int) -> None:
        self.shape = shape
        terms = terms.take(sort_order(terms.rows, terms.cols))
        free = terms.params != CONSTANT
        dotted = terms.take(free)
        self.n_dots, self.ends = dotted.n_terms, (tables.indices(dotted.rows), tables.indices(dotted.cols))
        numbers, self.group_weight = np.arange(self.n_dots), group_weight(self.n_dots, n_params)
        in_order, self.by_param = np.array_equal(dotted.params, numbers), None
        if self.n_dots != n_params or not in_order or (dotted.coefs != 1).any():
            self.by_param = VectorSums(tables, (n_params, self.n_dots), dotted.params, numbers, dotted.coefs)
        self.sides = [
            Sums(
                tables,
                size,
                side.rows,
                sources=side.cols,
                params=side.params,
                coefs=side.coefs,
                numbers=None if in_order else np.where(free, np.cumsum(free) - 1, -1),
            )
            for side, size in ((terms, shape), (terms.transposed(), shape[::-1]))
        ]

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        with filled(out, sizes) as y:
            self.sides[transpose](
                y, coalesced(sizes), packed(x, sizes), theta, constants, subtracts=self.subtracts
            )

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        self.dots(packed(g, sizes), packed(x, sizes), out, coalesced(sizes))

    def backward(
        self,
        theta: Tensor,
        g: Tensor,
        x: Tensor,
        dtheta: Tensor,
        dx: Tensor,
        sizes: Sizes,
        transpose: bool,
        constants: bool,
        won: Winners = ALL,
    ) -> None:
        """The pass that gathers g for dx takes the dots too, unless those of each block of lanes would not fit."""
        g, x, seen, side = packed(g, sizes), packed(x, sizes), coalesced(sizes), self.sides[not transpose]
        blocks = ceil_div(seen.batch * seen.features, dot_lanes(seen))
        with filled(dx, sizes) as y:
            if not self.n_dots or blocks > self._most_chunks(seen):
                side(y, seen, g, theta, constants, won=won)
                self.dots(x if transpose else g, g if transpose else x, dtheta, seen, won)
                return
            for part, (theta_, g_, x_, dtheta_, y_) in groups(
                self.group_weight, seen, theta, g, x, dtheta, y
            ):
                dots = self._room(dtheta_, part.matrices, blocks)
                side(y_, part, g_, theta_, constants, Dots(dots, x_, self.n_dots), won)
                self._collect(dots, dtheta_, part.matrices)

    def dots(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes, won: Winners = ALL) -> None:
        """`outer`, for packed g and x. Only untied terms have winners, and their batch is never split."""
        if not self.n_dots:
            out.zero_()
            return
        lanes = power_of_two(sizes.features, LANES)
        terms = min(gather_items(lanes), WARPS * WARP)  # with several per thread, the loop gets barriers
        blocks = sizes.batch * ceil_div(sizes.features, lanes)
        tiles = ceil_div(self.n_dots, terms)
        cached = CACHED_BYTES // (self.shape[1] * lanes * x.element_size())  # if none, no cut would help
        most = max(cached or blocks, ceil_div(blocks, self._most_chunks(sizes)))
        for part, (g_, x_, out_) in groups(self.group_weight, sizes, g, x, out):
            chunks, span = share_blocks(blocks, part.matrices * tiles, most)
            dots = self._room(out_, part.matrices, chunks)
            launch(
                term_dots,
                part.matrices * chunks * tiles,
                terms * lanes,
                *(dots, g_, x_, *self.ends, *won, self.n_dots, *self.shape, chunks, span, *sizes[1:]),
                SUBTRACT=self.subtracts,
                ALIGN=vector_size(sizes.features, x),
                TERMS=terms,
                LANES=lanes,
            )
            self._collect(dots, out_, part.matrices)

    def _most_chunks(self, sizes: Sizes) -> int:
        """How many partial sums each dot may have, so that they take no more memory than g and x."""
        return max(1, sum(self.shape) * sizes.batch * sizes.features // self.n_dots)

    def _room(self, dtheta: Tensor, matrices: int, chunks: int) -> Tensor:
        if chunks == 1 and self.by_param is None:
            return dtheta
        return room_for_sums(dtheta, matrices, chunks, self.n_dots)

    def _collect(self, dots: Tensor, dtheta: Tensor, matrices: int) -> None:
        if dots is dtheta:
            return
        if self.by_param is not None:
            self.by_param(dtheta, dots if dots.shape[1] == 1 else dots.sum(1), matrices)
        elif dots.dtype == dtheta.dtype:
            torch.sum(dots, 1, out=dtheta.view(matrices, -1))
        else:
            dtheta.view(matrices, -1).copy_(dots.sum(1))
