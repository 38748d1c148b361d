"""Equal blocks along the diagonal, each dense enough for BLAS, as one `bmm`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._util.modes import without_autocast
from ...pattern.storage import COL, PARAM, ROW, Listed, Runs, Store
from ..layouts import Slots
from ..plan import Plan, Sizes


class Blocks(NamedTuple):
    number: int
    height: int
    width: int

    def slots(self, store: Store) -> Slots:
        """The blocks lie row-major, one after another."""
        size = math.prod(self)
        if isinstance(store, Listed):
            place = store.rows * self.width + store.cols % self.width
            return Slots(Listed(place, place, store.params, store.coefs), size)
        store = store.cut(ROW, self.height)
        place, stride = (
            store.start[ROW] * self.width + store.start[COL] % self.width,
            store.step[ROW] * self.width + store.step[COL],
        )
        return Slots(
            Runs.of((place, 0, store.params), (stride, 0, store.step[PARAM]), store.length, store.coefs), size
        )


def find_blocks(store: Store, shape: tuple[int, int], fill: int) -> Blocks | None:
    """The smallest equal blocks that hold all terms, if there are several and at most `fill` values a term."""
    common, area = math.gcd(*shape), shape[0] * shape[1]
    small = np.arange(1, math.isqrt(min(common, 2**40)) + 1)
    small = small[common % small == 0]
    for number in sorted({*small.tolist(), *(common // small).tolist()} - {1}, reverse=True):
        blocks = Blocks(number, shape[0] // number, shape[1] // number)
        if store.n_terms <= 4 * area // number <= 4 * fill * store.n_terms and all(
            _holds(blocks, part) for part in (store.take(slice(None, None, 101)), store)
        ):
            return blocks
    return None


def _holds(blocks: Blocks, store: Store) -> bool:
    ends: Any = [(store.rows, store.cols)] if isinstance(store, Listed) else [store.start, store.last]
    numbers = [
        index // size for end in ends for index, size in ((end[ROW], blocks.height), (end[COL], blocks.width))
    ]
    if isinstance(store, Runs):  # a run down the main diagonal may pass from block to block
        through = (
            (blocks.height == blocks.width)
            & (store.start[ROW] == store.start[COL])
            & (store.step[ROW] == store.step[COL])
        )
        numbers = [number[~through] for number in numbers]
    return all(np.array_equal(numbers[0], number) for number in numbers[1:])


class BlockPlan(Plan):
    """A plan whose θ is the blocks' values."""

    keeps_values = True

    def __init__(self, blocks: Blocks) -> None:
        self.blocks = blocks

    def _view(self, data: Tensor, sizes: Sizes) -> Tensor:
        """`(matrices, blocks, batch, features, nodes of a block)`."""
        return data.view(*sizes[:2], self.blocks.number, -1, sizes.features).permute(0, 2, 1, 4, 3)

    def _read(self, data: Tensor, sizes: Sizes) -> Tensor:
        return self._view(data, sizes).reshape(
            sizes.matrices * self.blocks.number, sizes.batch * sizes.features, -1
        )

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        weights, view = theta.view(-1, *self.blocks[1:]), self._view(out, sizes)
        with without_autocast(x):
            view.copy_(torch.bmm(self._read(x, sizes), weights if transpose else weights.mT).view(view.shape))

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        """The values' gradient may be wanted in a wider type than the data's."""
        factors, out = (self._read(g, sizes).mT, self._read(x, sizes)), out.view(-1, *self.blocks[1:])
        if out.dtype == x.dtype:
            torch.bmm(*factors, out=out)
        else:
            with without_autocast(x):
                out.copy_(torch.bmm(*factors))
