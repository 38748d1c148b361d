"""The sums of a binary tree over the nodes, one sample at a time, so that each stays in one core's cache."""

from __future__ import annotations

from torch import Tensor

from ..._util.memory import empty
from ...simd.launch import Lanes, Reals, kernel
from ...simd.vectors import add, limit, load, store, width
from ...simd.widths import short_width
from .transposition import contiguous


@kernel
def _tree_sums(begin: int, end: int, n: int, channels: int, data: Reals, tree: Reals, lanes: Lanes) -> None:
    size = n * channels
    for sample in range(begin, end):
        root = 2 * sample * size
        for k in range(0, size, width(lanes)):
            part = limit(lanes, size - k)
            store(tree, root + size + k, load(data, sample * size + k, part), part)
        for node in range(n - 1, 0, -1):
            for k in range(0, channels, width(lanes)):
                left, part = root + 2 * node * channels + k, limit(lanes, channels - k)
                total = add(load(tree, left, part), load(tree, left + channels, part))
                store(tree, root + node * channels + k, total, part)


def tree_sums(data: Tensor) -> Tensor:
    (matrices, batch, n, channels), data, lanes = data.shape, contiguous(data), short_width(data.dtype)
    tree = empty((matrices, batch, 2 * n, channels), data)
    _tree_sums(data.dtype, lanes, channels % lanes != 0)(
        matrices * batch, data.numel(), n, channels, data.data_ptr(), tree.data_ptr()
    )
    return tree
