"""Tile sizes and kernel launches.

Every kernel has a one-dimensional grid, since CUDA's other axes end at 65,535. Node data is
`(matrices, batch, nodes, features)`, and a *lane* is one of the `width` = batch × features vectors.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..plan import Sizes, accumulator

#: The most elements in one program's tile: eight for each thread of four warps.
TILE = 1024
#: The most lanes in a tile.
LANES = 64
#: A sum over lanes is shared among programs until there are about this many.
BUSY_PROGRAMS = 2048
#: Offsets are 64-bit once a tensor has this many elements. The margin is for a tile's masked overhang.
WIDE_FROM = 2**30
MAX_PROGRAMS = 2**31 - 1
#: With fewer features than this, neighbouring lanes do not fill a memory transaction.
FEW_FEATURES = 8


@triton.jit
def _probe(out: tl.tensor) -> None:
    tl.store(out + tl.arange(0, 32), 0.0)


INTERPRETED = not isinstance(_probe, triton.JITFunction)


def compile_probe() -> None:
    """Start Triton's driver and compile a kernel, with no allocation and no launch."""
    _probe.warmup(torch.float32, grid=(1,), enable_fp_fusion=True)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, most: int) -> int:
    """The first power of two from `count` on, or `most` if that is less."""
    return min(1 << (max(count, 1) - 1).bit_length(), most)


def gather_tile(lanes: int) -> int:
    """The elements in a tile whose items each have an address of their own, which takes registers."""
    return TILE * min(lanes, 4) // 4


def share_lanes(sizes: Sizes, lanes: int, tiles: int) -> tuple[int, int]:
    """Into how many chunks a sum over all lanes is cut, and how many blocks of `lanes` each has.

    This depends on the sizes alone, never on the card, so the order of a sum does not either.
    """
    blocks = ceil_div(sizes.batch * sizes.features, lanes)
    span = max(8, ceil_div(blocks, ceil_div(BUSY_PROGRAMS, sizes.matrices * tiles)))
    return ceil_div(blocks, span), span


def room_for_sums(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=accumulator(like.dtype))


def launch(kernel: Any, programs: int, tile: int, out: Tensor, *args: Any, **constants: Any) -> None:
    """Run `programs` programs, of `tile` elements each, on the current device and stream."""
    if programs > MAX_PROGRAMS:
        raise ValueError(
            f"A CUDA kernel runs at most {MAX_PROGRAMS:,} programs, but this product needs {programs:,}. "
            "Split the batch."
        )
    wide = any(isinstance(arg, Tensor) and arg.numel() >= WIDE_FROM for arg in (out, *args))
    kernel[(programs,)](
        out,
        *args,
        **constants,
        INDEX=tl.int64 if wide else tl.int32,
        SUM=tl.float64 if out.dtype == torch.float64 else tl.float32,
        num_warps=max(1, min(4, tile // 128)),
        enable_fp_fusion=True,
    )
