"""Ways to lay out a structure's terms for kernels. This is analysis in NumPy, shared by the backends."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._util.arrays import Array, group_starts, number_groups, offsets_of
from ..pattern.storage import COL, CONSTANT, PARAM, ROW, Listed, Runs, Store, concatenate, diagonal_runs, ones

# Below this mean length, walking runs costs more than loading indices.
MIN_RUN_LENGTH = 10
# Below this many terms the layout does not matter, so nothing is converted.
SMALL = 4096


class Slots(NamedTuple):
    """How θ fills a layout's array of `size` values: `values[row] += coef * theta[param]`.

    The columns of `terms` mean nothing.
    """

    terms: Store
    size: int


class Diagonals(NamedTuple):
    """Runs down diagonals. They read θ itself if `slots` is `None`, and otherwise those values."""

    runs: Runs
    slots: Slots | None


def find_diagonals(store: Store) -> Diagonals | None:
    """The terms as long diagonal runs, if they are such, however they are stored."""
    n_terms = store.n_terms
    if isinstance(store, Runs):
        if store.is_diagonal:
            worthwhile = n_terms < SMALL or n_terms >= MIN_RUN_LENGTH * len(store.length)
            return Diagonals(store, None) if worthwhile else None
        if store.length[store.step[ROW] == 0].sum() > n_terms / 4:
            return None
    terms = store.listed()
    if n_terms < SMALL or not _continues_diagonally(terms):
        return None
    offsets = terms.cols - terms.rows
    entry, first = number_groups(offsets, terms.rows)
    entries = diagonal_runs(
        Listed(terms.rows[first], terms.cols[first], np.arange(len(first)), ones(len(first))), 1
    )
    if len(first) < MIN_RUN_LENGTH * len(entries.length):
        return None
    if len(first) == n_terms:  # θ may already be in an order that needs no gathering
        ordered = terms.take(first)
        fixed = ordered.params == CONSTANT
        for step in (1, 0):
            parts = [diagonal_runs(ordered.take(~fixed), step), diagonal_runs(ordered.take(fixed), 0)]
            direct = concatenate(parts)
            if isinstance(direct, Runs) and len(direct.length) <= 2 * len(entries.length):
                return Diagonals(direct, None)
    return Diagonals(entries, Slots(Listed(entry, entry, terms.params, terms.coefs), len(first)))


def _continues_diagonally(terms: Listed) -> bool:
    """A quick test on a sample of rows: do most entries have their lower right neighbour?"""
    stride = 31 if terms.n_terms > 50 * SMALL else 3
    phase = terms.rows % stride
    upper, lower = terms.take(phase == 0), terms.take(phase == 1)
    base = int(terms.cols.max()) + 2
    if not (upper.n_terms and lower.n_terms):
        return not upper.n_terms
    wanted, found = np.sort((upper.rows + 1) * base + upper.cols + 1), np.sort(lower.rows * base + lower.cols)
    return (found.take(np.searchsorted(found, wanted), mode="clip") == wanted).mean() > 0.6


class Panels(NamedTuple):
    """Dense blocks, each of whole rows, stored row-major one after another. Rows in none are empty.

    `blocks` is `(panels, 4)`: first row, end row, first column, end column.
    """

    blocks: Array

    @property
    def offsets(self) -> Array:
        top, bottom, left, right = self.blocks.T
        return offsets_of((bottom - top) * (right - left))

    def slots(self, store: Store) -> Slots:
        top, _, left, right = self.blocks.T
        offsets = self.offsets
        if isinstance(store, Runs):
            store = store.cut(ROW, PANEL_GRAIN)
        rows, cols = store.start[:PARAM] if isinstance(store, Runs) else (store.rows, store.cols)
        panel = np.searchsorted(top, rows, side="right") - 1
        width = (right - left)[panel]
        place = offsets[panel] + (rows - top[panel]) * width + cols - left[panel]
        if isinstance(store, Listed):
            return Slots(Listed(place, place, store.params, store.coefs), int(offsets[-1]))
        stride = store.step[ROW] * width + store.step[COL]
        runs = Runs.of((place, 0, store.params), (stride, 0, store.step[PARAM]), store.length, store.coefs)
        return Slots(runs, int(offsets[-1]))


PANEL_GRAIN = 32


class PanelStyle(NamedTuple):
    """What suits a device's BLAS."""

    fill: int = 16  # the most values a term
    most: int | None = None  # the most panels
    align: int = 1  # columns start and end at multiples of this


def find_panels(store: Store, n_rows: int, n_cols: int, style: PanelStyle) -> Panels | None:
    """The cheapest cover by panels, of 32 to 256 rows or else few, unless it would be mostly zeros."""
    if store.n_terms < max(SMALL, 4 * n_rows):
        return Panels(np.array([[0, n_rows, 0, n_cols]])) if store.n_terms >= n_rows * n_cols > 0 else None
    if isinstance(store, Runs):
        pieces = store.cut(ROW, PANEL_GRAIN)
        rows, low, high = pieces.start[ROW], pieces.start[COL], pieces.last[COL]
    else:
        rows, low, high = store.rows, store.cols, store.cols
    lefts, rights = np.full(-(-n_rows // PANEL_GRAIN), 2**62), np.full(-(-n_rows // PANEL_GRAIN), -1)
    np.minimum.at(lefts, rows // PANEL_GRAIN, low)
    np.maximum.at(rights, rows // PANEL_GRAIN, high)
    lefts, rights = (
        lefts - lefts % style.align,
        np.minimum(-(-(rights + 1) // style.align) * style.align, n_cols),
    )
    heights = (
        (8, 4, 2, 1) if style.most is None else [-(-len(lefts) // k) for k in (style.most // 2, style.most)]
    )
    best = min((_cover(lefts, rights, n_rows, height) for height in heights), key=panel_cost)
    return best if panel_cost(best) <= style.fill * store.n_terms else None


def panel_cost(panels: Panels) -> float:
    """The panels' area, with each made taller by what BLAS loses on a flat one."""
    top, bottom, left, right = panels.blocks.T.astype(np.float64)
    return float(((bottom - top + 24) * (right - left) + 2000).sum())


def _cover(lefts: Array, rights: Array, n_rows: int, group: int) -> Panels:
    heads = np.arange(0, len(lefts), group)
    left, right = np.minimum.reduceat(lefts, heads), np.maximum.reduceat(rights, heads)
    first = np.flatnonzero(group_starts(left, right))  # neighbours with the same columns become one panel
    top = heads[first] * PANEL_GRAIN
    blocks = np.stack([top, np.append(top[1:], n_rows), left[first], right[first]], 1)
    return Panels(blocks[right[first] > left[first]])
