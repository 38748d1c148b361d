"""Sums of listed items by target, balanced and in a fixed order.

A target's items are cut into *pieces* of bounded length. Where there are several, they give partial sums,
which the next level adds up in the same way. So a hub of a graph, or a parameter that a million entries
share, is a shallow tree of launches and needs no atomics.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..._util.arrays import Array, ragged_range, sort_order
from ..plan import Sizes
from .launch import LANES, ceil_div, gather_tile, launch, power_of_two, room_for_sums
from .row_kernels import sum_pieces
from .tables import Tables

PIECE = 64
# A program reads at once at most this many items of one piece, and no more elements than one warp holds.
STEP, WARP_ELEMENTS = 8, 256


class _Level(NamedTuple):
    pieces: Tensor
    step: int
    n_partial: int


def _levels(tables: Tables, targets: Array, counts: Array, longest: int) -> list[_Level]:
    levels = []
    while len(targets):
        shares = np.maximum(1, -(-counts // longest))
        owner, k = ragged_range(shares)
        lengths = np.minimum(longest, counts[owner] - k * longest)
        split = shares[owner] > 1
        pieces = np.stack(
            [np.cumsum(lengths) - lengths, lengths, np.where(split, -np.cumsum(split), targets[owner])]
        )
        step = power_of_two(int(lengths.mean()), STEP)
        # Pieces of like length share a program, and the longest start first.
        levels.append(_Level(tables.indices(pieces[:, sort_order(-lengths)]), step, int(split.sum())))
        targets, counts, longest = targets[shares > 1], shares[shares > 1], PIECE
    return levels


class Sums:
    """`out[targets[k]] = Σ coefs[k] · θ[params[k]] · source[sources[k]]`, where any factor may be absent.

    With `add` the sums are added to `out`, and nodes that are no target are left alone.
    """

    def __init__(
        self,
        tables: Tables,
        shape: tuple[int, int],
        targets: Array,
        *,
        sources: Array | None = None,
        params: Array | None = None,
        coefs: Array | None = None,
        add: bool = False,
    ) -> None:
        self.n_out, self.n_source = shape
        self.add = add
        order = sort_order(targets)
        self.items = (
            None if sources is None else tables.indices(sources[order]),
            None if params is None else tables.indices(params[order]),
            None if coefs is None else tables.coefficients(coefs[order]),
        )
        if add:
            written, counts = np.unique(targets, return_counts=True)
        else:
            written, counts = np.arange(self.n_out), np.bincount(targets, minlength=self.n_out)
        # Pieces are long enough that the partial sums take no more memory than the source and the output.
        self.levels = _levels(
            tables, written, counts, max(PIECE, ceil_div(2 * len(targets), max(1, sum(shape))))
        )

    def __call__(
        self,
        out: Tensor,
        sizes: Sizes,
        source: Tensor | None,
        theta: Tensor | None = None,
        constants: bool = True,
    ) -> None:
        width = sizes.batch * sizes.features
        lanes, items, n_source = power_of_two(width, LANES), self.items, self.n_source
        tile = gather_tile(lanes)
        for pieces, most, n_partial in self.levels:
            step = min(most, WARP_ELEMENTS // lanes)
            n_pieces, rows = pieces.shape[1], tile // (step * lanes)
            partial = room_for_sums(out, sizes.matrices, n_partial * width) if n_partial else None
            launch(
                sum_pieces,
                sizes.matrices * ceil_div(width, lanes) * ceil_div(n_pieces, rows),
                tile,
                *(out, partial, source, theta, pieces, *items),
                *(n_pieces, self.n_out, n_partial, n_source, 0 if theta is None else theta.shape[-1]),
                *(int(constants), width, sizes.features),
                ADD=self.add,
                PIECES=rows,
                STEP=step,
                LANES=lanes,
            )
            source, theta, items, n_source = partial, None, (None, None, None), n_partial
