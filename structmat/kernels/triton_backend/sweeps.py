"""The plan for diagonal runs: grids, bands and stencils."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from ..._util.arrays import offsets_of, sort_order
from ...pattern.terms import COL, CONSTANT, PARAM, ROW, Runs
from ..gathered import groups
from ..plan import Plan, Sizes
from .launch import (
    FEW_FEATURES,
    LANES,
    TILE,
    ceil_div,
    launch,
    power_of_two,
    room_for_sums,
    share_blocks,
    vector_size,
)
from .sums import VectorSums
from .sweep_kernels import sweep_outer, sweep_product
from .tables import Tables

MIN_CELL, MAX_CELL = 32, 512


def _cell_size(runs: Runs) -> int:
    """About the runs' mean length. In a longer cell, most of each tap's loads would be masked."""
    return max(MIN_CELL, power_of_two(runs.n_terms // max(1, len(runs.length)) // 2 + 1, MAX_CELL))


class Sweep:
    """Runs whose axes are (output, first array, second array), as the cells and taps that kernels read.

    With `follow`, cells run in the order of the first array, so that those which read it share the cache.
    """

    def __init__(self, tables: Tables, runs: Runs, n_out: int, cell: int, follow: bool = False) -> None:
        self.n_out, self.cell, self.n_cells = n_out, cell, ceil_div(n_out, cell)
        taps = runs.cut(0, cell)
        taps = taps.take(sort_order(taps.start[0] // cell))
        bounds = offsets_of(np.bincount(taps.start[0] // cell, minlength=self.n_cells))
        cells = np.stack([np.arange(self.n_cells) * cell, bounds[:-1], bounds[1:]], 1)
        if follow:
            cells = cells[sort_order(np.append(taps.start[1], 0)[bounds[:-1]])]
        records = np.stack([taps.start[0], taps.length, *taps.start[1:], taps.step[1]], 1)
        self.table = (
            tables.indices(cells),
            tables.indices(records),
            tables.coefficients(taps.coefs),
            self.n_cells,
        )

    def _tile(self, sizes: Sizes) -> tuple[int, int, int]:
        """Tiles in a cell, and a tile's nodes and lanes. It is long on the axis that is contiguous."""
        most = LANES if sizes.features >= FEW_FEATURES else max(4, TILE // self.cell)
        lanes = power_of_two(sizes.batch * sizes.features, most)
        nodes = min(self.cell, TILE // lanes)
        return self.cell // nodes, nodes, lanes

    def product(
        self,
        out: Tensor,
        theta: Tensor,
        x: Tensor,
        n_source: int,
        sizes: Sizes,
        constants: bool,
        subtracts: bool = False,
    ) -> None:
        (split, nodes, lanes), width = self._tile(sizes), sizes.batch * sizes.features
        launch(
            sweep_product,
            sizes.matrices * self.n_cells * split * ceil_div(width, lanes),
            nodes * lanes // 4,
            *(out, theta, x, *self.table, self.n_out, n_source, theta.shape[-1]),
            *(int(constants), width, sizes.features),
            SUBTRACT=subtracts,
            ALIGN=vector_size(sizes.features, x),
            SPLIT=split,
            NODES=nodes,
            LANES=lanes,
        )

    def _dots(
        self, out: Tensor | None, g: Tensor, x: Tensor, shape: tuple[int, int], sizes: Sizes, subtracts: bool
    ) -> Tensor:
        """Sums for each chunk of lanes: of each place, in `out` if one chunk will do, or else of each tile."""
        split, nodes, lanes = self._tile(sizes)
        blocks = ceil_div(sizes.batch * sizes.features, lanes)
        chunks, span = share_blocks(blocks, sizes.matrices * self.n_cells * split)
        if out is None:
            dots = room_for_sums(x, sizes.matrices, chunks, self.n_cells, split)
        else:
            dots = out if chunks == 1 else room_for_sums(x, sizes.matrices, chunks, self.n_out)
        launch(
            sweep_outer,
            sizes.matrices * chunks * self.n_cells * split,
            nodes * lanes // 4,
            *(dots, g, x, *self.table, self.n_out, *shape, chunks, span),
            *(sizes.batch * sizes.features, sizes.features),
            TOTAL=out is None,
            SUBTRACT=subtracts,
            ALIGN=vector_size(sizes.features, x),
            SPLIT=split,
            NODES=nodes,
            LANES=lanes,
        )
        return dots

    def outer(
        self, out: Tensor, g: Tensor, x: Tensor, shape: tuple[int, int], sizes: Sizes, subtracts: bool
    ) -> None:
        dots = self._dots(out, g, x, shape, sizes, subtracts)
        if dots is not out:
            out.view(sizes.matrices, -1).copy_(dots.sum(1))

    def totals(self, g: Tensor, x: Tensor, shape: tuple[int, int], sizes: Sizes) -> Tensor:
        """`(matrices, cells)`: what `outer` would give, summed over each cell."""
        return self._dots(None, g, x, shape, sizes, False).sum((1, 3))


def sweep_along(tables: Tables, runs: Runs, axes: tuple[int, int, int], n_out: int) -> Sweep:
    return Sweep(tables, runs.with_axes(*axes), n_out, _cell_size(runs), follow=axes[0] == PARAM)


class _SharedRuns:
    """dθ of the runs that stay on one parameter: each tap gets a cell to itself, whose total is a summand."""

    def __init__(self, tables: Tables, runs: Runs, n_params: int, add: bool) -> None:
        cell = _cell_size(runs)
        taps = runs.cut(ROW, cell)
        taps = taps.take(sort_order(taps.start[ROW] // cell))
        numbers = np.arange(len(taps.length))
        apart = Runs.of((numbers * cell, *taps.start[:PARAM]), (1, 1, 1), taps.length)
        self.sweep = Sweep(tables, apart, len(numbers) * cell, cell)
        self.sums = VectorSums(tables, (n_params, len(numbers)), taps.params, numbers, taps.coefs, add)

    def outer(self, out: Tensor, g: Tensor, x: Tensor, shape: tuple[int, int], sizes: Sizes) -> None:
        for part, (g_, x_, out_) in groups(self.sweep.n_cells, sizes, g, x, out):
            self.sums(out_, self.sweep.totals(g_, x_, shape, part), part.matrices)


class SweepPlan(Plan):
    takes_half, subtracts = True, False

    def __init__(self, tables: Tables, runs: Runs, shape: tuple[int, int], n_params: int) -> None:
        self.shape = shape
        self.sides = [
            sweep_along(tables, runs, (ROW, PARAM, COL), shape[0]),
            sweep_along(tables, runs, (COL, PARAM, ROW), shape[1]),
        ]
        moving = runs.take(runs.step[PARAM] == 1)
        shared = runs.take((runs.step[PARAM] == 0) & (runs.params != CONSTANT))
        self.moving = sweep_along(tables, moving, (PARAM, ROW, COL), n_params) if moving.n_terms else None
        self.shared = _SharedRuns(tables, shared, n_params, add=bool(self.moving)) if shared.n_terms else None

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        self.sides[transpose].product(
            out, theta, x, self.shape[not transpose], sizes, constants, self.subtracts
        )

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        """The moving runs write all of dθ, and the shared ones add to it."""
        if self.moving:
            self.moving.outer(out, g, x, self.shape, sizes, self.subtracts)
        if self.shared:
            self.shared.outer(out, g, x, self.shape, sizes)
        if not (self.moving or self.shared):
            out.zero_()
