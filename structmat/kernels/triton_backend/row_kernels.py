"""Kernels for listed terms. An array that a call does not need is `None`, which compiles its code away.

Only `width` and `features` are specialised: Triton vectorises loads when they are multiples of 16.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n_pieces", "n_out", "n_partial", "n_source", "n_params", "constants"])
def sum_pieces(
    out: tl.tensor,
    partial: tl.tensor,
    source: tl.tensor,
    theta: tl.tensor,
    pieces: tl.tensor,
    index: tl.tensor,
    places: tl.tensor,
    coefs: tl.tensor,
    n_pieces: tl.tensor,
    n_out: tl.tensor,
    n_partial: tl.tensor,
    n_source: tl.tensor,
    n_params: tl.tensor,
    constants: tl.tensor,
    width: tl.tensor,
    features: tl.tensor,
    ADD: tl.constexpr,
    PIECES: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """Each piece's Σ coefs[k] · theta[places[k]] · source[index[k]], over its items k.

    `pieces` is `(3, n_pieces)`: first item, length and target, by descending length. A target
    t ≥ 0 is a node of `out`, and any other is node -1 - t of `partial`. No two pieces have one target.
    """
    program = tl.program_id(0).to(INDEX)
    tiles, blocks = (n_pieces - 1) // PIECES + 1, (width - 1) // LANES + 1
    head, matrix = program % tiles * PIECES, program // tiles // blocks
    lane = program // tiles % blocks * LANES + tl.arange(0, LANES)[None, None, :]
    sample, feature, in_width = matrix * (width // features) + lane // features, lane % features, lane < width

    piece = head + tl.arange(0, PIECES)[:, None, None]
    exists = piece < n_pieces
    step = tl.arange(0, STEP)[None, :, None]
    first = tl.load(pieces + piece, exists, 0).to(INDEX) + step
    left = tl.load(pieces + n_pieces + piece, exists, 0) - step
    if source is not None:
        source += sample * n_source * features + feature
    sums = tl.full((PIECES, STEP, LANES), 0, SUM)
    for done in range(0, tl.load(pieces + n_pieces + head), STEP):
        item, live = first + done, left > done
        term = live.to(SUM)
        if places is not None:
            param = tl.load(places + item, live, -1)
            live &= param + constants >= 0  # a constant's parameter is -1, and `constants` is 0 or 1
            weight = tl.load(theta + (matrix * n_params + param), param >= 0, 1.0).to(SUM)
            term = tl.where(live, weight, 0.0)
        if coefs is not None:
            term *= tl.load(coefs + item, live, 0).to(SUM)
        if source is not None:
            if index is not None:
                item = tl.load(index + item, live, 0).to(INDEX)
            term *= tl.load(source + item * features, live & in_width, 0.0).to(SUM)
        sums += term

    total = tl.sum(sums, 1, keep_dims=True)
    target = tl.load(pieces + n_pieces + n_pieces + piece, exists, 0)
    if partial is not None:
        place = (sample * n_partial - 1 - target) * features + feature
        tl.store(partial + place, total, (target < 0) & in_width)
    out += (sample * n_out + target) * features + feature
    mine = exists & (target >= 0) & in_width
    if ADD:
        total += tl.load(out, mine, 0.0).to(SUM)
    tl.store(out, total, mine)


@triton.jit(do_not_specialize=["n_terms", "n_rows", "n_cols", "chunks", "span"])
def term_dots(
    out: tl.tensor,
    g: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    n_terms: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    chunks: tl.tensor,
    span: tl.tensor,
    width: tl.tensor,
    features: tl.tensor,
    TERMS: tl.constexpr,
    LANES: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """`out[matrix, chunk, k]` = Σ g[rows[k]] · x[cols[k]], over that chunk's `span` blocks of lanes."""
    program = tl.program_id(0).to(INDEX)
    tiles, blocks = (n_terms - 1) // TERMS + 1, (width - 1) // LANES + 1
    part = program // tiles
    first_sample, first_block = part // chunks * (width // features), part % chunks * span

    term = program % tiles * TERMS + tl.arange(0, TERMS)[:, None]
    exists = term < n_terms
    g += tl.load(rows + term, exists, 0).to(INDEX) * features
    x += tl.load(cols + term, exists, 0).to(INDEX) * features
    sums = tl.full((TERMS, LANES), 0, SUM)
    for block in range(first_block, tl.minimum(first_block + span, blocks)):
        lane = block * LANES + tl.arange(0, LANES)[None, :].to(INDEX)
        sample, feature, live = first_sample + lane // features, lane % features, exists & (lane < width)
        on_row = tl.load(g + (sample * n_rows * features + feature), live, 0.0).to(SUM)
        sums += on_row * tl.load(x + (sample * n_cols * features + feature), live, 0.0).to(SUM)
    tl.store(out + (part * n_terms + term), tl.sum(sums, 1, keep_dims=True), exists)
