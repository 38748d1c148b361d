"""The three contractions, as runs of the two sides on views of the tensors."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from ...._util.memory import empty
from ...plan import Pair, Plan, Sizes
from .choice import SideChooser
from .factors import Factors


class ChannelPlan(Plan):
    def __init__(self, factors: Factors, by_row: SideChooser) -> None:
        self.factors, self.by_row, self.takes_half = factors, by_row, by_row.nodes.kernels.takes_half
        theta = torch.empty((2, factors.matrices.number * by_row.area), device="meta")
        weights = factors.matrices.view(theta)
        #: By side, since one `as_strided` takes far less time than the views that it stands for.
        self.weight_forms = [(tuple(view.shape), view.stride()) for view in (weights, weights.mT)]

    @cached_property
    def by_col(self) -> SideChooser:
        nodes = self.by_row.nodes.of(self.factors.nodes.transposed())
        return SideChooser(nodes, self.factors.channels.shape[::-1], self.by_row.methods)

    def _data(self, data: Tensor, sizes: Sizes, axis: int) -> Tensor:
        """`(matrices, width, nodes, channels)`, for data on the rows or the columns whose batch or features are 1."""
        matrices, batch, features = sizes
        nodes, channels = self.by_row.nodes.shape[axis], self.by_row.channels[axis]
        node, channel = (1, nodes) if self.factors.matrices.channels_first else (channels, 1)
        sample = nodes * channels * features
        return data.as_strided(
            (matrices, batch * features, nodes, channels),
            (batch * sample, 1 if features > 1 else sample, node * features, channel * features),
        )

    def _run(
        self, sizes: Sizes, transpose: bool, source: Tensor, product: Pair | None, outer: Pair | None
    ) -> None:
        if sizes.batch > 1 and sizes.features > 1:
            self._run_on_one_sample(sizes, transpose, source, product, outer)
            return
        shape, strides = self.weight_forms[transpose]
        shape = (sizes.matrices, *shape[1:])
        if product is not None:
            product = product[0].as_strided(shape, strides), self._data(product[1], sizes, transpose)
        if outer is not None:
            outer = self._data(outer[0], sizes, transpose), outer[1].as_strided(shape, strides)
        source = self._data(source, sizes, not transpose)
        if not source.is_cpu:  # so that only a width's first call copies tables to the device
            self.by_row.make_tables(source)
            self.by_col.make_tables(source)
        (self.by_col if transpose else self.by_row).run(source, product, outer)

    def _run_on_one_sample(
        self, sizes: Sizes, transpose: bool, source: Tensor, product: Pair | None, outer: Pair | None
    ) -> None:
        """The batch joins the features."""

        def joined(data: Tensor) -> Tensor:
            return sizes.view(data).transpose(1, 2)

        into = product and (product[0], empty(joined(product[1]).shape, source))
        outer = outer and (joined(outer[0]).contiguous(), outer[1])
        wide = Sizes(sizes.matrices, 1, sizes.batch * sizes.features)
        self._run(wide, transpose, joined(source).contiguous(), into, outer)
        if product and into:
            joined(product[1]).copy_(into[1])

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
