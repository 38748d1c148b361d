"""Some rows and columns of a structure, in a time that goes with the terms that they have."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from .._util.arrays import Array, group_starts, ragged_range, sort_order, within_ranges
from .._util.cache import cached
from .._util.memory import require_memory
from .structure import Structure
from .terms import CHUNK, COL, ROW, Explicit, Listed, require_terms
from .terms.storage import RowReader

_FEW_LINES = 1 / 8  # a larger share of the rows or columns does not repay an index


def submatrix(s: Structure, rows: Array | range, cols: Array | range) -> Structure:
    """`W[rows][:, cols]`. Indices may repeat. A few rows or columns are found through an index that `s` keeps."""
    shape, picks = (len(rows), len(cols)), [_as_range(rows), _as_range(cols)]
    axis = ROW if shape[0] * s.shape[1] <= shape[1] * s.shape[0] else COL
    share = shape[axis] / s.shape[axis] if s.shape[axis] else 1
    if s.terms.source is not None:
        return s.terms.derived(submatrix(s.terms.source, *picks), s.n_params)
    is_window = all(isinstance(pick, range) for pick in picks)
    # A window of a convolution is spelt out as runs, which keep a fast layout, unless it has few of many terms.
    keeps_runs = s.terms.is_described and is_window and not share * s.n_terms <= CHUNK < s.n_terms
    if share <= _FEW_LINES and not keeps_runs:
        terms = cached(s, _Lines, axis).terms_near(_distinct(picks[axis]))
    else:
        terms, axis = s.terms.explicit(), ROW
    own, other = picks[axis], picks[1 - axis]
    if len(other) < s.shape[1 - axis] and terms.as_runs():  # before any are listed
        terms = terms.clipped(COL, *_bounds(other))
    terms = _rows_of(terms, own, s.shape[axis])
    terms = _rows_of(terms.transposed(), other, s.shape[1 - axis])
    return Structure(shape, s.n_params, terms.transposed() if axis == ROW else terms, s.distinct)


def _as_range(indices: Array | range) -> Array | range:
    """A range, with step 1, if and only if they are consecutive."""
    if isinstance(indices, range) and indices.step == 1:
        return indices
    indices = _as_array(indices)
    return range(*_bounds(indices)) if (indices[1:] - indices[:-1] == 1).all() else indices


def _as_array(indices: Array | range) -> Array:
    if not isinstance(indices, range):
        return indices
    require_memory(40 * len(indices), f"Selecting {len(indices):,} rows or columns", "Select fewer.")
    return np.arange(indices.start, indices.stop, indices.step)


def _bounds(indices: Array | range) -> tuple[int, int]:
    if isinstance(indices, range):
        return indices.start, indices.start + len(indices)
    return (int(indices.min()), int(indices.max()) + 1) if len(indices) else (0, 0)


def _distinct(indices: Array | range) -> Array:
    ascending = np.sort(_as_array(indices))
    return ascending[group_starts(ascending)]


def _rows_of(terms: Explicit, wanted: Array | range, size: int) -> Explicit:
    low, high = _bounds(wanted)
    if isinstance(wanted, range):
        return terms if len(wanted) == size else terms.clipped(ROW, low, high).shifted(-low, 0, 0)
    if terms.as_runs():
        terms, distinct = terms.clipped(ROW, low, high), _distinct(wanted)
        _require_room(terms.n_terms * len(distinct) / (high - low))
        terms = terms.row_reader()(distinct)
    listed, order = terms.listed(), wanted.argsort()
    ascending = wanted[order]
    if (ascending[1:] == ascending[:-1]).any():
        term, place = within_ranges(listed.rows, 1, ascending, _require_room)
        return replace(listed.take(term), rows=order[place])
    place = ascending.searchsorted(listed.rows)
    is_wanted = ascending.take(place, mode="clip") == listed.rows
    if not is_wanted.all():
        term = is_wanted.nonzero()[0]
        listed, place = listed.take(term), place[term]
    return Listed(order[place], listed.cols, listed.params, listed.coefs)


def _require_room(count: float) -> None:
    require_terms(count, "This selection", 120)


class _Lines:
    """An index of a structure's rows, or of its transpose's. It must not refer to the structure, which owns it."""

    def __init__(self, s: Structure, axis: int) -> None:
        terms = s.terms if s.terms.is_described else s.terms.explicit()
        self.terms, self.terms_per_line = (
            terms.transposed() if axis == COL else terms,
            s.n_terms / s.shape[axis],
        )
        self.runs = None if terms.is_described else self.terms.as_runs()

    def terms_near(self, wanted: Array) -> Explicit:
        """All terms of these distinct, ascending rows, and perhaps some others. Runs stay runs, in their order."""
        if self.runs is None:
            if self.terms.is_described:
                _require_room(self.terms_per_line * len(wanted))
            return self._read(wanted)
        near = np.zeros(0, np.int64)
        for reach, starts, numbers in self._by_reach:
            stops = starts.searchsorted(wanted, "right")
            firsts = np.maximum(starts.searchsorted(wanted - reach), np.append(0, stops[:-1]))
            row, k = ragged_range(stops - firsts)
            near = np.append(near, numbers[firsts[row] + k])
        return self.runs.take(np.sort(near))

    @cached_property
    def _read(self) -> RowReader:
        return self.terms.row_reader()

    @cached_property
    def _by_reach(self) -> list[tuple[int, Array, Array]]:
        """Groups of runs that reach about equally far down: how far at most, and their first rows and numbers."""
        assert self.runs is not None
        starts = self.runs.start[ROW]
        reaches = self.runs.last[ROW] - starts
        order, scales = sort_order(starts), np.frexp(reaches)[1] // 4
        groups = [order[scales[order] == scale] for scale in np.unique(scales)]
        return [(int(reaches[group].max()), starts[group], group) for group in groups]
