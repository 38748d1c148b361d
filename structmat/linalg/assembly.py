"""A problem as one SciPy matrix: block diagonal over the batch, without the fixed nodes, in float64."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array, csr_array

from .._util.arrays import Array, offsets_of, sort_order
from .._util.cache import cached
from ..operator.arithmetic import entries, split
from ..pattern import Pattern
from .problem import Problem, precise


class Indices(NamedTuple):
    """A pattern's entries in row-major order, and each one's place in the result of `entries`."""

    rows: Array
    cols: Array
    places: Array


def indices_of(pattern: Pattern) -> Indices:
    return cached(pattern, _row_major)


def _row_major(pattern: Pattern) -> Indices:
    terms = split(pattern)[0]._structure.store.listed()
    terms = terms.take(sort_order(terms.rows, terms.cols))
    return Indices(terms.rows, terms.cols, terms.params)


class Assembly:
    """Row i of `matrix` is node `nodes[i] % n` of matrix `nodes[i] // n`. Stored zeros are kept.

    Stored value e is at `(rows[e], cols[e])`, and at `places[e]` in the flattened result of `entries`.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.eps = problem, torch.finfo(problem.theta.dtype).eps
        count, n = len(problem.theta), problem.n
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
        values = entries(problem.pattern, precise(problem.theta), problem.backend)[1]
        self.values = values.numpy(force=True).ravel()[places].astype(np.float64, copy=False)
        if not np.isfinite(self.values).all():
            raise ValueError(
                "The matrix must be finite, but an entry overflowed to infinity. Scale theta down."
            )
        self.rows, self.cols, self.places, self.size = rows, cols, places, len(self.nodes)
        starts = offsets_of(np.bincount(rows, minlength=self.size))
        self.matrix = csr_array((self.values, cols, starts), shape=(self.size, self.size))
        self.diagonal = self.matrix.diagonal()

    def locate(self, row: Any) -> tuple[str, int]:
        """For an error message: the matrix that has this row, and the row's node."""
        matrix, node = divmod(int(self.nodes[row]), self.problem.n)
        return self.problem.which(matrix), node

    def per_matrix(self, values: Array) -> Array:
        """The sums of one value a row."""
        return np.bincount(self.nodes // max(self.problem.n, 1), values, len(self.problem.theta))

    @cached_property
    def magnitudes(self) -> Any:
        return csr_array((np.abs(self.values), self.matrix.indices, self.matrix.indptr), self.matrix.shape)

    @cached_property
    def dominance(self) -> float:
        """The least of (|diagonal| − the rest) / (|diagonal| + the rest), by rows or by columns if greater."""
        ones = np.ones(self.size)
        sums = (
            np.maximum(side @ ones, np.finfo(float).tiny) for side in (self.magnitudes, self.magnitudes.T)
        )
        return max(float((2 * (np.abs(self.diagonal) / total) - 1).min(initial=1)) for total in sums)

    @cached_property
    def symmetric(self) -> Any:
        """The matrix made exactly symmetric, or `None` if that would change more than rounding does."""
        matrix, mirror = self.matrix, self.matrix.T.tocsr()
        if not (
            np.array_equal(matrix.indptr, mirror.indptr) and np.array_equal(matrix.indices, mirror.indices)
        ):
            both = np.concatenate([self.rows, self.cols]), np.concatenate([self.cols, self.rows])
            matrix = coo_array((np.concatenate([self.values, 0 * self.values]), both), matrix.shape).tocsr()
            mirror = matrix.T.tocsr()
        gap = mirror.data - matrix.data
        if not gap.any():
            return matrix
        root = np.sqrt(np.abs(self.diagonal))
        scale = np.repeat(root, np.diff(matrix.indptr)) * root[matrix.indices]
        if (np.abs(gap) > 8 * self.eps * np.maximum(scale, np.abs(matrix.data))).any():
            return None
        return csr_array((matrix.data + gap / 2, matrix.indices, matrix.indptr), matrix.shape)
