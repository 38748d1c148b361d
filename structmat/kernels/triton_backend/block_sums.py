"""Sums of products of small matrices, which are all three contractions of a block-sparse matrix."""

from __future__ import annotations

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._util.arrays import ragged_range
from ..._util.modes import uses_tf32
from ..plan import BlockSums, Segments, Sizes
from .launch import TILE, ceil_div, launch, power_of_two, room_for_sums
from .levels import PIECE
from .sums import Sums
from .tables import Tables

#: `tl.dot` takes tiles of at least this size on each axis.
DOT = 16
MOST_SIDE = 32


@triton.jit(do_not_specialize=["n_pieces", "out_matrix", "a_matrix", "b_matrix"])
def sum_blocks(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    starts: tl.tensor,
    of_a: tl.tensor,
    of_b: tl.tensor,
    coefs: tl.tensor,
    n_pieces: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    length: tl.tensor,
    out_matrix: tl.tensor,  # each tensor's four strides
    out_item: tl.tensor,
    out_row: tl.tensor,
    out_col: tl.tensor,
    a_matrix: tl.tensor,
    a_item: tl.tensor,
    a_row: tl.tensor,
    a_col: tl.tensor,
    b_matrix: tl.tensor,
    b_item: tl.tensor,
    b_row: tl.tensor,
    b_col: tl.tensor,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """`out[matrix, piece]` = Σ coefs[k] · a[matrix, of_a[k]] @ b[matrix, of_b[k]], from `starts[piece]` to the next."""
    program = tl.program_id(0).to(INDEX)
    tiles, downs, acrosses = (n_pieces - 1) // PIECES + 1, (height - 1) // ROWS + 1, (length - 1) // COLS + 1
    col = program % acrosses * COLS + tl.arange(0, COLS)[None, None, :]
    row = program // acrosses % downs * ROWS + tl.arange(0, ROWS)[None, :, None]
    piece = program // acrosses // downs % tiles * PIECES + tl.arange(0, PIECES)[:, None, None]
    matrix, exists = program // acrosses // downs // tiles, piece < n_pieces
    first = tl.load(starts + piece, exists, 0).to(INDEX)
    count = tl.load(starts + piece + 1, exists, 0) - first
    along, down = tl.arange(0, DEPTH)[None, None, :].to(INDEX), tl.arange(0, DEPTH)[None, :, None].to(INDEX)
    sums = tl.full((PIECES, ROWS, COLS), 0, SUM)
    for done in range(tl.max(count)):
        item, live = first + done, count > done
        left = a + (matrix * a_matrix + tl.load(of_a + item, live, 0).to(INDEX) * a_item + row * a_row)
        right = b + (matrix * b_matrix + tl.load(of_b + item, live, 0).to(INDEX) * b_item + col * b_col)
        coef = 1.0 if coefs is None else tl.load(coefs + item, live, 0).to(SUM)
        for k in range(0, depth, DEPTH):
            p = tl.load(left + (k + along) * a_col, live & (row < height) & (k + along < depth), 0.0).to(SUM)
            q = tl.load(right + (k + down) * b_row, live & (col < length) & (k + down < depth), 0.0).to(SUM)
            if DEPTH == 1:
                sums += coef * p * q
            else:
                sums = tl.dot(coef * p, q, sums, input_precision=PRECISION)
    out += matrix * out_matrix + piece * out_item + row * out_row + col * out_col
    tl.store(out, sums, exists & (row < height) & (col < length))


class GpuBlockSums(BlockSums):
    """A long segment is cut into pieces, whose sums are then added up, so that no program waits on a hub."""

    def __init__(self, tables: Tables, segments: Segments) -> None:
        starts, a, b, coefs = segments
        counts, self.joined = np.diff(starts), None
        longest = max(PIECE, ceil_div(2 * len(a), len(counts)))
        if counts.max() > longest:
            owners, k = ragged_range(-(-counts // longest))
            starts = np.append(starts[owners] + k * longest, len(a))
            self.joined = Sums(tables, (len(counts), len(owners)), owners, sources=np.arange(len(owners)))
        self.n_pieces = len(starts) - 1
        self.table = *map(tables.indices, (starts, a, b)), tables.coefficients(coefs)

    def __call__(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        (matrices, _, height, length), depth = out.shape, a.shape[3]
        sums = out if self.joined is None else room_for_sums(out, matrices, self.n_pieces, height, length)
        rows, cols = power_of_two(height, MOST_SIDE), power_of_two(length, MOST_SIDE)
        by_dot = min(rows, cols, depth) >= DOT and out.dtype != torch.float64
        in_tf32 = (out.itemsize == 2 or uses_tf32()) and not torch.version.hip  # it holds a half exactly
        pieces = 1 if by_dot else max(1, TILE // 2 // (rows * cols))
        launch(
            sum_blocks,
            matrices * ceil_div(self.n_pieces, pieces) * ceil_div(height, rows) * ceil_div(length, cols),
            pieces * rows * cols,
            sums,
            *(a, b, *self.table, self.n_pieces, height, depth, length),
            *(stride for tensor in (sums, a, b) for stride in tensor.stride()),
            PIECES=pieces,
            ROWS=rows,
            COLS=cols,
            DEPTH=DOT if by_dot else 1,
            PRECISION="tf32" if in_tf32 else "ieee",
        )
        if self.joined is not None:
            result = out if out.is_contiguous() else out.new_empty(out.shape)
            self.joined(result, Sizes(matrices, 1, height * length), sums)
            if result is not out:
                out.copy_(result)
