"""Equal blocks along the diagonal, each dense enough for BLAS, as one `bmm`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array
from ..._util.modes import without_autocast
from ...pattern.terms import COL, ROW, Explicit
from ..choice import SAMPLE_STEP, SMALL, Chooser, Layout, Workload
from ..plan import Plan, Sizes, Slots


class Blocks(NamedTuple):
    number: int
    height: int
    width: int


def _cost(chooser: Chooser, workload: Workload) -> float | None:
    if (rates := workload.rates) is None or (blocks := chooser.found(_search)) is None:
        return None
    number, height, width = blocks
    in_place = chooser.n_terms == chooser.n_params == math.prod(blocks)
    each = (0 if in_place else rates.reorder) + rates.panel_value
    arithmetic = (height + 12) * (width + 12) * workload.width * rates.blas
    return number * (height * width * each + arithmetic) + 2 * rates.call


def _build(chooser: Chooser) -> Plan:
    """The blocks lie row-major, one after another."""
    blocks = cast(Blocks, chooser.found(_search))
    terms = chooser.explicit.cut(ROW, blocks.height)
    places = terms.flattened(terms.first[COL] // blocks.width * -blocks.width, blocks.width)
    return chooser.kernels.on_theta(BlockPlan(blocks), Slots(places, math.prod(blocks)), chooser.n_params)


LAYOUT = Layout(_cost, _build)


def _search(chooser: Chooser) -> Blocks | None:
    """The smallest equal blocks that hold all terms, if there are several and they are full enough."""
    if chooser.n_terms < max(SMALL, 4 * chooser.shape[0]):
        return None
    terms, shape, fill = chooser.explicit, chooser.shape, chooser.kernels.panel_style.fill
    common, area = math.gcd(*shape), shape[0] * shape[1]
    small = np.arange(1, math.isqrt(min(common, 2**40)) + 1)
    small = small[common % small == 0]
    for number in sorted({*small.tolist(), *(common // small).tolist()} - {1}, reverse=True):
        blocks = Blocks(number, shape[0] // number, shape[1] // number)
        if terms.n_terms <= 4 * area // number <= 4 * fill * terms.n_terms and all(
            _holds(blocks, part) for part in (terms.take(slice(None, None, SAMPLE_STEP)), terms)
        ):
            return blocks
    return None


def _holds(blocks: Blocks, terms: Explicit) -> bool:
    def numbers(end: Any) -> list[Array]:
        return [end[ROW] // blocks.height, end[COL] // blocks.width]

    found = numbers(terms.first)
    if runs := terms.as_runs():  # a run down the main diagonal may pass from block to block
        through = (runs.start[ROW] == runs.start[COL]) & (runs.step[ROW] == runs.step[COL])
        through &= blocks.height == blocks.width
        found = [number[~through] for number in found + numbers(runs.last)]
    return all(np.array_equal(found[0], number) for number in found[1:])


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
