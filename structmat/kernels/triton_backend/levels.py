"""Cutting each target's items into *pieces* of bounded length.

Where a target has several, they give partial sums, which the next level adds up in the same way. So a hub of a
graph, or a parameter that a million entries share, is a shallow tree of launches and needs no atomics.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .launch import ceil_div, power_of_two

PIECE = 64
#: A program reads at most this many items of one piece at once.
STEP = 8

#: From indices to the table that a kernel reads.
Keep = Callable[[Tensor], Tensor]


class Level(NamedTuple):
    """`pieces` is as `sum_pieces` takes it. Those of like length share a program, and the longest start first."""

    pieces: Tensor
    step: int
    n_partial: int


def levels_for(
    starts: Tensor,
    n_items: int,
    shape: tuple[int, int],
    keep: Keep,
    nodes: Tensor | None = None,
    most: int | None = None,
) -> list[Level]:
    """For the items from `starts[k]` to `starts[k + 1]` on node `nodes[k]`, or k, of an output of `shape[0]` nodes.

    With `most`, a bound on one node's items, nothing is read back from the device. The tables then have the largest
    size that they could need, and the pieces to spare are empty.
    """
    counts, order = starts.diff().sort(descending=True, stable=True)
    if not len(counts):
        return []
    starts, nodes, is_exact = starts[order], order if nodes is None else nodes[order], most is None
    most = int(counts[0]) if most is None else most
    # Pieces are long enough that the partial sums take no more memory than the source's and the output's nodes.
    levels, longest, nowhere = [], max(PIECE, ceil_div(2 * n_items, max(1, sum(shape)))), shape[0]
    while min(most, n_items) > longest:
        is_cut, shares = counts > longest, ((counts + (longest - 1)) // longest).clamp(min=1)
        n_cut = int(is_cut.sum()) if is_exact else min(len(nodes), n_items // longest)
        n_more = int(shares.sum()) - len(nodes) if is_exact else n_items // longest
        ends, place = shares.cumsum(0), torch.arange(len(nodes) + n_more, device=nodes.device)
        firsts, owner = ends - shares, torch.searchsorted(ends[:-1], place, right=True)
        skipped, own = (place - firsts[owner]) * longest, nodes[owner]
        lengths = (counts[owner] - skipped).clamp(0, longest)
        # The nodes that are cut come first, so a piece's own place serves for its partial sum.
        targets = torch.where(is_cut[owner], -1 - place, own).masked_fill(place >= ends[-1], nowhere)
        pieces = torch.stack([(starts[owner] + skipped).clamp(max=n_items), lengths, own, targets])
        pieces = keep(pieces[:, lengths.argsort(descending=True, stable=True)])
        levels.append(Level(pieces, power_of_two(n_items // len(place), STEP), n_cut + n_more))
        nodes, counts = torch.where(is_cut, nodes, nowhere)[:n_cut], (shares * is_cut)[:n_cut]
        starts, n_items, most, longest = firsts[:n_cut], n_cut + n_more, ceil_div(most, longest), PIECE
    pieces = keep(torch.stack([starts, counts, nodes, nodes]))
    return [*levels, Level(pieces, power_of_two(n_items // len(nodes), STEP), 0)]
