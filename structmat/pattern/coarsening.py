"""The entries between groups of nodes, and which terms each of them sums."""

from __future__ import annotations

import numpy as np

from .._util.arrays import Array, group_starts, number_groups
from .structure import Structure
from .terms import COL, ROW, Listed, Storage, compacted, require_terms


def coarsened(s: Structure, labels: Array, self_loops: bool) -> tuple[Structure, Listed]:
    """The entries of P·W·Pᵀ with a parameter each, row-major, and W's terms with their entry as the row."""
    if s.terms.source is not None:
        result, terms = coarsened(s.terms.source, labels, self_loops)
        sums = Structure((result.n_params, s.shape[1]), s.terms.source.n_params, terms)
        return result, s.terms.derived(sums, s.n_params).terms.listed()
    terms = _candidates(s.terms, labels, self_loops)
    rows, cols = labels[terms.rows], labels[terms.cols]
    kept = (rows >= 0) & (cols >= 0) & (self_loops or rows != cols)
    if not kept.all():
        kept = np.flatnonzero(kept)
        terms, rows, cols = terms.take(kept), rows[kept], cols[kept]
    # Terms that follow one another often join the same two groups, and only the first of them is sorted.
    heads = np.flatnonzero(group_starts(rows, cols))
    rows, cols = rows[heads], cols[heads]
    entry, first = number_groups(rows, cols)
    shape = (int(labels.max(initial=-1)) + 1,) * 2
    entries = compacted(Listed.untied(rows[first], cols[first]), shape)
    entry = entry.repeat(np.diff(heads, append=terms.n_terms))
    return Structure(shape, len(first), entries, True), Listed(entry, terms.cols, terms.params, terms.coefs)


def _candidates(terms: Storage, labels: Array, self_loops: bool) -> Listed:
    runs = terms.as_runs()
    if not self_loops and runs and runs.is_diagonal:
        offsets = runs.start[COL] - runs.start[ROW]
        distinct = np.unique(offsets)
        if 0 < len(distinct) * len(labels) <= 8 * runs.n_terms:
            found = []
            for offset in distinct.tolist():
                low, high = max(0, -offset), len(labels) - max(0, offset)
                rows = low + np.flatnonzero(labels[low:high] != labels[low + offset : high + offset])
                found.append(runs.take(offsets == offset).row_reader()(rows))
            return Listed.joined(found)
    require_terms(terms.n_terms, "Coarsening this pattern", 100)
    return terms.listed()
