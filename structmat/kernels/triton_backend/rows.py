"""The plan for compressed rows: graphs, masks and anything else without regular structure."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import sort_order
from ...pattern.storage import CONSTANT, Listed
from ..gathered import groups
from ..plan import Plan, Sizes
from .launch import (
    FEW_FEATURES,
    LANES,
    ceil_div,
    gather_tile,
    launch,
    power_of_two,
    room_for_sums,
    share_lanes,
)
from .row_kernels import term_dots
from .sums import Sums
from .tables import Tables


def _coalesced(sizes: Sizes) -> Sizes:
    """The sizes that the kernels see. The batch joins the features where these are too few to read well."""
    if sizes.features >= FEW_FEATURES:
        return sizes
    return Sizes(sizes.matrices, 1, sizes.batch * sizes.features)


def _packed(data: Tensor, sizes: Sizes) -> Tensor:
    return data if _coalesced(sizes) == sizes else sizes.view(data).transpose(1, 2).contiguous()


class RowPlan(Plan):
    takes_half = True

    def __init__(self, tables: Tables, terms: Listed, shape: tuple[int, int], n_params: int) -> None:
        self.shape = shape
        terms = terms.take(sort_order(terms.rows, terms.cols))
        self.sides = [
            Sums(tables, size, side.rows, sources=side.cols, params=side.params, coefs=side.coefs)
            for side, size in ((terms, shape), (terms.transposed(), shape[::-1]))
        ]
        terms = terms.take(terms.params != CONSTANT)
        self.n_dots, self.ends = terms.n_terms, (tables.indices(terms.rows), tables.indices(terms.cols))
        numbers = np.arange(self.n_dots)
        self.by_param = None
        if self.n_dots != n_params or (terms.params != numbers).any() or (terms.coefs != 1).any():
            self.by_param = Sums(
                tables, (n_params, self.n_dots), terms.params, sources=numbers, coefs=terms.coefs
            )

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        self._product(theta, _packed(x, sizes), out, sizes, transpose, constants)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        self._outer(_packed(g, sizes), _packed(x, sizes), out, sizes)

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
    ) -> None:
        g, x = _packed(g, sizes), _packed(x, sizes)
        self._product(theta, g, dx, sizes, not transpose, constants)
        self._outer(*((x, g) if transpose else (g, x)), dtheta, sizes)

    def _product(
        self, theta: Tensor, packed: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        seen, side = _coalesced(sizes), self.sides[transpose]
        y = out if seen == sizes else out.new_empty((sizes.matrices, side.n_out, sizes.batch, sizes.features))
        side(y, seen, packed, theta, constants)
        if y is not out:
            sizes.view(out).copy_(y.transpose(1, 2))

    def _outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        if not self.n_dots:
            out.zero_()
            return
        width = sizes.batch * sizes.features
        lanes = power_of_two(width, LANES)
        terms = gather_tile(lanes) // lanes
        tiles = ceil_div(self.n_dots, terms)
        for part, (g_, x_, out_) in groups(self.n_dots, _coalesced(sizes), g, x, out):
            chunks, span = share_lanes(part, lanes, tiles)
            direct = chunks == 1 and self.by_param is None
            dots = out_ if direct else room_for_sums(out, part.matrices, chunks, self.n_dots)
            launch(
                term_dots,
                part.matrices * chunks * tiles,
                terms * lanes,
                *(dots, g_, x_, *self.ends, self.n_dots, *self.shape, chunks, span, width, part.features),
                TERMS=terms,
                LANES=lanes,
            )
            if chunks > 1:
                dots = torch.sum(dots, 1)
            if self.by_param is not None:
                self.by_param(out_, Sizes(part.matrices, 1, 1), dots)
            elif not direct:
                out_.view(dots.shape).copy_(dots)
