"""The entries of either or both of two structures, found from the ends of their stretches along rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._util.arrays import Array, group_starts, offsets_of, ragged_range, sort_order
from .._util.checks import as_int
from .structure import Structure
from .terms import COL, ROW, Explicit, Listed, Runs, compacted, require_terms

#: From whether a place is in the first set and whether it is in the second, to whether it is in the result.
Rule = Callable[[Array, Array], Array]

_MIN_RUN_LENGTH = 8  # shorter stretches take less memory as compressed rows
_SPAN_BYTES = 200


class Spans(NamedTuple):
    """Span `i` has the places from `starts[i]` up to `stops[i]` on `lines[i]`, which is a row or a diagonal."""

    lines: Array
    starts: Array
    stops: Array

    def places(self) -> tuple[Array, Array]:
        """Each place's line, and where it is on that."""
        lengths = self.stops - self.starts
        require_terms(lengths.sum(dtype=np.float64), "Combining these patterns", _SPAN_BYTES)
        span, k = ragged_range(lengths)
        return self.lines[span], self.starts[span] + k


def combined(a: Structure, b: Structure, rule: Rule) -> Structure:
    """One parameter per entry, row-major. Long stretches stay runs, which the kernels read in θ's order."""
    spans = _swept(_along_rows(a), _along_rows(b), rule)
    lengths = spans.stops - spans.starts
    as_int(int(lengths.sum(dtype=np.float64)), "The number of entries")
    firsts = offsets_of(lengths)
    terms: Explicit
    if firsts[-1] >= _MIN_RUN_LENGTH * len(lengths):
        terms = Runs.of((spans.lines, spans.starts, firsts[:-1]), (0, 1, 1), lengths)
    else:
        terms = compacted(Listed.untied(*spans.places()), a.shape)
    return Structure(a.shape, firsts[-1], terms, True)


def _along_rows(s: Structure) -> list[Spans]:
    """The entries, some perhaps several times. Runs along rows or down diagonals are never listed."""
    terms, found = (s.terms.source or s).terms.explicit(), []
    if runs := terms.as_runs():
        is_along, is_down = ((runs.step[ROW] == down) & (runs.step[COL] == 1) for down in (0, 1))
        along, terms = runs.take(is_along), runs.take(~(is_along | is_down))
        found = [Spans(along.start[ROW], along.start[COL], along.start[COL] + along.length)]
        found.append(_of_diagonals(runs.take(is_down)))
    require_terms(terms.n_terms, "Combining these patterns", _SPAN_BYTES)
    rest = terms.listed()
    return [*found, Spans(rest.rows, rest.cols, rest.cols + 1)]


def _of_diagonals(runs: Runs) -> Spans:
    """A span starts at an entry that has none to its left, and ends at one that has none to its right."""
    diagonals = Spans(runs.start[COL] - runs.start[ROW], runs.start[ROW], runs.start[ROW] + runs.length)
    ends = []
    for shift in (1, -1):
        shifted = diagonals._replace(lines=diagonals.lines + shift)
        offsets, rows = _swept([diagonals], [shifted], np.greater).places()
        order = sort_order(rows)
        ends.append((rows + offsets)[order])
    return Spans(rows[order], ends[0], ends[1] + 1)


def _swept(a: Sequence[Spans], b: Sequence[Spans], rule: Rule) -> Spans:
    """The longest spans on which `rule` holds, in order."""
    lines, starts, stops = map(np.concatenate, zip(*a, *b, strict=True))
    lines, edges = np.tile(lines, 2), np.concatenate([starts, stops])
    order, in_a = sort_order(lines, edges), sum(len(spans.lines) for spans in a)
    lines, edges = lines[order], edges[order]
    counts = [in_a, len(starts) - in_a] * 2
    last = np.flatnonzero(np.roll(group_starts(lines, edges), -1))  # of the edges at one place
    inside = [
        np.repeat(np.array(steps, np.int8), counts)[order].cumsum()[last] > 0
        for steps in ([1, 0, -1, 0], [0, 1, 0, -1])
    ]
    turns = last[np.diff(rule(*inside), prepend=False)]
    return Spans(lines[turns[::2]], edges[turns[::2]], edges[turns[1::2]])
