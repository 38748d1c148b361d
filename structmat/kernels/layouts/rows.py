"""Layouts that take any terms: compressed rows, the list as it is, and a graph that lies on its device."""

from __future__ import annotations

import math

import numpy as np

from ..._util.arrays import Array
from ...pattern.terms import Storage
from ..choice import CERTAIN, SAMPLE_STEP, SMALL, Chooser, Layout, Workload
from .runs import SPARE_VALUES

_VALUES_PER_TERM = 4  # planning compressed rows takes about as much memory as this many values
_SHORT_ROWS, _NEARLY_ALL = 16, 0.9


def _cost(chooser: Chooser, workload: Workload) -> float:
    n, rates = chooser.n_terms, workload.rates
    if rates is None or (chooser.explicit.as_runs() and n * _VALUES_PER_TERM > SPARE_VALUES):
        return math.inf  # the last resort
    lanes, untied = workload.width * rates.lane, n == chooser.n_params
    in_order = untied and chooser.kernels.keeps_order(n, chooser.shape, lanes)
    reorder = 0 if in_order else rates.reorder if untied else 2 * rates.reorder
    return (
        n * (rates.row + reorder + lanes * rates.row_term) + sum(chooser.shape) / 2 * lanes * rates.row_node
    )


def is_plain_list(terms: Storage) -> bool:
    return not (terms.is_described or terms.on_device or terms.is_compressed or terms.find_runs())


def mostly_step(index: Array, low: int, high: int) -> bool:
    """Whether, by a sample, nearly all values exceed the one before by `low` to `high`."""
    steps = index[1::SAMPLE_STEP] - index[:-1:SAMPLE_STEP]
    return bool(np.count_nonzero((steps >= low) & (steps <= high)) >= _NEARLY_ALL * len(steps))


def is_scattered(terms: Storage) -> bool:
    """Tables for such terms take a sort, and are then no quicker to derive values with. In order, they are."""
    return is_plain_list(terms) and not all(mostly_step(index, 0, 1) for index in terms.listed().first)


def needs_no_tables(n_terms: int, n_rows: int, most: int) -> bool:
    """For one value per node, tables gain little on a limited number of short rows."""
    return n_terms <= most and n_terms < _SHORT_ROWS * n_rows


def _cost_without_tables(chooser: Chooser, workload: Workload) -> float | None:
    n, terms, most = chooser.n_terms, chooser.terms, chooser.kernels.most_listed
    if workload.width > 1 or most < 0 or terms.is_described or terms.on_device:
        return None
    if chooser.shape[0] == 1 and n < SMALL:
        return CERTAIN  # one selected row, which is used once
    if needs_no_tables(n, chooser.shape[0], most):
        return CERTAIN if is_plain_list(terms) else None
    return CERTAIN if chooser.derives_values and is_scattered(terms) else None


LAYOUT = Layout(_cost, lambda c: c.kernels.rows(c.explicit, c.shape, c.n_params))
LISTED = Layout(_cost_without_tables, lambda c: c.kernels.listed(c.terms.listed(), c.shape, c.n_params))
RESIDENT = Layout(
    lambda c, _: CERTAIN if c.terms.on_device else None,
    lambda c: c.kernels.rows(c.terms, c.shape, c.n_params),
)
