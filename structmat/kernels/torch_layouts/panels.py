"""Dense-enough patterns: θ is copied into panels, and BLAS does the arithmetic. For any device."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..layouts import Panels
from ..plan import Plan, Sizes


class PanelPlan(Plan):
    """A plan whose θ is the panels' values. Wrap it in `Gathered` to take a pattern's θ."""

    takes_half = keeps_values = True

    def __init__(self, panels: Panels, shape: tuple[int, int]) -> None:
        self.shape = shape
        self.blocks = [
            (*block, offset)
            for block, offset in zip(panels.blocks.tolist(), panels.offsets.tolist(), strict=False)
        ]
        # The widest goes first: in a transposed product it can then overwrite where the others add.
        self.blocks.sort(key=lambda block: block[2] - block[3])
        self.covers_rows = sum(bottom - top for top, bottom, *_ in self.blocks) == shape[0]
        self.covers_cols = self.blocks[0][2:4] == (0, shape[1])
        self.is_whole = len(self.blocks) == 1 and self.covers_rows and self.covers_cols

    def _panels(self, values: Tensor, sizes: Sizes) -> Iterator[tuple[Tensor, slice, slice]]:
        values = values.view(-1) if sizes.matrices == 1 else values.view(sizes.matrices, -1)
        for top, bottom, left, right, offset in self.blocks:
            panel = values.narrow(-1, offset, (bottom - top) * (right - left))
            yield (
                panel.view(*values.shape[:-1], bottom - top, right - left),
                slice(top, bottom),
                slice(left, right),
            )

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        if self.is_whole and sizes.matrices == sizes.features == 1:
            matrix = theta.view(self.shape)
            torch.mm(
                x.view(sizes.batch, -1), matrix if transpose else matrix.T, out=out.view(sizes.batch, -1)
            )
            return
        x, direct = _nodes_last(x, sizes), sizes.batch == 1 or sizes.features == 1
        y = _nodes_last(out, sizes) if direct else x.new_empty((*x.shape[:-1], self.shape[transpose]))
        if not (self.covers_cols if transpose else self.covers_rows):
            y.zero_()
        for number, (panel, rows, cols) in enumerate(self._panels(theta, sizes)):
            if transpose:
                _multiply(x[..., rows], panel, y[..., cols], add=number > 0)
            else:
                _multiply(x[..., cols], panel.mT, y[..., rows], add=False)
        if not direct:
            sizes.view(out).copy_(y.view(sizes.matrices, sizes.batch, sizes.features, -1).mT)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        g, x = _nodes_last(g, sizes), _nodes_last(x, sizes)
        for panel, rows, cols in self._panels(out, sizes):
            _multiply(g[..., rows].mT, x[..., cols], panel, add=False)


def _nodes_last(data: Tensor, sizes: Sizes) -> Tensor:
    """`(matrices, batch · features, nodes)`, without the first axis for one matrix.

    It is a view if either the batch or the features are 1.
    """
    matrices, batch, features = sizes
    shape = (batch * features, -1) if matrices == 1 else (matrices, batch * features, -1)
    return data.view(shape) if features == 1 else sizes.view(data).mT.reshape(shape)


def _multiply(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    """The `out=` forms are used because autocast leaves them alone."""
    if out.dim() == 2:
        torch.addmm(out, a, b, beta=int(add), out=out)
        return
    result = torch.bmm(a, b, out=out.new_empty(out.shape))
    if add:
        out += result
    else:
        out.copy_(result)
