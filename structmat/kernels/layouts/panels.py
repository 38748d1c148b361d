"""Dense-enough patterns: θ is copied into panels, and BLAS does the arithmetic. For any device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array, group_starts
from ...pattern.terms import COL, ROW, Explicit
from ..choice import SAMPLE_STEP, SMALL, Chooser, Layout, Workload
from ..plan import Panels, PanelStyle, Plan, Sizes, Slots
from .runs import SPARE_VALUES, SPARE_VALUES_PER_PARAM, diagonals

PANEL_GRAIN = 32


def _cost(chooser: Chooser, workload: Workload) -> float | None:
    if (rates := workload.rates) is None or (panels := chooser.found(search)) is None:
        return None
    n, area = chooser.n_terms, panels.offsets[-1]
    if area > max(SPARE_VALUES, SPARE_VALUES_PER_PARAM * chooser.n_params) and diagonals(chooser, workload):
        return None
    # A mask's θ is spread into its panels at about the speed of a copy.
    copied = n == chooser.n_params and (n == area or not chooser.explicit.as_runs())
    each = rates.panel_value + (0 if copied else rates.reorder) + workload.width * rates.blas
    return panel_cost(panels) * each + (2 + len(panels.blocks)) * rates.call


def _build(chooser: Chooser) -> Plan:
    panels, terms = cast(Panels, chooser.found(search)), chooser.explicit.cut(ROW, PANEL_GRAIN)
    (top, _, left, right), offsets = panels.blocks.T, panels.offsets
    panel = np.searchsorted(top, terms.first[ROW], side="right") - 1
    width = right - left
    places = terms.flattened((offsets[:-1] - top * width - left)[panel], width[panel])
    inner = chooser.kernels.panels(panels, chooser.shape)
    return chooser.kernels.on_theta(inner, Slots(places, int(offsets[-1])), chooser.n_params)


LAYOUT = Layout(_cost, _build)


def search(chooser: Chooser) -> Panels | None:
    if chooser.n_terms < 16 * chooser.shape[0]:
        return None
    return _find_panels(chooser.explicit, *chooser.shape, chooser.kernels.panel_style)


def _find_panels(terms: Explicit, n_rows: int, n_cols: int, style: PanelStyle) -> Panels | None:
    """The cheapest cover by panels, of 32 to 256 rows or else few, unless it would be mostly zeros."""
    if terms.n_terms < max(SMALL, 4 * n_rows):
        return Panels(np.array([[0, n_rows, 0, n_cols]])) if terms.n_terms >= n_rows * n_cols > 0 else None
    lefts, rights = _extents(terms.take(slice(None, None, SAMPLE_STEP)), n_rows)
    if PANEL_GRAIN * (rights - lefts)[:-1].clip(0).sum(dtype=np.float64) > style.fill * terms.n_terms:
        return None  # as for most graphs, a sample is already too scattered
    lefts, rights = _extents(terms, n_rows)
    lefts, rights = (
        lefts - lefts % style.align,
        np.minimum(-(-(rights + 1) // style.align) * style.align, n_cols),
    )
    heights = (
        (8, 4, 2, 1) if style.most is None else [-(-len(lefts) // k) for k in (style.most // 2, style.most)]
    )
    best = min((_cover(lefts, rights, n_rows, height) for height in heights), key=panel_cost)
    return best if panel_cost(best) <= style.fill * terms.n_terms else None


def _extents(terms: Explicit, n_rows: int) -> tuple[Array, Array]:
    """The first and the last column in each grain of rows."""
    pieces = terms.cut(ROW, PANEL_GRAIN)
    rows, low, high = pieces.first[ROW], pieces.first[COL], pieces.last[COL]
    lefts, rights = np.full(-(-n_rows // PANEL_GRAIN), 2**62), np.full(-(-n_rows // PANEL_GRAIN), -1)
    np.minimum.at(lefts, rows // PANEL_GRAIN, low)
    np.maximum.at(rights, rows // PANEL_GRAIN, high)
    return lefts, rights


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


class PanelPlan(Plan):
    """A plan whose θ is the panels' values. Wrap it in `GatherPlan` to take a pattern's θ."""

    takes_half = keeps_values = True

    def __init__(self, panels: Panels, shape: tuple[int, int]) -> None:
        self.shape = shape
        self.blocks = [
            (*block, offset)
            for block, offset in zip(panels.blocks.tolist(), panels.offsets.tolist(), strict=False)
        ]
        # The widest goes first: in a transposed product it can then overwrite where the others add.
        self.blocks.sort(key=lambda block: block[2] - block[3])
        self.covers_rows = sum(bottom - top for top, bottom, *_ in self.blocks) == shape[0]
        self.covers_cols = self.blocks[0][2:4] == (0, shape[1])
        self.is_whole = len(self.blocks) == 1 and self.covers_rows and self.covers_cols

    def _panels(self, values: Tensor, sizes: Sizes) -> Iterator[tuple[Tensor, slice, slice]]:
        values = values.view(-1) if sizes.matrices == 1 else values.view(sizes.matrices, -1)
        for top, bottom, left, right, offset in self.blocks:
            panel = values.narrow(-1, offset, (bottom - top) * (right - left))
            yield (
                panel.view(*values.shape[:-1], bottom - top, right - left),
                slice(top, bottom),
                slice(left, right),
            )

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        if self.is_whole and sizes.matrices == sizes.features == 1:
            matrix = theta.view(self.shape)
            torch.mm(
                x.view(sizes.batch, -1), matrix if transpose else matrix.T, out=out.view(sizes.batch, -1)
            )
            return
        x, direct = _nodes_last(x, sizes), sizes.batch == 1 or sizes.features == 1
        y = _nodes_last(out, sizes) if direct else x.new_empty((*x.shape[:-1], self.shape[transpose]))
        if not (self.covers_cols if transpose else self.covers_rows):
            y.zero_()
        for number, (panel, rows, cols) in enumerate(self._panels(theta, sizes)):
            if transpose:
                _multiply(x[..., rows], panel, y[..., cols], add=number > 0)
            else:
                _multiply(x[..., cols], panel.mT, y[..., rows], add=False)
        if not direct:
            sizes.view(out).copy_(y.view(sizes.matrices, sizes.batch, sizes.features, -1).mT)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        self._outer(g, x, out, sizes, False)

    def _outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes, add: bool) -> None:
        g, x = _nodes_last(g, sizes), _nodes_last(x, sizes)
        for panel, rows, cols in self._panels(out, sizes):
            _multiply(g[..., rows].mT, x[..., cols], panel, add)


def _nodes_last(data: Tensor, sizes: Sizes) -> Tensor:
    """`(matrices, batch · features, nodes)`, without the first axis for one matrix.

    It is a view if either the batch or the features are 1.
    """
    matrices, batch, features = sizes
    shape = (batch * features, -1) if matrices == 1 else (matrices, batch * features, -1)
    return data.view(shape) if features == 1 else sizes.view(data).mT.reshape(shape)


def _multiply(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    """The `out=` forms are used because autocast leaves them alone."""
    if out.dim() == 2:
        torch.addmm(out, a, b, beta=int(add), out=out)
        return
    result = torch.bmm(a, b, out=out.new_empty(out.shape))
    if add:
        out += result
    else:
        out.copy_(result)
