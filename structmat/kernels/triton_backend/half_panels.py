"""cuBLAS panels whose sums stay in float32 when the factors are float16 or bfloat16.

A product with a half-precision result would let cuBLAS round its partial sums, and a transposed product
would round once more for each panel.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..library.panels import PanelPlan
from ..plan import Sizes, accumulator


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    b = b.expand(len(a), -1, -1)  # one matrix's panel has no batch axis
    with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
        if a.is_cpu or torch.version.hip:  # only cuBLAS is known to give float32 from half factors
            return torch.bmm(a.float(), b.float())
        return torch.bmm(a, b, out_dtype=torch.float32)


def _by_lane(data: Tensor, sizes: Sizes) -> Tensor:
    return sizes.view(data).mT.flatten(1, 2)


class HalfPanelPlan(PanelPlan):
    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        if x.dtype == accumulator(x.dtype):
            super().product(theta, x, out, sizes, transpose, constants)
            return
        x = _by_lane(x, sizes)
        y = x.new_zeros((*x.shape[:2], self.shape[transpose]), dtype=torch.float32)
        for panel, rows, cols in self._panels(theta, sizes):
            read, written, weights = (rows, cols, panel) if transpose else (cols, rows, panel.mT)
            y[..., written].add_(_wide_product(x[..., read], weights))
        sizes.view(out).copy_(y.unflatten(1, (sizes.batch, sizes.features)).mT)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        if x.dtype == accumulator(x.dtype):
            super().outer(g, x, out, sizes)
            return
        g, x = _by_lane(g, sizes), _by_lane(x, sizes)
        for panel, rows, cols in self._panels(out, sizes):
            panel.copy_(_wide_product(g[..., rows].mT, x[..., cols]).view_as(panel))
