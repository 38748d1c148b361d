"""Compressed rows by a counting sort, which is all the planning that most graphs need."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ..._util.arrays import Array, number_groups, offsets_of
from ...pattern.terms import ROW, Compressed, Explicit, Listed, are_ones
from ...pattern.terms.compressed import index_types
from ...simd.counting import find_places, next_place
from ...simd.launch import Columns, Indices, Table, address, kernel
from ..plan import Slots

_REPEATS, _REORDERS = 1, 2  # two terms share an entry; an item is not at its own place


@kernel
def _by_counting(
    begin: int,
    end: int,
    n_terms: int,
    n_rows: int,
    rows: Table,
    cols: Table,
    items: Table,
    starts: Indices,
    sorted_cols: Columns,
    sorted_items: Indices,
    seen: Indices,
    checks: int,
) -> None:
    """`starts` has a place to spare, which gets the flags `_REPEATS` and `_REORDERS`. `seen` arrives as zeros."""
    starts[0] = moved = in_order = 0
    while in_order + 1 < n_terms and rows[in_order] <= rows[in_order + 1]:
        in_order += 1
    if in_order + 1 >= n_terms:  # sorted already, so each count would wait for the one before
        for row in range(n_rows):
            starts[row + 1] = 0
        for k in range(n_terms):
            starts[rows[k] + 1] = k + 1
        for row in range(n_rows):
            starts[row + 1] = max(starts[row + 1], starts[row])
        for k in range(n_terms):
            sorted_cols[k], sorted_items[k] = cols[k], items[k]
            moved |= k ^ items[k]
    else:
        find_places(rows, n_terms, n_rows, starts, 1)
        for k in range(n_terms):
            place = next_place(starts, rows[k] + 1)
            sorted_cols[place], sorted_items[place] = cols[k], items[k]
            moved |= place ^ items[k]
    starts[n_rows + 1] = _REORDERS if moved else 0
    for row in range(n_rows if checks else 0):
        for e in range(starts[row], starts[row + 1]):
            starts[n_rows + 1] |= _REPEATS * (seen[sorted_cols[e]] == row + 1)
            seen[sorted_cols[e]] = row + 1


class Rows(NamedTuple):
    """Row `r` has the entries `starts[r]` to `starts[r + 1]`.

    `params` has each entry's parameter if its value is just that, and else `slots` makes the values. With neither,
    the values are θ as it stands.
    """

    starts: Array
    cols: Array
    params: Array | None = None
    slots: Slots | None = None


def compress(stored: Explicit, shape: tuple[int, int], n_params: int) -> Rows:
    """Terms that are compressed by rows already are taken as they lie."""
    n = stored.n_terms
    if (
        isinstance(stored, Compressed)
        and stored.axis == ROW
        and n == n_params
        and len(stored.starts) == shape[0] + 1
    ):
        return Rows(stored.starts, stored.indices)
    terms, (kind, col_kind) = stored.listed(), index_types(shape, max(n, n_params))
    plain = are_ones(terms.coefs) and not stored.has_constants
    given = [
        np.ascontiguousarray(a, np.int64)
        for a in (terms.rows, terms.cols, terms.params if plain else np.arange(n))
    ]
    # Repeated entries are merged for speed alone. Where each term has its own parameter, that gains nothing.
    checks = n > n_params and shape[1] <= 8 * n
    starts, cols, items = np.empty(shape[0] + 2, kind), np.empty(n, col_kind), np.empty(n, kind)
    seen = np.zeros(shape[1], kind) if checks else starts  # which is then not read as such
    _by_counting(torch.float32, wide=kind is np.int64, short=col_kind is np.uint16)(
        1, 0, n, shape[0], *map(address, (*given, starts, cols, items, seen)), checks
    )
    flags = starts.item(-1)
    if flags & _REPEATS:
        entry, first = number_groups(terms.rows, terms.cols)
        starts = offsets_of(np.bincount(terms.rows[first], minlength=shape[0])).astype(kind)
        slots = Slots(Listed(entry, entry, terms.params, terms.coefs), len(first))
        return Rows(starts, terms.cols[first].astype(col_kind), slots=slots)
    if plain:
        return Rows(starts[:-1], cols, items if flags & _REORDERS or n != n_params else None)
    entry = np.arange(n)
    return Rows(
        starts[:-1], cols, slots=Slots(Listed(entry, entry, terms.params[items], terms.coefs[items]), n)
    )
