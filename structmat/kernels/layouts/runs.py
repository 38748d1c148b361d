"""Runs down diagonals, which need no index per term: grids, bands and narrow stencils."""

from __future__ import annotations

from typing import NamedTuple, cast

import numpy as np

from ..._util.arrays import number_groups
from ...pattern.terms import ROW, Explicit, Listed, Runs
from ..choice import SMALL, Chooser, Layout, Workload
from ..plan import Plan, Slots

# Below this mean length, walking runs costs more than loading indices.
MIN_RUN_LENGTH = 10
# Runs need no memory for their terms. Another layout must be this much faster, and may take this many
# values, or this many per parameter.
MARGIN, SPARE_VALUES, SPARE_VALUES_PER_PARAM = 1.2, 1 << 24, 8
# Places from 0 to 1 that are evenly spread, but have no period that a pattern could share.
_SAMPLE = np.arange(1, 129) * (5**0.5 - 1) / 2 % 1
_BUCKETS = 1 << 14


class Diagonals(NamedTuple):
    """Runs down diagonals. They read θ itself if `slots` is `None`, and otherwise those values."""

    runs: Runs
    slots: Slots | None


def diagonals(chooser: Chooser, workload: Workload) -> Diagonals | None:
    if chooser.terms.is_compressed and (rates := workload.rates):
        # Long rows are quicker as they lie, and what a search finds would take several times their memory.
        n, nodes = chooser.n_terms, sum(chooser.shape) / 2
        if n * rates.row_term + nodes * rates.row_node < n * rates.run_term / MARGIN:
            return None
    return None if workload.wide_nodes and not chooser.explicit.as_runs() else chooser.found(_search)


def _cost(chooser: Chooser, workload: Workload) -> float | None:
    if (rates := workload.rates) is None or (found := diagonals(chooser, workload)) is None:
        return None
    runs, n = found.runs, chooser.n_terms
    sweep = workload.width * rates.lane * (runs.n_terms * rates.run_term + len(runs.length) * rates.run)
    return (sweep + (0 if found.slots is None else n * rates.reorder)) / MARGIN if n >= SMALL else 0


def _build(chooser: Chooser) -> Plan:
    (runs, slots), kernels = cast(Diagonals, chooser.found(_search)), chooser.kernels
    if slots is None:
        return kernels.runs(runs, chooser.shape, chooser.n_params)
    return kernels.on_theta(kernels.runs(runs, chooser.shape, slots.size), slots, chooser.n_params)


LAYOUT = Layout(_cost, _build)


def _search(chooser: Chooser) -> Diagonals | None:
    if 2 * chooser.n_terms >= chooser.shape[0] * chooser.shape[1] and not chooser.explicit.as_runs():
        return None  # half full: panels will do, and the search is slow
    found = _find_diagonals(chooser.explicit)
    if found is None:
        return None
    n_values = chooser.n_params if found.slots is None else found.slots.size
    return found if chooser.kernels.sweeps_well(found.runs, n_values) else None


def are_long_diagonals(runs: Runs) -> bool:
    return runs.is_diagonal and (runs.n_terms < SMALL or runs.n_terms >= MIN_RUN_LENGTH * len(runs.length))


def _find_diagonals(stored: Explicit) -> Diagonals | None:
    """The terms as long diagonal runs, if they are such, however they are stored."""
    n_terms = stored.n_terms
    if runs := stored.as_runs():
        if runs.is_diagonal:
            return Diagonals(runs, None) if are_long_diagonals(runs) else None
        if runs.length[runs.step[ROW] == 0].sum() > n_terms / 4:
            return None
    terms = stored.listed()
    if n_terms < SMALL or not _continues_diagonally(terms):
        return None
    entry, first = number_groups(terms.cols - terms.rows, terms.rows)
    entries = Runs.down_diagonals(Listed.untied(terms.rows[first], terms.cols[first]), 1)
    if len(first) < MIN_RUN_LENGTH * len(entries.length):
        return None
    if len(first) == n_terms:  # θ may already be in an order that needs no gathering
        ordered = terms.take(first)
        for step in (1, 0):
            direct = Runs.down_diagonals(ordered, step)
            if len(direct.length) <= 2 * len(entries.length):
                return Diagonals(direct, None)
    return Diagonals(entries, Slots(Listed(entry, entry, terms.params, terms.coefs), len(first)))


def _continues_diagonally(terms: Listed) -> bool:
    """A quick test on a sample of terms: do most have their lower right neighbour?"""
    sample = (_SAMPLE * terms.n_terms).astype(np.int64)
    rows, cols = terms.rows[sample] + 1, terms.cols[sample] + 1
    is_wanted = np.zeros(_BUCKETS, bool)
    is_wanted[rows & _BUCKETS - 1] = True
    near = is_wanted.take(terms.rows & _BUCKETS - 1).nonzero()[0]
    keys, wanted = np.sort((terms.rows[near] << 32) + terms.cols[near]), (rows << 32) + cols
    if not len(keys):
        return False
    found = keys.take(keys.searchsorted(wanted), mode="clip") == wanted
    return int(np.count_nonzero(found)) > 0.7 * len(sample)
