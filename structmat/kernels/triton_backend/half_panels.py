"""cuBLAS panels whose sums stay in float32 when the factors are float16 or bfloat16.

A product with a half-precision result would let cuBLAS round its partial sums, and a transposed product
would round once more for each panel.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..layouts.panels import PanelPlan
from ..plan import Sizes, accumulator
from .launch import room_for_sums


def _wide_product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """The `out=` forms are used because autocast leaves them alone."""
    b = b.expand(len(a), -1, -1)  # one matrix's panel has no batch axis
    if out is None:
        out = room_for_sums(a, *a.shape[:2], b.shape[2])
    if a.is_cpu or torch.version.hip:  # only cuBLAS is known to give float32 from half factors
        return torch.bmm(a.float(), b.float(), out=out)
    return torch.bmm(a, b, out_dtype=torch.float32, out=out)


def _by_lane(data: Tensor, sizes: Sizes) -> Tensor:
    return sizes.view(data).mT.flatten(1, 2)


class HalfPanelPlan(PanelPlan):
    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        if x.dtype == accumulator(x.dtype):
            super().product(theta, x, out, sizes, transpose, constants)
            return
        x, y, panels = _by_lane(x, sizes), sizes.view(out).mT, self._panels(theta, sizes)
        if not transpose:  # each output lies in one panel
            if not self.covers_rows:
                y.zero_()
            for panel, rows, cols in panels:
                y[..., rows].copy_(_wide_product(x[..., cols], panel.mT).unflatten(1, sizes[1:]))
            return
        if self.covers_cols:
            widest, rows, _ = next(panels)
            sums = _wide_product(x[..., rows], widest)
        else:
            sums = room_for_sums(x, *x.shape[:2], self.shape[1]).zero_()
        for panel, rows, cols in panels:
            sums[..., cols].add_(_wide_product(x[..., rows], panel))
        y.copy_(sums.unflatten(1, sizes[1:]))

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        if x.dtype == accumulator(x.dtype):
            super().outer(g, x, out, sizes)
            return
        g, x = _by_lane(g, sizes), _by_lane(x, sizes)
        for panel, rows, cols in self._panels(out, sizes):
            panel = panel.expand(sizes.matrices, -1, -1)
            if out.dtype == torch.float32:
                _wide_product(g[..., rows].mT, x[..., cols], panel)
            else:
                panel.copy_(_wide_product(g[..., rows].mT, x[..., cols]))
