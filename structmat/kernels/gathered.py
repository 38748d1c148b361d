"""A plan on a layout's own array of values, made into a plan on θ."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor

from .._util.memory import empty
from .plan import Plan, Sizes

# A batch of θ is worked through in groups, so that its values never take more elements than this or one θ's.
GROUP_ELEMENTS = 1 << 22


class ValueMap(Protocol):
    """The affine map from θ to a layout's values, on `(matrices, ...)` tensors."""

    count: int
    is_identity: bool

    def values(self, theta: Tensor, matrices: int, constants: bool) -> Tensor: ...

    def gradient(self, dvalues: Tensor, dtheta: Tensor, matrices: int) -> None:
        """Write the transposed linear part, applied to `dvalues`, into `dtheta`."""


def groups(count: int, sizes: Sizes, *tensors: Tensor) -> Iterator[tuple[Sizes, tuple[Tensor, ...]]]:
    """The tensors, split along the batch of matrices so that each group's `count` values stay bounded."""
    step = max(1, GROUP_ELEMENTS // max(count, 1))
    if sizes.matrices <= step:
        yield sizes, tensors
        return
    for parts in zip(
        *(t.view(sizes.matrices, t.numel() // sizes.matrices).split(step) for t in tensors), strict=True
    ):
        yield sizes._replace(matrices=len(parts[0])), parts


class Gathered(Plan):
    """`inner` runs on `value_map`'s values."""

    def __init__(self, inner: Plan, value_map: ValueMap) -> None:
        self.inner, self.map = inner, value_map

    def _room(self, dtheta: Tensor, sizes: Sizes) -> Tensor:
        return dtheta if self.map.is_identity else empty((sizes.matrices, self.map.count), dtheta)

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        for part, (theta_, x_, out_) in groups(self.map.count, sizes, theta, x, out):
            self.inner.product(
                self.map.values(theta_, part.matrices, constants), x_, out_, part, transpose, False
            )

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        for part, (g_, x_, out_) in groups(self.map.count, sizes, g, x, out):
            dvalues = self._room(out_, part)
            self.inner.outer(g_, x_, dvalues, part)
            self.map.gradient(dvalues, out_, part.matrices)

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
        for part, (theta_, g_, x_, dtheta_, dx_) in groups(self.map.count, sizes, theta, g, x, dtheta, dx):
            values, dvalues = self.map.values(theta_, part.matrices, constants), self._room(dtheta_, part)
            self.inner.backward(values, g_, x_, dvalues, dx_, part, transpose, False)
            self.map.gradient(dvalues, dtheta_, part.matrices)
