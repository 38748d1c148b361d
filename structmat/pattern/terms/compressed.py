"""Terms as compressed rows: a start per row and a narrow column per term, with the parameters implied."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._util.arrays import Array, index_type, offsets_of, ragged_range
from .listed import Listed
from .storage import CHUNK, COL, ROW, Explicit, RowReader, Storage, are_ones, ones

#: Up to this many columns are numbered in 16 bits.
SHORT_COLUMNS = 1 << 16
_ROWS_PER_TERM = 4  # with more, the rows' starts would outweigh the list


def index_types(shape: tuple[int, int], count: int) -> tuple[type[np.integer], type[np.integer]]:
    """For compressed rows of this shape: the type of the starts and of numbers up to `count`, and the columns'."""
    kind = index_type(shape[0] + 1, shape[1], count)
    return kind, np.uint16 if kind is np.int32 and shape[1] <= SHORT_COLUMNS else kind


class Compressed(Listed):
    """Row `r` has the terms `starts[r]` to `starts[r + 1]`. Term `i` has the column `indices[i]` and parameter `i`.

    A row's columns may come in any order. If `axis` is `COL`, rows and columns change places. The arrays of a
    `Listed` are made anew each time that they are read, so take `listed()` to read them often.
    """

    has_constants, is_compressed = False, True

    def __init__(self, starts: Array, indices: Array, axis: int = ROW) -> None:
        self.starts, self.indices, self.axis = starts, indices, axis

    @staticmethod
    def of(shape: tuple[int, int], counts: Array, cols: Array) -> Compressed:
        """From the number of terms in each row, and their columns. It keeps neither array."""
        kinds = index_types(shape, len(cols))
        return Compressed(offsets_of(counts).astype(kinds[0]), cols.astype(kinds[1]))

    @property
    def n_terms(self) -> int:
        return len(self.indices)

    @property
    def rows(self) -> Array:
        return self._spelt_out(ROW)

    @property
    def cols(self) -> Array:
        return self._spelt_out(COL)

    @property
    def params(self) -> Array:  # type: ignore[override]
        return np.arange(self.n_terms)

    @property
    def coefs(self) -> Array:  # type: ignore[override]
        return ones(self.n_terms)

    def _spelt_out(self, axis: int) -> Array:
        if axis != self.axis:
            return self.indices.astype(np.int64)
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def _terms(self, lines: Array, numbers: Array) -> Listed:
        """The terms with these numbers, which lie in these rows, or columns."""
        terms = Listed(lines, self.indices[numbers].astype(np.int64), numbers, ones(len(numbers)))
        return terms if self.axis == ROW else terms.transposed()

    def listed(self) -> Listed:
        return Listed(*self.first, self.coefs)

    def state(self) -> dict[str, Any]:
        return self.listed().state()

    def equals(self, other: Storage) -> bool:
        if isinstance(other, Compressed) and other.axis == self.axis:
            return np.array_equal(self.starts, other.starts) and np.array_equal(self.indices, other.indices)
        return super().equals(other)

    def transposed(self) -> Compressed:
        return Compressed(self.starts, self.indices, ROW + COL - self.axis)

    def take(self, which: Any) -> Listed:  # type: ignore[override]
        if not isinstance(which, slice):
            return self.listed().take(which)
        start, stop, step = which.indices(self.n_terms)
        numbers = np.arange(start, stop, step)
        if step != 1 or start >= stop:
            return self._terms(self.starts.searchsorted(numbers, "right") - 1, numbers)
        top, bottom = self.starts.searchsorted(np.array([start, stop - 1], self.starts.dtype), "right")
        counts = np.diff(self.starts[top - 1 : bottom + 1].clip(start, stop))
        return self._terms(np.repeat(np.arange(top - 1, bottom), counts), numbers)

    def times(self, factors: Array | float) -> Listed:  # type: ignore[override]
        return self.listed().times(factors)

    def has_own_params(self) -> bool:
        return True

    def count_entries(self, shape: tuple[int, int]) -> int | None:
        falls = np.flatnonzero(self.indices[1:] <= self.indices[:-1]) + 1
        return self.n_terms if (self.starts[self.starts.searchsorted(falls)] == falls).all() else None

    def row_blocks(self, n_rows: int) -> Iterator[Listed]:
        if self.axis != ROW:
            yield from super().row_blocks(n_rows)
            return
        cuts = np.unique(
            self.starts[self.starts.searchsorted(np.arange(0, self.n_terms, CHUNK), "right") - 1]
        )
        yield from map(self.take, map(slice, cuts, [*cuts[1:], self.n_terms]))

    def row_reader(self) -> RowReader:
        if self.axis != ROW:
            return self.listed().row_reader()

        def read(wanted: Array) -> Listed:
            which, k = ragged_range(self.starts[wanted + 1] - self.starts[wanted])
            return self._terms(wanted[which], self.starts[wanted][which] + k)

        return read

    def row_counts(self, n_rows: int) -> Array:
        return np.diff(self.starts).astype(np.int64) if self.axis == ROW else super().row_counts(n_rows)


def compacted(terms: Explicit, shape: tuple[int, int]) -> Explicit:
    """The same terms in the same order, compressed if they go row by row or column by column, and θ with them."""
    if type(terms) is not Listed or not are_ones(terms.coefs):
        return terms
    for axis in (ROW, COL):
        lines = terms.first[axis]
        if 0 < shape[axis] <= _ROWS_PER_TERM * terms.n_terms and (lines[1:] >= lines[:-1]).all():
            if not np.array_equal(terms.params, np.arange(terms.n_terms)):
                break
            counts = np.diff(lines.searchsorted(np.arange(shape[axis] + 1)))
            rows = Compressed.of((shape[axis], shape[1 - axis]), counts, terms.first[1 - axis])
            return rows if axis == ROW else rows.transposed()
    return terms
