"""A plan on a layout's own array of values, made into a plan on θ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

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


def is_grouped(count: int, matrices: int) -> bool:
    return matrices > 1 and matrices * count > GROUP_ELEMENTS


def groups(count: int, sizes: Sizes, *tensors: Any) -> Sequence[tuple[Sizes, tuple[Any, ...]]]:
    """The tensors, split along the batch of matrices so that each group's `count` values stay bounded.

    `None` stays `None`.
    """
    if not is_grouped(count, sizes.matrices):
        return ((sizes, tensors),)
    step = max(1, GROUP_ELEMENTS // count)
    flat = [
        t.view(sizes.matrices, t.numel() // sizes.matrices) if t is not None and t.is_contiguous() else t
        for t in tensors
    ]
    return [
        (
            sizes._replace(matrices=min(step, sizes.matrices - first)),
            tuple(None if t is None else t[first : first + step] for t in flat),
        )
        for first in range(0, sizes.matrices, step)
    ]


class CachedValues:
    """A `ValueMap` for one θ, which lays each group of its matrices out once."""

    def __init__(self, value_map: ValueMap) -> None:
        self.map, self.count, self.is_identity = value_map, value_map.count, value_map.is_identity
        self.known: dict[tuple[int, int, bool], Tensor] = {}

    def values(self, theta: Tensor, matrices: int, constants: bool) -> Tensor:
        key = (int(theta.storage_offset()), matrices, constants)
        if key not in self.known:
            self.known[key] = self.map.values(theta, matrices, constants)
        return self.known[key]

    def gradient(self, dvalues: Tensor, dtheta: Tensor, matrices: int) -> None:
        self.map.gradient(dvalues, dtheta, matrices)


class GatherPlan(Plan):
    """`inner` runs on `value_map`'s values."""

    def __init__(self, inner: Plan, value_map: ValueMap) -> None:
        self.inner, self.map = inner, value_map
        #: The plan for a θ that is not split into groups. Only that one may be prepared, so groups use `inner`.
        self.whole = inner
        self.keeps_values, self.delivers = inner.keeps_values, inner.delivers

    def prepared(self, for_many: bool) -> Plan:
        # A θ that is read in place is never copied. Its products would then differ after a write that is not counted.
        plan, for_many = type(self)(self.inner, self.map), for_many and not self.map.is_identity
        plan.whole, plan.map, plan.takes_half = (
            self.inner.prepared(for_many),
            CachedValues(self.map),
            self.takes_half,
        )
        return plan

    def _room(self, dtheta: Tensor, sizes: Sizes) -> Tensor:
        return dtheta if self.map.is_identity else empty((sizes.matrices, self.map.count), dtheta)

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        for part, (theta_, x_, out_) in groups(self.map.count, sizes, theta, x, out):
            values = self.map.values(theta_, part.matrices, constants)
            (self.whole if part is sizes else self.inner).product(
                values, x_, out_, part, transpose, constants
            )

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        for part, (g_, x_, out_) in groups(self.map.count, sizes, g, x, out):
            dvalues = self._room(out_, part)
            self.inner.outer(g_, x_, dvalues, part)
            self.map.gradient(dvalues, out_, part.matrices)

    def outers(self, gs: Sequence[Tensor], xs: Sequence[Tensor], out: Tensor, sizes: Sizes) -> None:
        for part, (out_, *data) in groups(self.map.count, sizes, out, *gs, *xs):
            dvalues = self._room(out_, part)
            self.inner.outers(data[: len(gs)], data[len(gs) :], dvalues, part)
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
            inner = self.whole if part is sizes else self.inner
            inner.backward(values, g_, x_, dvalues, dx_, part, transpose, constants)
            self.map.gradient(dvalues, dtheta_, part.matrices)
