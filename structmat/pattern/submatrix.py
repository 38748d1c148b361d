"""Some rows and columns of a structure, in a time that goes with the terms that they have."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np

from .._util.arrays import Array, group_starts, within_ranges
from .._util.cache import cached
from .._util.memory import require_memory
from .structure import Structure
from .terms import CHUNK, COL, ROW, Explicit, Listed, Runs, require_terms
from .terms.storage import RowReader

_FEW_LINES = 8  # an index pays for less than one in this many rows or columns
_MOST_READ = 1 << 20  # beyond this many terms, runs are cut down on both axes before any is listed


def submatrix(s: Structure, rows: Array | range, cols: Array | range) -> Structure:
    """`W[rows][:, cols]`. Indices may repeat. Runs stay runs if both are consecutive."""
    if s.terms.source is not None:
        return s.terms.derived(submatrix(s.terms.source, rows, cols), s.n_params)
    rows, cols = _as_range(rows), _as_range(cols)
    terms = _terms_near(s, rows, cols)
    if len(cols) < s.shape[1] and not isinstance(rows, range) and terms.as_runs():  # before rows are listed
        terms = terms.clipped(COL, *_bounds(cols))
    if not (isinstance(rows, range) and len(rows) == s.shape[0]):
        terms = _rows_of(terms, rows)
    if not (isinstance(cols, range) and len(cols) == s.shape[1]):
        terms = _rows_of(terms.transposed(), cols).transposed()
    return Structure((len(rows), len(cols)), s.n_params, terms, s.distinct)


def _terms_near(s: Structure, rows: Array | range, cols: Array | range) -> Explicit:
    """Terms that include those selected. A few rows or columns are read through an index that `s` keeps."""
    axis = ROW if len(rows) * s.shape[1] <= len(cols) * s.shape[0] else COL
    lines, is_window = (rows, cols)[axis], isinstance(rows, range) and isinstance(cols, range)
    if _FEW_LINES * len(lines) >= s.shape[axis]:
        return s.terms.explicit()
    n_terms = cached(s, _count)
    count = n_terms * len(lines) / s.shape[axis]
    if s.terms.is_described:  # a window of a convolution is spelt out as runs, which keep a fast layout
        reads = count <= CHUNK < n_terms if is_window else count <= _MOST_READ
    elif runs := s.terms.explicit().as_runs():
        if is_window and count <= len(runs.length):
            return runs.take(_distinct(cached(s, _finder, axis)(_as_array(lines))[0]))
        reads = not is_window and count <= _MOST_READ
    else:
        reads = True
    if not reads:
        return s.terms.explicit()
    terms = cached(s, _reader, axis)(_distinct(lines))
    return terms if axis == ROW else terms.transposed()


def _count(s: Structure) -> int:
    return s.n_terms


def _reader(s: Structure, axis: int) -> RowReader:
    return (s.terms if axis == ROW else s.terms.transposed()).row_reader()


def _finder(s: Structure, axis: int) -> Callable[[Array], tuple[Array, Array]]:
    runs = cast(Runs, s.terms.explicit())
    return (runs if axis == ROW else runs.transposed()).row_finder()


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


def _rows_of(terms: Explicit, wanted: Array | range) -> Explicit:
    if isinstance(wanted, range):
        return terms.clipped(ROW, *_bounds(wanted)).shifted(-wanted.start, 0, 0)
    if terms.as_runs():
        (low, high), distinct = _bounds(wanted), _distinct(wanted)
        terms = terms.clipped(ROW, low, high)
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
