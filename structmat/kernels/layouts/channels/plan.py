"""The three contractions, as runs of the two sides on views of the tensors."""

from __future__ import annotations

from functools import cached_property

from torch import Tensor

from ...._util.memory import empty
from ...plan import Pair, Plan, Sizes
from .choice import SideChooser
from .factors import Factors


class ChannelPlan(Plan):
    def __init__(self, factors: Factors, by_row: SideChooser) -> None:
        self.factors, self.by_row, self.takes_half = factors, by_row, by_row.nodes.kernels.takes_half

    @cached_property
    def by_col(self) -> SideChooser:
        nodes = self.by_row.nodes.of(self.factors.nodes.transposed())
        return SideChooser(nodes, self.factors.channels.shape[::-1], self.by_row.methods)

    def _view(self, data: Tensor, sizes: Sizes, axis: int) -> Tensor:
        """`(matrices, batch, features, nodes, channels)`, for data on the rows or on the columns."""
        matrices, batch, features = sizes
        channels = self.by_row.channels[axis]
        if self.factors.matrices.channels_first:
            return data.view(matrices, batch, channels, -1, features).transpose(2, 4)
        return data.view(matrices, batch, -1, channels, features).movedim(4, 2)

    def _weights(self, theta: Tensor, sizes: Sizes, transpose: bool) -> Tensor:
        weights = self.factors.matrices.view(theta.view(sizes.matrices, -1))
        return weights.mT if transpose else weights

    def _run(
        self, sizes: Sizes, transpose: bool, source: Tensor, product: Pair | None, outer: Pair | None
    ) -> None:
        """The batch and the features become one axis, which takes a copy if there are several of both."""
        side, pending = self.by_col if transpose else self.by_row, None
        if product is not None:
            out = self._view(product[1], sizes, transpose)
            if sizes.batch > 1 and sizes.features > 1:
                pending, out = out, empty(out.shape, out)
            product = self._weights(product[0], sizes, transpose), out.flatten(1, 2)
        if outer is not None:
            outer = (
                self._view(outer[0], sizes, transpose).flatten(1, 2),
                self._weights(outer[1], sizes, transpose),
            )
        side.run(self._view(source, sizes, not transpose).flatten(1, 2), product, outer)
        if pending is not None:
            pending.copy_(out)

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        self._run(sizes, transpose, x, (theta, out), None)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        self._run(sizes, False, x, None, (g, out))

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
        self._run(sizes, not transpose, g, (theta, dx), (x, dtheta))
