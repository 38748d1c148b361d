"""The entries between groups of nodes, and which terms each of them sums."""

from __future__ import annotations

import numpy as np

from ..._util.arrays import Array, number_groups
from ...kernels import resolve
from ...pattern.structure import Structure
from ...pattern.terms import Explicit, Listed, compacted, require_terms


def coarsened(s: Structure, labels: Array, self_loops: bool) -> tuple[Structure, Listed]:
    """The entries of P·W·Pᵀ with a parameter each, row-major, and W's terms with their entry as row and column."""
    if s.terms.source is not None:
        result, terms = coarsened(s.terms.source, labels, self_loops)
        sums = Structure((result.n_params,) * 2, s.terms.source.n_params, terms)
        return result, s.terms.derived(sums, s.n_params).terms.listed()
    require_terms(s.n_terms, "Coarsening this pattern", 50)
    n_groups = int(labels.max(initial=-1)) + 1
    if resolve("auto", "cpu") == "numba":
        from .walk import walk

        rows, cols, terms = walk(s.terms.explicit(), labels, self_loops, n_groups)
    else:
        rows, cols, terms = _listing(s.terms.explicit(), labels, self_loops)
    entry, first = number_groups(rows, cols)
    entries = compacted(Listed.untied(rows[first], cols[first]), (n_groups, n_groups))
    entry = entry.take(terms.rows)
    return Structure((n_groups, n_groups), len(first), entries, True), Listed(
        entry, entry, terms.params, terms.coefs
    )


def _listing(stored: Explicit, labels: Array, self_loops: bool) -> tuple[Array, Array, Listed]:
    """As `walk`, where Numba does not work, with a pair for each term."""
    terms = stored.listed()
    rows, cols = labels[terms.rows], labels[terms.cols]
    kept = np.flatnonzero((rows >= 0) & (cols >= 0) & (self_loops or rows != cols))
    pairs = np.arange(len(kept))
    return rows[kept], cols[kept], Listed(pairs, pairs, terms.params[kept], terms.coefs[kept])
