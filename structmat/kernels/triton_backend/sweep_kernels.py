"""Kernels for diagonal runs, which load no index for a term.

The output is cut into *cells* of `SPLIT` tiles. A cell's record in `cells` is its first output, its first
tap and its end tap. A *tap* is the part of one run that lies in the cell. Its record in `taps` is its
first output, its length, its first places in the two arrays that it multiplies, and its step in the
first of them. A program adds up all taps of one tile in registers, and writes the tile once.
`ALIGN` divides `features`, and lets Triton load that many at once. With `SUBTRACT`, values are read as
differences, as `Kernels.differences` describes.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n_cells", "n_out", "n_source", "n_params", "constants"])
def sweep_product(
    out: tl.tensor,
    theta: tl.tensor,
    source: tl.tensor,
    cells: tl.tensor,
    taps: tl.tensor,
    coefs: tl.tensor,
    n_cells: tl.tensor,
    n_out: tl.tensor,
    n_source: tl.tensor,
    n_params: tl.tensor,
    constants: tl.tensor,
    width: tl.tensor,
    features: tl.tensor,
    SUBTRACT: tl.constexpr,
    ALIGN: tl.constexpr,
    SPLIT: tl.constexpr,
    NODES: tl.constexpr,
    LANES: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """`out = W·source`. Neighbouring programs differ in their lanes, so they find θ in the cache."""
    width, features = width // ALIGN * ALIGN, features // ALIGN * ALIGN
    program = tl.program_id(0).to(INDEX)
    blocks = (width - 1) // LANES + 1
    tile = program // blocks
    matrix, cell = tile // SPLIT // n_cells, cells + tile // SPLIT % n_cells * 3
    lane = program % blocks * LANES + tl.arange(0, LANES)[None, :]
    sample, feature, in_width = matrix * (width // features) + lane // features, lane % features, lane < width
    node = tl.load(cell) + tile % SPLIT * NODES + tl.arange(0, NODES)[:, None]

    theta += matrix * n_params
    source += sample * n_source * features + feature
    sums = tl.full((NODES, LANES), 0, SUM)
    if SUBTRACT:
        own = tl.load(source + node * features, (node < n_out) & in_width, 0.0).to(SUM)
    for number in range(tl.load(cell + 1).to(INDEX), tl.load(cell + 2).to(INDEX)):
        tap = taps + number * 5
        k = node - tl.load(tap)
        param = tl.load(tap + 2) + k * tl.load(tap + 4)
        # A constant's parameter is -1, and `constants` is 0 or 1.
        live = (k >= 0) & (k < tl.load(tap + 1)) & (param + constants >= 0)
        weight = tl.load(theta + param, live & (param >= 0), 1.0).to(SUM)
        if coefs is not None:
            weight *= tl.where(live, tl.load(coefs + number).to(SUM), 0.0)
        value = tl.load(source + (tl.load(tap + 3) + k) * features, live & in_width, 0.0).to(SUM)
        if SUBTRACT:
            value = tl.where(live, own - value, 0.0)
        sums += weight * value
    tl.store(out + ((sample * n_out + node) * features + feature), sums, (node < n_out) & in_width)


@triton.jit(do_not_specialize=["n_cells", "n_out", "n_rows", "n_cols", "chunks", "span"])
def sweep_outer(
    out: tl.tensor,
    g: tl.tensor,
    x: tl.tensor,
    cells: tl.tensor,
    taps: tl.tensor,
    coefs: tl.tensor,
    n_cells: tl.tensor,
    n_out: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    chunks: tl.tensor,
    span: tl.tensor,
    width: tl.tensor,
    features: tl.tensor,
    TOTAL: tl.constexpr,
    SUBTRACT: tl.constexpr,
    ALIGN: tl.constexpr,
    SPLIT: tl.constexpr,
    NODES: tl.constexpr,
    LANES: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """`out[matrix, chunk, place]` = Σ coef · g · x, over the taps and that chunk's `span` blocks of lanes.

    With `TOTAL`, a tile's places are added up too, into `out[matrix, chunk, cell, tile]`.
    """
    width, features = width // ALIGN * ALIGN, features // ALIGN * ALIGN
    program = tl.program_id(0).to(INDEX)
    part, cell = program // SPLIT // n_cells, cells + program // SPLIT % n_cells * 3
    first_sample, first_block = part // chunks * (width // features), part % chunks * span
    place = tl.load(cell) + program % SPLIT * NODES + tl.arange(0, NODES)[:, None]
    first_tap, end_tap = tl.load(cell + 1).to(INDEX), tl.load(cell + 2).to(INDEX)

    sums = tl.full((NODES, LANES), 0, SUM)
    for block in range(first_block, tl.minimum(first_block + span, (width - 1) // LANES + 1)):
        lane = block * LANES + tl.arange(0, LANES)[None, :].to(INDEX)
        sample, feature, in_width = first_sample + lane // features, lane % features, lane < width
        g_lanes = g + (sample * n_rows * features + feature)
        x_lanes = x + (sample * n_cols * features + feature)
        for number in range(first_tap, end_tap):
            tap = taps + number * 5
            k = place - tl.load(tap)
            live = (k >= 0) & (k < tl.load(tap + 1)) & in_width
            row, col = (tl.load(tap + 2) + k) * features, (tl.load(tap + 3) + k) * features
            term, value = tl.load(g_lanes + row, live, 0.0).to(SUM), tl.load(x_lanes + col, live, 0.0).to(SUM)
            if SUBTRACT:
                term -= tl.load(g_lanes + col, live, 0.0).to(SUM)
                value = tl.load(x_lanes + row, live, 0.0).to(SUM) - value
            term *= value
            if coefs is not None:
                term = tl.where(live, term * tl.load(coefs + number).to(SUM), 0.0)
            sums += term
    if TOTAL:
        tl.store(out + program, tl.sum(sums))
    else:
        tl.store(out + (part * n_out + place), tl.sum(sums, 1, keep_dims=True), place < n_out)
