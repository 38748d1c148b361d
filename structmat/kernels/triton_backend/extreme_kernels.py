"""Kernels for `reduce` with max and min. They walk pieces of rows, as `sum_pieces` does."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n_pieces", "n_out", "n_partial", "n_source", "n_params", "sign", "batch"])
def best_of_pieces(
    out: tl.tensor,
    winners: tl.tensor,
    partial: tl.tensor,
    partial_winners: tl.tensor,
    source: tl.tensor,
    source_winners: tl.tensor,
    theta: tl.tensor,
    starts: tl.tensor,
    cols: tl.tensor,
    places: tl.tensor,
    pieces: tl.tensor,
    n_pieces: tl.tensor,
    n_out: tl.tensor,
    n_partial: tl.tensor,
    n_source: tl.tensor,
    n_params: tl.tensor,
    sign: tl.tensor,
    batch: tl.tensor,
    features: tl.tensor,
    ALIGN: tl.constexpr,
    PIECES: tl.constexpr,
    LANES: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """Each piece's theta[places[k]] · source[cols[k]] that is largest when times `sign`, and k's place in its row.

    Without `theta`, the items are the results of the level before, in `source` and `source_winners`. Items are
    taken in order, and one must be strictly better to win, so the first of equals and the first NaN stay.
    """
    features = features // ALIGN * ALIGN
    width = batch.to(INDEX) * features
    program = tl.program_id(0).to(INDEX)
    tiles, blocks = (n_pieces - 1) // PIECES + 1, (width - 1) // LANES + 1
    head, matrix = program % tiles * PIECES, program // tiles // blocks
    lane = program // tiles % blocks * LANES + tl.arange(0, LANES)[None, :]
    sample, feature, in_width = matrix * batch + lane // features, lane % features, lane < width

    piece = head + tl.arange(0, PIECES)[:, None]
    exists = piece < n_pieces
    record = pieces + piece
    first, length = tl.load(record, exists, 0).to(INDEX), tl.load(record + n_pieces, exists, 0)
    if theta is not None:
        rank = (first - tl.load(starts + tl.load(record + n_pieces + n_pieces, exists, 0), exists, 0)).to(
            INDEX
        )
    lanes = sample * n_source * features + feature
    best, winner = tl.full((PIECES, LANES), 0, SUM), tl.full((PIECES, LANES), -1, INDEX)
    for done in range(tl.load(pieces + n_pieces + head)):
        item, live = first + done, length > done
        if theta is None:
            value = tl.load(source + (lanes + item * features), live & in_width, 0.0)
            number = tl.load(source_winners + (lanes + item * features), live & in_width, 0).to(INDEX)
        else:
            col, param = tl.load(cols + item, live, 0).to(INDEX), tl.load(places + item, live, 0)
            value = tl.load(source + (lanes + col * features), live & in_width, 0.0)
            value *= tl.load(theta + (matrix * n_params + param), live, 0.0)
            number = (rank + done).to(INDEX)
        wins = live & ((done == 0) | ((best == best) & ~(value * sign <= best * sign)))
        best, winner = tl.where(wins, value, best), tl.where(wins, number, winner)

    target = tl.load(record + n_pieces + n_pieces + n_pieces, exists, 0)
    if partial is not None:
        at = (sample * n_partial - 1 - target) * features + feature
        tl.store(partial + at, best, (target < 0) & in_width)
        tl.store(partial_winners + at, winner, (target < 0) & in_width)
    at, mine = (
        (sample * n_out + target) * features + feature,
        exists & (target >= 0) & (target < n_out) & in_width,
    )
    tl.store(out + at, best, mine)
    tl.store(winners + at, winner, mine)
