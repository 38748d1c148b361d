"""Rows that pass long ranges of columns through one matrix, as in a layer on sets or a causal sum.

The sums of spans of 2, 4, 8, ... columns are taken once, as a binary tree, and a range is a few of its nodes.
Nothing is subtracted, so nothing cancels, and a node reaches only the rows that it is joined to.
"""

from __future__ import annotations

from typing import cast

import numpy as np
from torch import Tensor

from ...._util.arrays import Array, group_starts, sort_order
from ....pattern.structure import Structure
from ....pattern.terms import Listed
from ...choice import CERTAIN, Chooser, Workload
from ...plan import ChannelSide, Pair
from .choice import Method, SideChooser

_LONG_ROW = 32  # shorter ones are not searched
_LEAST_SAVING = 2


def _cost(chooser: SideChooser, workload: Workload) -> float | None:
    return CERTAIN if chooser.nodes.found(_search) else None


def _search(nodes: Chooser) -> Listed | None:
    """The terms on the tree's nodes, if they are far fewer."""
    if nodes.n_terms < _LONG_ROW * nodes.shape[0]:
        return None
    terms = nodes.explicit.listed()
    terms = terms.take(sort_order(terms.rows, terms.cols))
    places = terms.cols - np.arange(terms.n_terms)
    first = np.flatnonzero(group_starts(terms.rows, terms.params, terms.coefs, places))
    if 2 * _LEAST_SAVING * len(first) > terms.n_terms:
        return None
    spans = _cut(terms.take(first), np.diff(first, append=terms.n_terms), nodes.shape[1])
    return spans if _LEAST_SAVING * (spans.n_terms + 2 * nodes.shape[1]) < terms.n_terms else None


def _cut(heads: Listed, lengths: Array, n_cols: int) -> Listed:
    """Level by level, a range gives up the span at each of its ends that does not pair with its neighbour."""
    low = heads.cols + np.int64(n_cols)
    high, owners, spans = low + lengths, [], []
    while (low < high).any():
        for end, span in ((low, low), (high, high - 1)):
            owners.append(np.flatnonzero((low < high) & (end % 2 == 1)))
            spans.append(span[owners[-1]])
        low, high = (low + 1) // 2, high // 2
    terms = heads.take(np.concatenate(owners))
    return Listed(terms.rows, np.concatenate(spans), terms.params, terms.coefs)


class RangeSide(ChannelSide):
    def __init__(self, chooser: SideChooser) -> None:
        nodes, self.kernels = chooser.nodes, chooser.nodes.kernels
        shape = nodes.shape[0], 2 * nodes.shape[1]
        self.inner = chooser.of(Structure(shape, nodes.n_params, cast(Listed, nodes.found(_search))))

    def make_tables(self, source: Tensor) -> None:
        self.inner.make_tables(source)

    def run(self, source: Tensor, product: Pair | None, outer: Pair | None) -> None:
        self.inner.run(self.kernels.tree_sums(source), product, outer)


METHOD = Method(_cost, RangeSide)
