"""One walk over a pattern's terms that finds the pairs of groups which they join. Runs are not listed for it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros

from ..._util.arrays import Array
from ...pattern.terms import Explicit, Listed, are_ones, ones
from ...simd.launch import Table, address, inline, kernel

_SCRAMBLE = 0x2545F4914F6CDD1D  # odd, with well mixed bits
_PAIRS_PER_GROUP, _GROWTH = 16, 8
_WORD = 32


@inline
def _number(row: int, col: int, slots: Any, mask: int, pairs: Any, counts: Any) -> int:
    """A pair's number, by first appearance. A slot of the hash table holds that plus one, or zero."""
    slot = ((row * _SCRAMBLE + col) * _SCRAMBLE >> 30) & mask
    while slots[slot]:
        number = slots[slot] - 1
        if pairs[2 * number] == row and pairs[2 * number + 1] == col:
            return number
        slot = (slot + 1) & mask
    number = counts[0]
    pairs[2 * number], pairs[2 * number + 1] = row, col
    slots[slot] = counts[0] = number + 1
    return number


@inline
def _differing(labels: Any, first: int, second: int) -> int:
    """A bit for each of `_WORD` pairs of labels. Most pairs of pixels lie in one region, and are passed in vectors."""
    bits = 0
    for k in range(_WORD):
        bits |= (labels[first + k] != labels[second + k]) << k
    return bits


@kernel
def _walk(
    begin: int,
    end: int,
    n_items: int,
    rows: Table,
    cols: Table,
    params: Table,
    in_runs: int,
    steps: Table,
    lengths: Table,
    labels: Table,
    self_loops: int,
    room: int,
    slots: Table,
    pairs: Table,
    counts: Table,
    kept_pairs: Table,
    kept_params: Table,
    stops: Table,
) -> None:
    """`counts` gets the numbers of pairs and of kept terms. The walk ends early once the pairs fill their `room`."""
    kept, last_row, last_col, number = 0, -1, -1, 0
    length, down, across, along = 1, 0, 0, 0
    for item in range(n_items):
        if in_runs:
            length, down, across = lengths[item], steps[item], steps[n_items + item]
            along = steps[2 * n_items + item]
        first_row, first_col, first_param = rows[item], cols[item], params[item]
        for low in range(0, length, _WORD):
            count = min(_WORD, length - low)
            chosen = (1 << count) - 1
            if count == _WORD and down == across == 1 and not self_loops:
                chosen = _differing(labels, first_row + low, first_col + low)
            while chosen:
                k = low + trailing_zeros(chosen)
                chosen &= chosen - 1
                row, col = labels[first_row + k * down], labels[first_col + k * across]
                if (row == col and not self_loops) or row | col < 0:
                    continue
                if row != last_row or col != last_col:
                    number, last_row, last_col = (
                        _number(row, col, slots, 2 * room - 1, pairs, counts),
                        row,
                        col,
                    )
                    if counts[0] == room:
                        return
                kept_pairs[kept], kept_params[kept] = number, first_param + k * along
                kept += 1
        stops[item] = kept
    counts[1] = kept


def walk(stored: Explicit, labels: Array, self_loops: bool, n_groups: int) -> tuple[Array, Array, Listed]:
    """The rows and columns of the distinct pairs of groups, and the terms that are kept, each in its pair's row."""
    runs, n_items = stored.as_runs(), len(stored.coefs)
    rows, cols, params, steps, lengths = (
        np.ascontiguousarray(table, np.int64)
        for table in (*stored.first, *((runs.step, runs.length) if runs else ((), ())))
    )
    numbers, kept_params = np.empty(stored.n_terms, np.int64), np.empty(stored.n_terms, np.int64)
    stops, most = np.empty(n_items, np.int64), _PAIRS_PER_GROUP * n_groups
    while True:
        room = 1 << min(most, stored.n_terms).bit_length()
        slots, pairs, counts = (
            np.zeros(2 * room, np.int64),
            np.empty((room, 2), np.int64),
            np.zeros(2, np.int64),
        )
        _walk(torch.float32)(
            1,
            0,
            n_items,
            *map(address, (rows, cols, params)),
            runs is not None,
            *map(address, (steps, lengths, labels)),
            self_loops,
            room,
            *map(address, (slots, pairs, counts, numbers, kept_params, stops)),
        )
        if counts[0] < room:
            break
        most = _GROWTH * room
    (n_pairs, kept), unit = counts.tolist(), are_ones(stored.coefs)
    numbers, kept_params = numbers[:kept], kept_params[:kept]
    coefs = ones(kept) if unit else stored.coefs.repeat(np.diff(stops, prepend=0))
    kept_params = kept_params if 2 * kept > stored.n_terms else kept_params.copy()  # lets the rest go
    return pairs[:n_pairs, 0], pairs[:n_pairs, 1], Listed(numbers, numbers, kept_params, coefs)
