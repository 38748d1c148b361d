"""A problem as one SciPy matrix: block diagonal over the batch, without the fixed nodes, in float64."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from .._util.arrays import Array, offsets_of, sort_order
from .._util.cache import cached
from ..operator.arithmetic import split
from ..pattern import Pattern
from .problem import OVERFLOWED, Problem


class Indices(NamedTuple):
    """A pattern's entries in row-major order, and each one's place in the result of `entries`."""

    rows: Array
    cols: Array
    places: Array


def indices_of(pattern: Pattern) -> Indices:
    return cached(pattern, _row_major)


def _row_major(pattern: Pattern) -> Indices:
    terms = split(pattern)[0]._structure.terms.listed()
    terms = terms.take(sort_order(terms.rows, terms.cols))
    return Indices(terms.rows, terms.cols, terms.params)


class Assembly:
    """Row i of `matrix` is node `nodes[i] % n` of matrix `nodes[i] // n`. Stored zeros are kept.

    Stored value e is at `(rows[e], cols[e])`, and at `places[e]` in the problem's flattened values.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, count, n = problem, problem.count, problem.n
        rows, cols, places = indices_of(problem.pattern)
        if count != 1:
            shift = np.arange(count)[:, None]
            rows, cols = (rows + shift * n).ravel(), (cols + shift * n).ravel()
            places = (places + shift * len(places)).ravel()
        self.nodes = np.arange(count * n)
        if problem.fixed is not None:
            free = ~problem.fixed.numpy(force=True).ravel()
            kept, number = free[rows] & free[cols], np.cumsum(free) - 1
            rows, cols, places = number[rows[kept]], number[cols[kept]], places[kept]
            self.nodes = self.nodes[free]
        self.rows, self.cols, self.places, self.size = rows, cols, places, len(self.nodes)
        self.starts = offsets_of(np.bincount(rows, minlength=self.size))
        self.matrix = self.with_values(problem.values)
        self.values = self.matrix.data
        if not np.isfinite(self.values).all():
            raise ValueError(OVERFLOWED)

    def with_values(self, values: Tensor) -> Any:
        data = values.numpy(force=True).ravel()[self.places].astype(np.float64, copy=False)
        return csr_array((data, self.cols, self.starts), shape=(self.size, self.size))

    def nonzeros(self) -> Any:
        matrix = self.matrix.copy()
        matrix.eliminate_zeros()
        return matrix

    def locate(self, row: Any) -> tuple[str, int]:
        """For an error message: the matrix that has this row, and the row's node."""
        matrix, node = divmod(int(self.nodes[row]), self.problem.n)
        return self.problem.which(matrix), node

    def per_matrix(self, values: Array) -> Array:
        """The sums of one value a row."""
        return np.bincount(self.nodes // max(self.problem.n, 1), values, self.problem.count)
