"""Terms that are another structure's, with a sparse affine map in front: W(θ) = W₀(Mθ + c)."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ..._util.arrays import Array, overlapping_ranges, pairs_in_ranges
from ..structure import Structure
from .listed import Listed
from .runs import Runs, concatenate
from .storage import COL, CONSTANT, PARAM, ROW, Explicit, Storage, require_terms


@dataclass(frozen=True, eq=False)
class Mapped(Storage):
    source: Structure = field()
    is_described = True

    @abstractmethod
    def map(self) -> Explicit:
        """Parameter `row` of the source is the sum of these terms' `coef * θ[param]`. The columns mean nothing."""

    def with_source(self, source: Structure) -> Self:
        """The same map, in front of a structure with the same parameters."""
        return replace(self, source=source)

    def transposed(self) -> Mapped:
        return self.with_source(self.source.transposed())

    def count_entries(self, shape: tuple[int, int]) -> int | None:
        return self.source.quick_nnz

    def counts_before(self, rows: Array, cols: Array) -> Array:
        return self.source.terms.counts_before(rows, cols)


def substitute(terms: Explicit, values: Explicit) -> Explicit:
    """`terms`, with each parameter replaced by its terms in `values`, which is a `Mapped.map`."""
    fixed, terms = terms.take(terms.params == CONSTANT), terms.take(terms.params != CONSTANT)
    runs, value_runs = terms.as_runs(), values.as_runs()
    if runs and value_runs and (result := _substitute_runs(runs, value_runs)):
        return concatenate([result, fixed])
    require_terms(terms.n_terms + values.n_terms, "Listing this pattern", 120)
    a, b = terms.listed(), values.listed()
    i, j = pairs_in_ranges(a.params, 1, b.rows)
    return concatenate([Listed(a.rows[i], a.cols[i], b.params[j], a.coefs[i] * b.coefs[j]), fixed])


def _substitute_runs(terms: Runs, values: Runs) -> Runs | None:
    """Where two runs meet, they go through the source's parameters together, or one of them stands still."""
    if (terms.step[PARAM] > 1).any() or (values.step[ROW] > 1).any():
        return None
    ends = terms.last[PARAM] + 1, values.last[ROW] + 1
    i, j = overlapping_ranges(terms.params, ends[0], values.start[ROW], ends[1])
    low, high = np.maximum(terms.params[i], values.start[ROW][j]), np.minimum(ends[0][i], ends[1][j])
    a, b = terms.take(i).clipped(PARAM, low, high), values.take(j).clipped(ROW, low, high)
    if ((high - low == 1) & (a.length > 1) & (b.length > 1)).any():
        return None
    length = np.maximum(a.length, b.length)
    steps = (*(a.step[:PARAM] * (a.length == length)), b.step[PARAM] * (b.length == length))
    return Runs.of((a.start[ROW], a.start[COL], b.params), steps, length, a.coefs * b.coefs)
