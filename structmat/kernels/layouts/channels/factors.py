"""Which factor of a Kronecker product is the channels, and how θ holds their matrices."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ....pattern.structure import Structure
from ....pattern.terms import COL, PARAM, ROW, Listed, Storage, are_ones
from ....pattern.terms.kronecker import Kronecker
from ...choice import SMALL
from ...plan import Slots

_FILL = 8  # a factor that is not dense may still be laid out as matrices, with this many values per term


class Matrices(NamedTuple):
    """How a vector of values holds `number` matrices, and where the data has their channels."""

    number: int
    shape: tuple[int, int]
    channels_first: bool
    numbers_last: bool  # the values of one entry of all the matrices lie side by side
    by_columns: bool

    def view(self, values: Tensor) -> Tensor:
        """As `(..., number, out, in)`."""
        shape = self.shape[::-1] if self.by_columns else self.shape
        if self.numbers_last:
            matrices = values.unflatten(-1, (*shape, self.number)).movedim(-1, -3)
        else:
            matrices = values.unflatten(-1, (self.number, *shape))
        return matrices.transpose(-1, -2) if self.by_columns else matrices


class Factors(NamedTuple):
    """The matrices of dense channels are θ itself, and any others are the values of `slots`."""

    nodes: Structure
    channels: Structure
    is_dense: bool
    matrices: Matrices

    def slots(self) -> Slots:
        """The matrices lie row-major, one after another."""
        (height, width), terms = self.channels.shape, self.channels.terms.listed()
        count = self.nodes.n_params
        matrix = np.arange(count)[:, None]
        places = ((matrix * height + terms.rows) * width + terms.cols).ravel()
        if self.matrices.channels_first:
            params = terms.params * count + matrix
        else:
            params = matrix * self.channels.n_params + terms.params
        return Slots(
            Listed(places, places, params.ravel(), np.tile(terms.coefs, count)), count * height * width
        )


def factors_of(terms: Storage) -> Factors | None:
    if not isinstance(terms, Kronecker) or terms.fixed is not None or terms.n_terms < SMALL:
        return None
    left, right = terms.operands
    ways = []
    for nodes, channels, is_first in ((left, right, False), (right, left, True)):
        if math.prod(channels.shape) <= _FILL * channels.n_terms:
            order = _dense_order(channels)
            is_dense = order is not None
            matrices = Matrices(nodes.n_params, channels.shape, is_first, is_first and is_dense, order == COL)
            ways.append(Factors(nodes, channels, is_dense, matrices))
    return min(ways, key=_drawbacks, default=None)


def _drawbacks(way: Factors) -> tuple[bool, int, int]:
    """Best of all, the channels are dense. Then they leave few values, and then few terms for the nodes."""
    return not way.is_dense, way.nodes.n_params * math.prod(way.channels.shape), way.nodes.n_terms


def _dense_order(s: Structure) -> int | None:
    """`ROW` or `COL` if it is a dense matrix whose θ goes row by row, or column by column."""
    (height, width), terms = s.shape, s.terms
    if not (s.n_terms == s.n_params == height * width) or terms.is_described or s.nnz < s.n_terms:
        return None
    items = terms.explicit().as_runs() or terms.listed()
    for order, (down, across) in ((ROW, (width, 1)), (COL, (1, height))):
        ends = (items.first, items.last)
        if are_ones(items.coefs) and all((e[PARAM] == down * e[ROW] + across * e[COL]).all() for e in ends):
            return order
    return None
