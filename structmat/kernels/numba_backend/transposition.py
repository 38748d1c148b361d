"""Copies between tensors whose contiguous axes differ, in square blocks. Torch makes them a value at a time."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from ..._util.memory import empty
from ...simd.launch import Lanes, Launch, Reals, kernel
from ...simd.shuffles import transpose_block
from ...simd.vectors import limit, masked, width
from ...simd.widths import short_width

#: The type in which each is moved.
_MOVED_AS = {torch.float32: torch.float32, torch.float64: torch.float64, torch.complex64: torch.float64}
_FEW_VALUES, _SHORT_AXIS = 1 << 13, 4  # below these, torch's copy is as fast
_BAND = 16  # the source's rows in a task, which fill whole cache lines of the output


@kernel
def _transpose(
    begin: int,
    end: int,
    n_inner: int,  # the matrices lie along an outer and an inner axis
    out_outer: int,
    out_inner: int,
    source_outer: int,
    source_inner: int,
    height: int,  # of the source
    length: int,
    out_row: int,
    source_row: int,
    out: Reals,
    source: Reals,
    lanes: Lanes,
) -> None:
    side, n_bands = width(lanes), -(-height // _BAND)
    for task in range(begin, end):
        matrix, band = divmod(task, n_bands)
        outer, inner = divmod(matrix, n_inner)
        for col in range(0, length, side):
            for row in range(band * _BAND, min(height, (band + 1) * _BAND), side):
                here = outer * source_outer + inner * source_inner + row * source_row + col
                there = outer * out_outer + inner * out_inner + col * out_row + row
                if height - row >= side and length - col >= side:
                    transpose_block(source, here, source_row, out, there, out_row, lanes, lanes)
                else:
                    across, down = limit(masked(lanes), length - col), limit(masked(lanes), height - row)
                    transpose_block(source, here, source_row, out, there, out_row, across, down)


@functools.lru_cache(1024)
def _launch(
    dtype: torch.dtype, shape: tuple[int, ...], of_out: tuple[int, ...], of_source: tuple[int, ...]
) -> Launch | None:
    axes = [axis for axis in zip(shape, of_out, of_source, strict=True) if axis[0] > 1]
    down, across = (
        next((axis for axis in axes if axis[k] == 1 and axis[0] >= _SHORT_AXIS), None) for k in (1, 2)
    )
    others = sorted(
        (axis for axis in axes if axis is not down and axis is not across), key=lambda axis: -axis[2]
    )
    if down is None or across is None or down is across or len(others) > 2:
        return None
    outer, inner = ([(1, 0, 0)] * 2 + others)[-2:]
    return _transpose(dtype, short_width(dtype)).bind(
        outer[0] * inner[0] * -(-down[0] // _BAND),
        math.prod(shape),
        *(inner[0], outer[1], inner[1], outer[2], inner[2]),
        *(down[0], across[0], across[1], down[2]),
    )


def copy(out: Tensor, source: Tensor) -> Tensor:
    dtype = _MOVED_AS.get(out.dtype)
    applies = dtype and source.dtype is out.dtype and out.numel() >= _FEW_VALUES
    if applies and (launch := _launch(dtype, source.shape, out.stride(), source.stride())):
        launch(out.data_ptr(), source.data_ptr())
        return out
    return out.copy_(source)


def contiguous(source: Tensor) -> Tensor:
    return source if source.is_contiguous() else copy(empty(source.shape, source), source)
