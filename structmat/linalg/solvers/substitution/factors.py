"""Sparse triangular factors: substitution with them, and selected entries of their inverse."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array, csc_array
from torch import Tensor

from ...._util.arrays import Array, index_type, offsets_of
from ...._util.memory import empty
from ....simd.launch import address
from .inversion import fill_in, invert_selected, spread_factor
from .kernels import find_blocks, substitute


class Triangle(NamedTuple):
    """A unit triangle by columns, without its diagonal."""

    starts: Array
    rows: Array
    values: Array
    blocks: Array

    @staticmethod
    def of(matrix: Any, lower: bool) -> Triangle:
        """Overwrites the CSC matrix that it is given."""
        n = matrix.shape[0]
        starts, blocks = matrix.indptr.astype(np.int64), np.zeros(n, np.int64)
        rows = np.ascontiguousarray(matrix.indices, index_type(n))
        values = np.ascontiguousarray(matrix.data, np.promote_types(matrix.dtype, np.float64))
        launch = find_blocks(_dtype_of(values), wide=rows.itemsize == 8)
        launch(1, 0, n, *map(address, (starts, rows, values)), lower, address(blocks))
        return Triangle(starts, rows, values, blocks)

    def transposed(self) -> Triangle:
        n, count = len(self.blocks), self.starts[-1]
        matrix = csc_array((self.values[:count], self.rows[:count], self.starts), shape=(n, n))
        return Triangle.of(matrix.T.tocsc(), False)

    @staticmethod
    def identity(n: int) -> Triangle:
        return Triangle.of(csc_array((n, n)), False)


def _dtype_of(values: Array) -> torch.dtype:
    return torch.complex128 if np.iscomplexobj(values) else torch.float64


def tile_columns(count: int, dtype: torch.dtype, matrices: int = 1, widest: int = 16) -> tuple[int, int]:
    """How many right-hand sides a thread substitutes at a time, and how many such tiles a matrix has."""
    share = -(-count // max(1, torch.get_num_threads() // matrices))
    width = 1 if count == 1 else 4 if share <= 4 or dtype.is_complex else 8 if share <= 8 else widest
    return width, -(-count // width)


class Factors:
    """`A[rows][:, cols] = lower · diag(pivots) · upper`. An `upper` of `None` is the transpose of `lower`."""

    def __init__(
        self, lower: Triangle, pivots: Array, upper: Triangle | None, rows: Array, cols: Array
    ) -> None:
        self.lower, self.pivots, self.upper, self.dtype = lower, pivots, upper, _dtype_of(pivots)
        with np.errstate(over="ignore"):
            self.reciprocals = 1 / pivots
        self.rows, self.cols = np.ascontiguousarray(rows, np.int64), np.ascontiguousarray(cols, np.int64)
        self.wide = lower.rows.itemsize == 8
        self.entries = len(lower.rows) + len((upper or lower).rows)

    @cached_property
    def addresses(self) -> list[tuple[int, ...]]:
        """The arguments of `substitute` that never change, for A and for Aᵀ."""
        triangles = (*self.lower, *(self.upper or self.lower)[:3])
        ends = (self.rows, self.cols), (self.cols, self.rows)
        return [tuple(map(address, (self.reciprocals, *pair, *triangles))) for pair in ends]

    def solve(self, b: Tensor, transpose: bool) -> Tensor:
        """b is `(..., k)`, with all of A's rows on its leading axes. Those not in the factors get zeros."""
        data = (b if b.is_cpu else b.cpu().to(self.dtype)).contiguous()
        n, count = len(self.pivots), b.shape[-1]
        out = empty(b.shape, data) if n * count == b.numel() else torch.zeros_like(data)
        transpose = transpose and self.upper is not None
        width, tiles = tile_columns(count, self.dtype)
        work = empty((tiles, n, width), data)
        substitute(self.dtype, width, wide=self.wide)(
            tiles,
            self.entries * count,
            n,
            count,
            data.data_ptr(),
            out.data_ptr(),
            work.data_ptr(),
            *self.addresses[transpose],
            not transpose,
            transpose or self.upper is None,
        )
        return out if b.is_cpu else out.to(b.dtype).to(b.device)

    def inverse_at(self, rows: Array, cols: Array) -> Array:
        """A⁻¹ at the mirror images of all of A's stored entries, numbered as in the factors."""
        n = len(self.pivots)
        if not n:
            return np.zeros(0)
        high, low = np.maximum(rows, cols), np.minimum(rows, cols)
        # SciPy leaves zeros out of a factor, and the recurrence needs every entry that could be non-zero.
        graph = coo_array((np.ones(len(high), dtype=bool), (high, low)), shape=(n, n)).tocsr()
        tree = graph.indptr.astype(np.int64), graph.indices.astype(np.int64), *np.empty((2, n), np.int64)
        cursor = np.zeros(n, np.int64)
        fill_in(torch.float64)(1, 0, n, *map(address, (*tree, cursor)), 0, False)
        starts = offsets_of(cursor)
        cursor, filled = starts.copy(), np.empty(starts[-1], np.int64)
        fill_in(torch.float64)(1, 0, n, *map(address, (*tree, cursor, filled)), True)

        sides = (self.lower,) if self.upper is None else (self.lower, self.upper.transposed())
        triangles = np.zeros((len(sides), len(filled)), self.pivots.dtype)
        for triangle, side in zip(triangles, sides, strict=True):
            arrays: tuple[Any, ...] = (
                *side[:3],
                starts,
                filled,
                spread := np.zeros_like(self.pivots),
                triangle,
            )
            spread_factor(self.dtype, wide=self.wide)(1, 0, n, *map(address, arrays))
        below, above = triangles[0], triangles[-1]
        arrays = (
            self.reciprocals,
            starts,
            filled,
            *np.empty((2, n), self.pivots.dtype),
            below,
            above,
            spread,
        )
        invert_selected(self.dtype, symmetric=self.upper is None)(1, 0, n, *map(address, arrays))
        result = spread[low]
        for triangle, inside in ((below, rows > cols), (above, rows < cols)):
            if inside.any():
                result[inside] = csc_array((triangle, filled, starts), shape=(n, n))[
                    high[inside], low[inside]
                ]
        return result
