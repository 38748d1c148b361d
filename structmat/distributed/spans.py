"""Sets of indices as ranges, so that a slab's nodes and parameters take no memory and its runs stay runs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._util.arrays import Array, offsets_of, ragged_range
from .._util.memory import require_memory
from ..pattern.terms import CONSTANT, PARAM, Explicit, Runs

_FIELDS = ("rows", "cols", "params")


class Spans:
    """The indices in `[starts[k], stops[k])`, numbered in order. Spans ascend, and none is empty."""

    def __init__(self, starts: Array, stops: Array) -> None:
        filled = stops > starts
        self.starts, self.stops = starts[filled], stops[filled]
        self.count = int((self.stops - self.starts).sum())

    @staticmethod
    def where(mask: Array) -> Spans:
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        return Spans(edges[::2], edges[1::2])

    @staticmethod
    def covering(store: Explicit, axis: int) -> Spans:
        """The rows, columns or parameters that the terms use."""
        if (runs := store.as_runs()) is not None:
            store = _single_terms(runs, runs.step[axis] > 1)
        starts, stops = np.sort(store.first[axis]), np.sort(store.last[axis]) + 1
        opens = np.ones(len(starts), dtype=bool)
        opens[1:] = starts[1:] > stops[:-1]
        return Spans(np.maximum(starts[opens], 0), stops[np.roll(opens, -1)])

    def complement(self, size: int) -> Spans:
        return Spans(np.append(0, self.stops), np.append(self.starts, size))

    def listed(self) -> Array:
        require_memory(8 * self.count, f"Listing {self.count:,} indices", "Use more ranks.")
        steps = np.ones(self.count, dtype=np.int64)
        steps[offsets_of(self.stops - self.starts)[:-1]] = self.starts - np.append(0, self.stops - 1)[:-1]
        return np.cumsum(steps, out=steps)

    def _shifts(self) -> Array:
        """For each span, an index's number less the index."""
        return offsets_of(self.stops - self.starts)[:-1] - self.starts

    def numbers(self, indices: Array) -> Array:
        """Each index's number, or -1 if it is not in the set."""
        if not self.count:
            return np.full(len(indices), -1)
        if self.stops[-1] <= 4 * len(indices):  # a table is then small, and much faster than a search
            table = np.full(self.stops[-1] + 1, -1)
            table[self.listed()] = np.arange(self.count)
            return table[np.minimum(indices, self.stops[-1])]
        span = np.searchsorted(self.starts, indices, side="right") - 1
        return np.where((span >= 0) & (indices < self.stops[span]), indices + self._shifts()[span], -1)

    def _overlaps(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """For each range, the first span that it meets, and how many."""
        first = np.searchsorted(self.stops, starts, side="right")
        return first, np.searchsorted(self.starts, stops) - first

    def shared_with(self, other: Spans) -> Array:
        """The numbers of the indices that `other` has too."""
        first, counts = self._overlaps(other.starts, other.stops)
        theirs, k = ragged_range(counts)
        mine = first[theirs] + k
        low = np.maximum(self.starts[mine], other.starts[theirs])
        high = np.minimum(self.stops[mine], other.stops[theirs])
        shifts = self._shifts()[mine]
        return Spans(low + shifts, high + shifts).listed()

    def select(self, store: Explicit, axis: int, *, renumber: bool = True) -> Explicit:
        """The terms whose index on `axis` is in the set, with its number in its place. Constants stay."""
        runs = store.as_runs()
        if runs is None:
            terms = store.listed()
            numbers = self.numbers(terms.first[axis])
            kept = (numbers >= 0) | (terms.first[axis] == CONSTANT)
            terms = replace(terms, **{_FIELDS[axis]: numbers}) if renumber else terms
            return terms if kept.all() else terms.take(kept)
        # A run with a long step may pass more spans than it has terms.
        runs = _single_terms(runs, self._overlaps(runs.first[axis], runs.last[axis] + 1)[1] > runs.length)
        first, counts = self._overlaps(runs.first[axis], runs.last[axis] + 1)
        run, k = ragged_range(counts)
        pieces = runs.take(run).clipped(axis, self.starts[first[run] + k], self.stops[first[run] + k])
        if renumber:
            pieces.start[axis] = self.numbers(pieces.start[axis])
        return Runs.joined([pieces, runs.take(runs.params == CONSTANT)]) if axis == PARAM else pieces


def _single_terms(runs: Runs, which: Array) -> Runs:
    """The same terms, with a run for each term of the runs where `which` is true."""
    if not which.any():
        return runs
    terms = runs.take(which).listed()
    return Runs.joined([runs.take(~which), Runs.of(terms.first, (1, 1, 0), 1, terms.coefs)])
