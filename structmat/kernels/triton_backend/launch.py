"""Tile sizes and kernel launches.

Every kernel has a one-dimensional grid, since CUDA's other axes end at 65,535. Node data is
`(matrices, batch, nodes, features)`, and a *lane* is one of the `width` = batch × features vectors.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._util.torch_private import plain_tensors
from ..plan import accumulator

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
WARP, WARPS, VECTOR_BYTES = 32, 4, 16


@triton.jit
def _probe(out: tl.tensor) -> None:
    tl.store(out + tl.arange(0, 32), 0.0)


INTERPRETED = not isinstance(_probe, triton.JITFunction)


def run_probe(device_type: str) -> None:
    """Compile a kernel and launch it. Only the launch loads it, which fails on a driver that is too old."""
    with plain_tensors():
        _probe[(1,)](torch.empty(32, dtype=torch.float32, device=device_type), enable_fp_fusion=True)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, most: int) -> int:
    """The first power of two from `count` on, or `most` if that is less."""
    return min(1 << (max(count, 1) - 1).bit_length(), most)


def vector_size(features: int, data: Tensor) -> int:
    """How many of the features one thread can load at once."""
    return math.gcd(features, VECTOR_BYTES // data.element_size())


def gather_items(lanes: int) -> int:
    """The items in a tile of `lanes`, where each item has an address of its own.

    With several lanes they are fewer than the threads. Triton then lets each thread load the indices that it
    needs, and otherwise passes them through shared memory.
    """
    return TILE // 4 if lanes == 1 else min(TILE // lanes, TILE // 16)


def share_blocks(blocks: int, programs: int, most: int | None = None) -> tuple[int, int]:
    """Into how many chunks a sum over `blocks` of lanes is cut, and how many blocks, up to `most`, each has.

    A chunk takes `programs` programs. This depends on the sizes alone, never on the card, so the order of a
    sum does not either.
    """
    span = min(max(8, ceil_div(blocks, ceil_div(BUSY_PROGRAMS, programs))), most or blocks)
    return ceil_div(blocks, span), span


def group_weight(count: int, n_params: int) -> int:
    """What a matrix's `count` values weigh when a batch of θ is split into groups, each of which costs launches.

    Values that are in proportion to θ itself need no split, and a card has room for more than a CPU's cache.
    """
    return 0 if count <= 4 * n_params else count // 16


def room_for_sums(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=accumulator(like.dtype))


def launch(kernel: Any, programs: int, threads: int, out: Tensor, *args: Any, **constants: Any) -> None:
    """Run `programs` programs, of up to `threads` threads each, on the current device and stream."""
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
        num_warps=max(1, min(WARPS, threads // WARP)),
        enable_fp_fusion=True,
    )
