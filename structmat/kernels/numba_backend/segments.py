"""Tables for the sweep kernels: diagonal runs, regrouped by the output that they add to.

The output is cut into *segments*, over each of which the same runs (its *taps*) are active. A kernel then
sums all taps in registers and writes each output once. A tap multiplies two arrays: θ and x for a
product, g and x for dθ.
"""

from __future__ import annotations

import numpy as np

from ..._util.arrays import Array, group_starts, offsets_of, ragged_range, sort_order
from ...pattern.terms import Runs
from ...simd.launch import address

# A segment's record. Taps from FIRST to FIXED walk along both arrays. Those from FIXED to STOP take one
# element of the first array, or 1 where its place is -1. With ADD, the segment adds to the output.
START, LENGTH, FIRST, FIXED, STOP, ADD = range(6)
RECORD = 6


class Segments:
    """Runs whose axes are (output, first array, second array), as segments grouped into tasks.

    Each `cell` consecutive outputs belong to one task: in order, or with `follow`, to the task of
    `follow` places in the first array that holds the cell's first tap.
    """

    def __init__(self, runs: Runs, n_out: int, cell: int, n_tasks: int, follow: int | None = None) -> None:
        cells = np.arange(0, n_out, cell)
        ends = runs.start[0] + runs.length
        cuts = np.sort(np.concatenate([cells, runs.start[0], ends, [n_out]]))
        cuts = cuts[group_starts(cuts)]
        first, stop = np.searchsorted(cuts, runs.start[0]), np.searchsorted(cuts, ends)
        vectors = offsets_of(-(-np.diff(cuts) // 16))
        if (vectors[stop] - vectors[first]).sum() <= 3 * (-(-runs.length // 16)).sum():
            run, k = ragged_range(stop - first)
            segment, starts, lengths = first[run] + k, cuts[:-1], np.diff(cuts)
            adds = np.arange(len(starts)) < 0
            runs = runs.take(run)
        else:
            # Staggered runs (a wide band) would shred the output. Clear each cell, and add run by run.
            runs = runs.cut(0, cell)
            segment = len(cells) + np.arange(len(runs.length))
            starts = np.concatenate([cells, runs.start[0]])
            lengths = np.concatenate([np.minimum(cell, n_out - cells), runs.length])
            adds = np.arange(len(starts)) >= len(cells)
        places = runs.start[1:] + (starts[segment] - runs.start[0]) * runs.step[1:]
        kind = 2 * segment + (runs.step[1] == 0)
        order = sort_order(kind)
        bounds = offsets_of(np.bincount(kind, minlength=2 * len(starts)))
        owner = np.arange(len(cells))
        if follow is not None:
            owner = owner * n_tasks // max(len(cells), 1)
            backwards = order[::-1]
            owner[starts[segment[backwards]] // cell] = places[0][backwards] // follow
        task = owner[starts // cell]
        records = np.stack([starts, lengths, bounds[:-1:2], bounds[1::2], bounds[2::2], adds], 1)
        self.arrays: tuple[Array, ...] = (
            offsets_of(np.bincount(task, minlength=n_tasks)),
            np.ascontiguousarray(records[sort_order(task)]),
            np.ascontiguousarray(places.T[order]),
            runs.coefs[order],
        )
        #: Each task's first segment, the segments' records, each tap's two places, and its coefficient.
        self.addresses = tuple(map(address, self.arrays))
