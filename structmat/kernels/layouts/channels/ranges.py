"""Rows that pass long ranges of columns through one matrix, as in a layer on sets or a causal sum.

The sums of aligned spans of 2, 4, 8, ... columns are taken once, as further columns, and a range is a few of
those. Nothing is subtracted, so nothing cancels, and a node reaches only the rows that it is joined to.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import numpy as np
from torch import Tensor

from ...._util.arrays import Array, group_starts, ragged_range, sort_order
from ....pattern.structure import Structure
from ....pattern.terms import Listed
from ...choice import CERTAIN, Chooser, Workload
from ...plan import ChannelSide, Pair
from .choice import Method, SideChooser
from .sums import NodeSums

_LONG_ROW = 32  # shorter ones are not searched
_LEAST_SAVING = 2


class Spans(NamedTuple):
    """Column `k` of `terms` is the sum of the `lengths[k]` columns from `starts[k]` on."""

    terms: Listed
    starts: Array
    lengths: Array


def _cost(chooser: SideChooser, workload: Workload) -> float | None:
    return CERTAIN if chooser.nodes.found(_search) else None


def _search(nodes: Chooser) -> Spans | None:
    if nodes.n_terms < _LONG_ROW * nodes.shape[0]:
        return None
    terms = nodes.explicit.listed()
    terms = terms.take(sort_order(terms.rows, terms.cols))
    places = terms.cols - np.arange(terms.n_terms)
    first = np.flatnonzero(group_starts(terms.rows, terms.params, terms.coefs, places))
    if 2 * _LEAST_SAVING * len(first) > terms.n_terms:
        return None
    spans = _cut(terms.take(first), np.diff(first, append=terms.n_terms), nodes.shape[1])
    return spans if _LEAST_SAVING * (spans.terms.n_terms + spans.lengths.sum()) < terms.n_terms else None


def _cut(heads: Listed, lengths: Array, n_cols: int) -> Spans:
    """Level by level, a range gives up the span at each of its ends that does not pair with its neighbour."""
    low, high, level = heads.cols, heads.cols + lengths, 0
    owners, numbers = [], []
    while (low < high).any():
        for end, index in ((low, low), (high, high - 1)):
            owners.append(np.flatnonzero((low < high) & (end % 2 == 1)))
            numbers.append(level * n_cols + index[owners[-1]])
        low, high, level = (low + 1) // 2, high // 2, level + 1
    used, cols = np.unique(np.concatenate(numbers), return_inverse=True)
    (levels, indices), terms = np.divmod(used, n_cols), heads.take(np.concatenate(owners))
    return Spans(Listed(terms.rows, cols, terms.params, terms.coefs), indices << levels, 1 << levels)


class RangeSide(ChannelSide):
    def __init__(self, chooser: SideChooser) -> None:
        nodes = chooser.nodes
        terms, starts, lengths = cast(Spans, nodes.found(_search))
        span, k = ragged_range(lengths)
        self.sums = NodeSums(nodes.kernels, (len(starts), nodes.shape[1]), span, starts[span] + k)
        self.inner = chooser.of(Structure((nodes.shape[0], len(starts)), nodes.n_params, terms))

    def make_tables(self, source: Tensor) -> None:
        self.inner.make_tables(source)

    def run(self, source: Tensor, product: Pair | None, outer: Pair | None) -> None:
        self.inner.run(self.sums(source, 2), product, outer)


METHOD = Method(_cost, RangeSide)
