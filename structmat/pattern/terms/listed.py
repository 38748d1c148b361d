"""Terms stored one by one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import simd
from ..._util.arrays import (
    Array,
    group_starts,
    number_groups,
    offsets_of,
    ragged_range,
    sort_order,
    within_ranges,
)
from .storage import CHUNK, CONSTANT, PARAM, Explicit, RowReader, are_ones, ones, require_terms

_LINES_PER_TERM = 2  # with more rows or columns, counting is no quicker than a sort


@dataclass(frozen=True, eq=False)
class Listed(Explicit):
    """Term `i` is `(rows[i], cols[i], params[i], coefs[i])`."""

    rows: Array
    cols: Array
    params: Array
    coefs: Array

    @staticmethod
    def untied(rows: Array, cols: Array) -> Listed:
        """One parameter per term, in order."""
        return Listed(rows, cols, np.arange(len(rows)), ones(len(rows)))

    @staticmethod
    def joined(parts: list[Listed]) -> Listed:
        rows, cols, params = map(np.concatenate, zip(*(part.first for part in parts), strict=True))
        unit = all(are_ones(part.coefs) for part in parts)
        return Listed(
            rows, cols, params, ones(len(rows)) if unit else np.concatenate([p.coefs for p in parts])
        )

    @property
    def n_terms(self) -> int:
        return len(self.rows)

    @property
    def first(self) -> tuple[Array, Array, Array]:
        return self.rows, self.cols, self.params

    last = first

    def listed(self) -> Listed:
        return self

    def take(self, which: Any) -> Listed:
        rows = self.rows[which]
        coefs = ones(len(rows)) if are_ones(self.coefs) else self.coefs[which]
        return Listed(rows, self.cols[which], self.params[which], coefs)

    def with_params(self, params: Array) -> Listed:
        return Listed(self.rows, self.cols, params, self.coefs)

    def with_axes(self, rows: int, cols: int, params: int) -> Listed:
        indices = self.first
        return Listed(indices[rows], indices[cols], indices[params], self.coefs)

    def shifted(self, row: int, col: int, param: int) -> Listed:
        params = np.where(self.params == CONSTANT, CONSTANT, self.params + param) if param else self.params
        return Listed(self.rows + row, self.cols + col, params, self.coefs)

    def clipped(self, axis: int, low: Array | int, high: Array | int) -> Listed:
        index = self.first[axis]
        inside = (index >= low) & (index < high)
        return self if inside.all() else self.take(inside)

    def cut(self, axis: int, size: int) -> Listed:
        return self

    def flattened(self, offset: Array | int, width: Array | int) -> Listed:
        places = offset + self.rows * width + self.cols
        return Listed(places, places, self.params, self.coefs)

    def on_diagonal(self) -> Listed:
        return self.take(self.rows == self.cols)

    def by_param(self) -> Listed:
        return self

    def mirrored(self) -> Listed:
        """The terms, followed by the mirror image of those off the diagonal."""
        return Listed.joined([self, self.take(self.rows != self.cols).transposed()])

    def merged(self) -> Listed:
        """Sorted by row, column and parameter, with terms that are equal in all three added."""
        terms = self.take(sort_order(self.rows, self.cols))
        if group_starts(terms.rows, terms.cols).all():
            return terms
        # Sorting by coefficient too makes the rounding of a sum independent of term order.
        terms = terms.take(sort_order(*terms.first, terms.coefs))
        starts = group_starts(*terms.first)
        return replace(terms.take(starts), coefs=np.bincount(np.cumsum(starts) - 1, terms.coefs))

    def chunks(self) -> Iterator[Listed]:
        for start in range(0, self.n_terms, CHUNK):
            yield self.take(slice(start, start + CHUNK))

    def row_blocks(self, n_rows: int) -> Iterator[Listed]:
        order = sort_order(self.rows)
        rows = self.rows[order]
        start = 0
        while start < len(rows):
            stop = int(np.searchsorted(rows, rows[min(start + CHUNK, len(rows)) - 1], side="right"))
            yield self.take(order[start:stop])
            start = stop

    def row_reader(self) -> RowReader:
        terms = self.take(sort_order(self.rows))
        if (n_rows := int(terms.rows.max(initial=0)) + 1) > 4 * self.n_terms:
            return lambda wanted: terms.take(within_ranges(wanted, 1, terms.rows)[1])
        starts, cols, params, coefs = (
            offsets_of(terms.row_counts(n_rows)),
            terms.cols,
            terms.params,
            terms.coefs,
        )
        is_unit = are_ones(coefs)

        def read(wanted: Array) -> Listed:
            first = starts.take(wanted, mode="clip")
            row, k = ragged_range(starts.take(wanted + 1, mode="clip") - first)
            k += first[row]
            return Listed(wanted[row], cols[k], params[k], ones(len(k)) if is_unit else coefs[k])

        return read

    def row_counts(self, n_rows: int) -> Array:
        return np.bincount(self.rows, minlength=n_rows)

    def counts_before(self, rows: Array, cols: Array) -> Array:
        return weights_before(self.rows, self.cols, None, rows, cols)

    def with_diagonal(self, length: int, param: int, shared: bool) -> Listed | None:
        if self.n_terms + length > 1 << 16:
            return None
        nodes = np.arange(length)
        params = np.full(length, param) if shared else nodes + param
        return Listed.joined([self, Listed(nodes, nodes, params, ones(length))])

    def has_own_params(self) -> bool:
        return are_ones(self.coefs) and bool(np.bincount(self.params).max(initial=0) <= 1)

    def numbered(self, shape: tuple[int, int], axis: int, distinct: bool) -> tuple[Listed, Listed]:
        require_terms(self.n_terms, "One parameter per entry", 100)
        major, minor = self.first[axis], self.first[1 - axis]
        if simd.is_running and 0 < max(shape) <= _LINES_PER_TERM * len(major):
            from ...simd.counting import number_pairs

            entry, found = number_pairs(major, minor, (shape[axis], shape[1 - axis]))
            entries = Listed(found[axis], found[1 - axis], found[PARAM], ones(found.shape[1]))
        else:
            entry, first = number_groups(major, minor)
            entries = Listed.untied(self.rows[first], self.cols[first])
        return entries, Listed(entry, major, self.params, self.coefs)


def weights_before(rows: Array, cols: Array, weights: Array | None, above: Array, left_of: Array) -> Array:
    """For each of `above` and each of `left_of`, the total weight of the points with a lower row and column."""
    (downs, down), (acrosses, across) = (np.unique(cuts, return_inverse=True) for cuts in (above, left_of))
    width = len(acrosses) + 1
    cells = np.searchsorted(downs, rows, "right") * width + np.searchsorted(acrosses, cols, "right")
    sums = np.bincount(cells, weights, (len(downs) + 1) * width).reshape(-1, width)
    return sums.cumsum(0, np.float64).cumsum(1)[np.ix_(down, across)]
