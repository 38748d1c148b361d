"""`reduce` with max and min. A long row is a tree of pieces, and the gradients are those of compressed rows."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from ...pattern.terms import Listed, ones
from ..plan import Extremes, RowTable, Sizes
from .extreme_kernels import best_of_pieces
from .launch import LANES, ceil_div, gather_items, launch, power_of_two, vector_size
from .rows import RowPlan, coalesced, filled, packed
from .sums import Winners
from .tables import Tables


class GpuExtremes(Extremes):
    has_backward = True

    def __init__(self, tables: Tables, rows: RowPlan, starts: Tensor, n_used: int) -> None:
        """The dots of `rows` are numbered by row and then by column, and it has the first `n_used` parameters."""
        self.tables, self.rows, self.starts, self.n_used = tables, rows, starts, n_used

    @staticmethod
    def of(tables: Tables, table: RowTable) -> GpuExtremes:
        counts, n_used = np.diff(table.starts), int(table.params.max()) + 1
        terms = Listed(
            np.repeat(np.arange(len(counts)), counts), table.cols, table.params, ones(len(table.cols))
        )
        rows = RowPlan(tables, terms, (len(counts), table.n_cols), n_used)
        return GpuExtremes(tables, rows, tables.indices(table.starts), n_used)

    def forward(
        self, theta: Tensor, x: Tensor, out: Tensor, winners: Tensor, sizes: Sizes, sign: int
    ) -> None:
        seen, side = coalesced(sizes), self.rows.sides[False]
        width, n_source = seen.batch * seen.features, side.n_source
        lanes = power_of_two(width, LANES)
        rows = gather_items(lanes)
        with self.tables.in_use(), filled(out, sizes) as best, filled(winners, sizes) as places:
            sources: tuple[Tensor | None, ...] = (packed(x, sizes), None, theta, self.starts, *side.items[:2])
            for pieces, _, n_partial in side.levels:
                partials = [
                    t.new_empty(seen.matrices, n_partial * width) if n_partial else None
                    for t in (best, places)
                ]
                launch(
                    best_of_pieces,
                    seen.matrices * ceil_div(width, lanes) * ceil_div(pieces.shape[1], rows),
                    rows * lanes,
                    best,
                    *(places, *partials, *sources, pieces),
                    *(pieces.shape[1], side.n_out, n_partial, n_source, theta.shape[1], sign, *seen[1:]),
                    ALIGN=vector_size(seen.features, x),
                    PIECES=rows,
                    LANES=lanes,
                )
                sources, n_source = (*partials, None, None, None, None), n_partial

    def backward(
        self,
        theta: Tensor,
        x: Tensor,
        winners: Tensor,
        g: Tensor,
        dtheta: Tensor | None,
        dx: Tensor | None,
        sizes: Sizes,
    ) -> None:
        seen = coalesced(sizes)
        with self.tables.in_use():
            won = Winners(packed(winners, sizes), self.starts)
            if dtheta is None:
                assert dx is not None
                with filled(dx, sizes) as y:
                    self.rows.sides[True](y, seen, packed(g, sizes), theta, won=won)
                return
            used = dtheta if dtheta.shape[1] == self.n_used else dtheta.new_empty(len(dtheta), self.n_used)
            if dx is None:
                self.rows.dots(packed(g, sizes), packed(x, sizes), used, seen, won)
            else:
                self.rows.backward(theta, g, x, used, dx, sizes, False, True, won)
            if used is not dtheta:
                dtheta[:, : self.n_used] = used
