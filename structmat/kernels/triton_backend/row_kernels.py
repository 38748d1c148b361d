"""Kernels for listed terms. An array that a call does not need is `None`, which compiles its code away.

Triton vectorises loads only along a width that it knows to be a multiple of the vector. It finds multiples
of 16 by itself, and `ALIGN`, which divides `features`, tells it of the smaller ones.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit(
    do_not_specialize=[
        "n_pieces",
        "n_out",
        "n_partial",
        "n_source",
        "n_params",
        "n_dots",
        "constants",
        "batch",
    ]
)
def sum_pieces(
    out: tl.tensor,
    partial: tl.tensor,
    source: tl.tensor,
    theta: tl.tensor,
    pieces: tl.tensor,
    index: tl.tensor,
    places: tl.tensor,
    coefs: tl.tensor,
    dots: tl.tensor,
    other: tl.tensor,
    numbers: tl.tensor,
    winners: tl.tensor,
    starts: tl.tensor,
    n_pieces: tl.tensor,
    n_out: tl.tensor,
    n_partial: tl.tensor,
    n_source: tl.tensor,
    n_params: tl.tensor,
    n_dots: tl.tensor,
    constants: tl.tensor,
    batch: tl.tensor,
    features: tl.tensor,
    ADD: tl.constexpr,
    SUBTRACT: tl.constexpr,
    ALIGN: tl.constexpr,
    PIECES: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """Each piece's Σ coefs[k] · theta[places[k]] · source[index[k]], over its items k.

    `pieces` is `(4, n_pieces)`: first item, length, node and target, by descending length. A target
    t ≥ 0 is that node of `out`, and any other is node -1 - t of `partial`. No two pieces have one target,
    except for `n_out`, which is not written.

    With `dots`, the same pass gives `dots[matrix, block, numbers[k]]` = Σ source[index[k]] · other[node], over
    that block of lanes. `numbers` is `places` if it is absent, and negative for an item that has no dot.

    With `winners`, which is laid out as `source`, an item counts only in the lanes where it is the winner of
    its row: where `winners[index[k]]` is `numbers[k] - starts[index[k]]`.

    With `SUBTRACT`, the piece's own node of `source`, less `source[index[k]]`, stands in the latter's place.
    """
    features = features // ALIGN * ALIGN
    width = batch.to(INDEX) * features
    program = tl.program_id(0).to(INDEX)
    tiles, blocks = (n_pieces - 1) // PIECES + 1, (width - 1) // LANES + 1
    head, matrix = program % tiles * PIECES, program // tiles // blocks
    lane = program // tiles % blocks * LANES + tl.arange(0, LANES)[None, :]
    sample, feature, in_width = matrix * batch + lane // features, lane % features, lane < width

    # The tile is flat. With an axis for the step, Triton passes indices through shared memory in the loop.
    slot = tl.arange(0, PIECES * STEP)[:, None]
    piece = head + slot // STEP
    exists = piece < n_pieces
    first = tl.load(pieces + piece, exists, 0).to(INDEX) + slot % STEP
    left = tl.load(pieces + n_pieces + piece, exists, 0) - slot % STEP
    if source is not None:
        lanes = sample * n_source * features + feature
    if dots is not None or SUBTRACT:
        node = tl.load(pieces + n_pieces + n_pieces + piece, exists, 0)
    if SUBTRACT:
        centre = tl.load(source + (lanes + node * features), exists & in_width, 0.0).to(SUM)
    if dots is not None:
        own = tl.load(other + ((sample * n_out + node) * features + feature), exists & in_width, 0.0).to(SUM)
        dots += program // tiles * n_dots
    sums = tl.full((PIECES * STEP, LANES), 0, SUM)
    for done in range(0, tl.load(pieces + n_pieces + head), STEP):
        item, live = first + done, left > done
        read = item if index is None else tl.load(index + item, live, 0).to(INDEX)
        term = live.to(SUM)
        if places is not None:
            param = tl.load(places + item, live, -1)
            if constants is None:  # there are none, so the gather below need not wait for `param`
                term = tl.load(theta + (matrix * n_params + param), live, 0.0).to(SUM)
            else:
                live &= param + constants >= 0  # a constant's parameter is -1, and `constants` is 0 or 1
                weight = tl.load(theta + (matrix * n_params + param), param >= 0, 1.0).to(SUM)
                term = tl.where(live, weight, 0.0)
        if coefs is not None:
            term *= tl.load(coefs + item, live, 0).to(SUM)
        if source is not None:
            value = tl.load(source + (lanes + read * features), live & in_width, 0.0).to(SUM)
            if SUBTRACT:
                value = tl.where(live, centre - value, 0.0)
            term *= value
            if dots is not None or winners is not None:
                number = param if numbers is None else tl.load(numbers + item, left > done, -1)
            if winners is not None:
                winner = tl.load(winners + (lanes + read * features), live & in_width, -2)
                won = winner == number - tl.load(starts + read, live, 0)
                term = tl.where(won, term, 0.0)
            if dots is not None:
                value *= own
                if winners is not None:
                    value = tl.where(won, value, 0.0)
                tl.store(dots + number, tl.sum(value, 1, keep_dims=True), number >= 0)
        sums += term

    total = tl.sum(tl.reshape(sums, (PIECES, STEP, LANES)), 1)
    whole = head + tl.arange(0, PIECES)[:, None]
    target = tl.load(pieces + n_pieces + n_pieces + n_pieces + whole, whole < n_pieces, 0)
    if partial is not None:
        place = (sample * n_partial - 1 - target) * features + feature
        tl.store(partial + place, total, (target < 0) & in_width)
    out += (sample * n_out + target) * features + feature
    mine = (whole < n_pieces) & (target >= 0) & (target < n_out) & in_width
    if ADD:
        total += tl.load(out, mine, 0.0).to(SUM)
    tl.store(out, total, mine)


@triton.jit(do_not_specialize=["n_terms", "n_rows", "n_cols", "chunks", "span", "batch"])
def term_dots(
    out: tl.tensor,
    g: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    winners: tl.tensor,
    starts: tl.tensor,
    n_terms: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    chunks: tl.tensor,
    span: tl.tensor,
    batch: tl.tensor,
    features: tl.tensor,
    SUBTRACT: tl.constexpr,
    ALIGN: tl.constexpr,
    TERMS: tl.constexpr,
    LANES: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """`out[matrix, chunk, k]` = Σ g[rows[k]] · x[cols[k]], over that chunk's `span` blocks of lanes.

    A block lies within one sample, so that the loop divides no lane. `winners` is as in `sum_pieces`.
    With `SUBTRACT`, each factor is its value at the row less its value at the column.
    """
    features = features // ALIGN * ALIGN
    program = tl.program_id(0).to(INDEX)
    tiles, per_sample = (n_terms - 1) // TERMS + 1, (features - 1) // LANES + 1
    part = program // tiles
    first_sample, first_block = part // chunks * batch, part % chunks * span

    term = program % tiles * TERMS + tl.arange(0, TERMS)[:, None]
    exists = term < n_terms
    lane = tl.arange(0, LANES)[None, :]
    row = tl.load(rows + term, exists, 0).to(INDEX)
    col = tl.load(cols + term, exists, 0).to(INDEX)
    g += row * features + lane
    x += col * features + lane
    if winners is not None:
        winners += row * features + lane
        place = term - tl.load(starts + row, exists, 0)
    sums = tl.full((TERMS, LANES), 0, SUM)
    for block in range(first_block, tl.minimum(first_block + span, batch.to(INDEX) * per_sample)):
        sample, start = first_sample + block // per_sample, block % per_sample * LANES
        live = exists & (start + lane < features)
        at_row, at_col = g + (sample * n_rows * features + start), x + (sample * n_cols * features + start)
        value, factor = tl.load(at_row, live, 0.0).to(SUM), tl.load(at_col, live, 0.0).to(SUM)
        if SUBTRACT:
            value -= tl.load(at_row + (col - row) * features, live, 0.0).to(SUM)
            factor = tl.load(at_col + (row - col) * features, live, 0.0).to(SUM) - factor
        value *= factor
        if winners is not None:
            won = tl.load(winners + (sample * n_rows * features + start), live, -2) == place
            value = tl.where(won, value, 0.0)
        sums += value
    tl.store(out + (part * n_terms + term), tl.sum(sums, 1, keep_dims=True), exists)


@triton.jit(do_not_specialize=["n_source", "constants"])
def place_items(
    out: tl.tensor,
    source: tl.tensor,
    masks: tl.tensor,
    ranks: tl.tensor,
    index: tl.tensor,
    coefs: tl.tensor,
    n_out: tl.tensor,
    n_source: tl.tensor,
    constants: tl.tensor,
    WORDS: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """`out[matrix, t]` = coefs[k] · source[matrix, index[k]], where place t holds item k, and 0 if it holds none.

    Items are in the order of their places. Bit t % 32 of `masks[t // 32]` is set where there is one, and
    `ranks[t // 32]` counts those before that word. An index of -1 reads `constants`, which is 0 or 1.
    """
    program = tl.program_id(0).to(INDEX)
    tiles = (n_out - 1) // (32 * WORDS) + 1
    matrix, bit = program // tiles, tl.arange(0, 32)[None, :]
    word = program % tiles * WORDS + tl.arange(0, WORDS)[:, None]
    place = word * 32 + bit
    item, live = place, place < n_out
    if masks is not None:
        mask = tl.load(masks + word, word * 32 < n_out, 0).to(tl.uint32)
        live = (mask >> bit.to(tl.uint32)) & 1 != 0
        # The count of the lower bits, in the form that LLVM turns into one instruction.
        bits = mask ^ (mask & (0xFFFFFFFF << bit.to(tl.uint32)))  # the interpreter of Triton 3.8 fails on ~
        bits -= (bits >> 1) & 0x55555555
        bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
        bits = (((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24
        item = tl.load(ranks + word, word * 32 < n_out, 0).to(INDEX) + bits.to(INDEX)
    if index is None:
        value = tl.load(source + (matrix * n_source + item), live, 0.0).to(SUM)
    else:
        read = tl.load(index + item, live, -2)
        live = read + constants >= 0
        value = tl.where(live, tl.load(source + (matrix * n_source + read), read >= 0, 1.0).to(SUM), 0.0)
    if coefs is not None:
        value *= tl.load(coefs + item, live, 0).to(SUM)
    tl.store(out + (matrix * n_out + place), value, place < n_out)
