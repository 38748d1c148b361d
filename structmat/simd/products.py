"""The inner loop of a matrix product, whose sums are a few rows of vectors that stay in registers."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .launch import inline
from .registers import REGISTER
from .vectors import add, load, times, zeros
from .widths import lanes_for

#: With two registers each, this many rows are enough sums to hide the latency of a multiply-add.
ROWS = 4


@functools.lru_cache(1024)
def product_lanes(count: int, dtype: torch.dtype) -> tuple[int, bool]:
    """As `lanes_for`, but of at most three registers."""
    register = REGISTER // dtype.itemsize
    needed = -(-count // register)
    if needed <= 3:
        return lanes_for(count, dtype)
    size = register * min((3, 2), key=lambda registers: -needed % registers)
    return size, count % size != 0


@inline
def zero_rows(lanes: Any) -> Any:
    return zeros(lanes), zeros(lanes), zeros(lanes), zeros(lanes)


@inline
def row_places(first: int, stride: int, count: int) -> Any:
    """Where each row starts. Past `count` rows, the last is taken again, so that all can be read."""
    last = count - 1
    return first, first + min(1, last) * stride, first + min(2, last) * stride, first + min(3, last) * stride


@inline
def add_product(
    sums: Any,
    a: Any,
    rows: Any,
    at: int,
    a_step: int,
    b: Any,
    first: int,
    b_step: int,
    depth: int,
    lanes: Any,
) -> Any:
    """`sums[r] += Σ a[at + rows[r] + k * a_step] * b[first + k * b_step :]`, over `k < depth`."""
    s0, s1, s2, s3 = sums
    for k in range(depth):
        vector, place = load(b, first + k * b_step, lanes), at + k * a_step
        s0 = add(s0, times(a[place + rows[0]], vector))
        s1 = add(s1, times(a[place + rows[1]], vector))
        s2 = add(s2, times(a[place + rows[2]], vector))
        s3 = add(s3, times(a[place + rows[3]], vector))
    return s0, s1, s2, s3
