"""A shared convolution through torch's own. A batch of θ becomes its groups."""

from __future__ import annotations

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._util.memory import deliver
from ..._util.modes import without_autocast
from ...pattern.terms import COL, ROW
from ...pattern.terms.convolution import Convolution
from ..choice import CERTAIN, Chooser, Layout, Workload
from ..plan import Plan, Sizes

_FEW_CHANNELS = 4  # up to this many pairs, runs beat a convolution library


def _cost(chooser: Chooser, workload: Workload) -> float | None:
    if not isinstance(form := chooser.terms, Convolution) or not chooser.is_large(workload):
        return None
    return CERTAIN if form.in_channels * form.out_channels > _FEW_CHANNELS or max(form.strides) > 1 else None


LAYOUT = Layout(_cost, lambda c: ConvolutionPlan(cast(Convolution, c.terms), c.kernels.device))


class ConvolutionPlan(Plan):
    def __init__(self, form: Convolution, device: torch.device) -> None:
        self.form, self.takes_half, self.delivers = form, device.type != "cpu", device.type == "cpu"
        self.images = (form.out_channels, *form.outputs), (form.in_channels, *form.sizes)
        self.options = (
            form.strides,
            [pad // 2 for pad in form.padding],
            form.gaps,
            False,
            [0] * len(form.sizes),
        )
        # padding="same" with an even kernel has one more zero at the end of an axis.
        self.extra = [side for pad in reversed(form.padding) for side in (0, pad % 2)]
        self.padded = tuple(size + pad % 2 for size, pad in zip(form.sizes, form.padding, strict=True))

    def _view(self, data: Tensor, sizes: Sizes, side: int) -> Tensor:
        """`(batch, features, matrices, channels, *image)`."""
        return data.view(*sizes[:2], *self.images[side], sizes.features).movedim((-1, 0), (1, 2))

    def _read(self, data: Tensor, sizes: Sizes, side: int) -> Tensor:
        images = data if sizes.matrices == sizes.features == 1 else self._view(data, sizes, side)
        images = images.reshape(sizes.batch * sizes.features, -1, *self.images[side][1:])
        return F.pad(images, self.extra) if side == COL and any(self.extra) else images

    def _write(self, images: Tensor, out: Tensor, sizes: Sizes, side: int) -> None:
        if side == COL and any(self.extra):
            images = F.pad(images, [-pad for pad in self.extra])
        deliver(out, out if sizes.matrices == sizes.features == 1 else self._view(out, sizes, side), images)

    def _gradients(
        self,
        theta: Tensor,
        g: Tensor,
        x: Tensor | None,
        dtheta: Tensor | None,
        dx: Tensor | None,
        sizes: Sizes,
    ) -> None:
        """Those that are asked for, with g on the rows. An input that only gives a shape is never read."""
        weight, g = theta.view(-1, *self.form.weight_shape[1:]), self._read(g, sizes, ROW)
        shape = (len(g), sizes.matrices * self.form.in_channels, *self.padded)
        images = g.new_empty(shape) if x is None else self._read(x, sizes, COL)
        wanted = (dx is not None, dtheta is not None, False)
        grads = torch.ops.aten.convolution_backward.default(
            g, images, weight, None, *self.options, sizes.matrices, wanted
        )
        if dx is not None:
            self._write(grads[0], dx, sizes, COL)
        if dtheta is not None:
            deliver(dtheta, dtheta, grads[1])

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        if transpose != self.form.is_transposed:
            self._gradients(theta, x, None, None, out, sizes)
            return
        weight = theta.view(-1, *self.form.weight_shape[1:])
        with without_autocast(x):
            self._write(
                torch.convolution(self._read(x, sizes, COL), weight, None, *self.options, sizes.matrices),
                out,
                sizes,
                ROW,
            )

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        g, x = (x, g) if self.form.is_transposed else (g, x)
        self._gradients(x.new_empty(out.shape), g, x, out, None, sizes)

    def backward(
        self,
        theta: Tensor,
        g: Tensor,
        x: Tensor,
        dtheta: Tensor,
        dx: Tensor,
        sizes: Sizes,
        transpose: bool,
        constants: bool,
    ) -> None:
        if transpose != self.form.is_transposed:
            super().backward(theta, g, x, dtheta, dx, sizes, transpose, constants)
        else:
            self._gradients(theta, g, x, dtheta, dx, sizes)
