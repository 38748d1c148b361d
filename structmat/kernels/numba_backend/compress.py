"""Compressed rows by a counting sort, which is all the planning that most graphs need."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ..._util.arrays import Array, index_type, number_groups, offsets_of
from ...pattern.terms import Listed, are_ones
from ...simd.launch import Indices, Table, address, kernel
from ..plan import Slots
from .row_kernels import AHEAD


@kernel
def _by_counting(
    begin: int,
    end: int,
    n_terms: int,
    n_rows: int,
    rows: Table,
    cols: Table,
    items: Table,
    starts: Table,
    sorted_cols: Indices,
    sorted_items: Indices,
    seen: Indices,
    checks: int,
) -> None:
    """`starts` has two places to spare, of which the last is set if two terms share an entry. All arrive as zeros."""
    for k in range(n_terms):
        starts[rows[k] + 2] += 1
    for row in range(n_rows):
        starts[row + 2] += starts[row + 1]
    for k in range(n_terms):
        place = starts[rows[k] + 1]
        starts[rows[k] + 1] = place + 1
        sorted_cols[place], sorted_items[place] = cols[k], items[k]
    starts[n_rows + 1] = 0
    for row in range(n_rows if checks else 0):
        for e in range(starts[row], starts[row + 1]):
            starts[n_rows + 1] |= seen[sorted_cols[e]] == row + 1
            seen[sorted_cols[e]] = row + 1


class Compressed(NamedTuple):
    """Row `r` has the distinct entries `starts[r]` to `starts[r + 1]`. `cols` and `params` are padded by `AHEAD`.

    `params` has each entry's parameter if its value is just that, and else `slots` makes the values.
    """

    starts: Array
    cols: Array
    params: Array | None
    slots: Slots | None


def compress(terms: Listed, shape: tuple[int, int], n_params: int) -> Compressed:
    n, dtype = terms.n_terms, index_type(shape[0] + 1, shape[1], n_params, terms.n_terms)
    plain = are_ones(terms.coefs) and not terms.has_constants
    given = [
        np.ascontiguousarray(a, np.int64)
        for a in (terms.rows, terms.cols, terms.params if plain else np.arange(n))
    ]
    checks = shape[1] <= 8 * n  # terms that share an entry are merged for speed alone
    starts, (cols, items), seen = (
        np.zeros(shape[0] + 2, np.int64),
        np.zeros((2, n + AHEAD), dtype),
        np.zeros(shape[1] * checks, dtype),
    )
    _by_counting(torch.float32, wide=dtype is np.int64)(
        1, 0, n, shape[0], *map(address, (*given, starts, cols, items, seen)), checks
    )
    if starts[-1]:
        entry, first = number_groups(terms.rows, terms.cols)
        starts = offsets_of(np.bincount(terms.rows[first], minlength=shape[0]))
        slots = Slots(Listed(entry, entry, terms.params, terms.coefs), len(first))
        return Compressed(starts, np.pad(terms.cols[first].astype(dtype), (0, AHEAD)), None, slots)
    if plain:
        return Compressed(starts[:-1], cols, items, None)
    entry, order = np.arange(n), items[:n]
    return Compressed(
        starts[:-1],
        cols.copy(),
        None,
        Slots(Listed(entry, entry, terms.params[order], terms.coefs[order]), n),
    )
