"""Plans made of other structures' plans: a Kronecker product, and a sum."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..._util.memory import empty
from ..plan import Plan, Sizes

#: A part's plan for these sizes and this data.
Planner = Callable[[Sizes, Tensor], Plan]


class Factor(NamedTuple):
    plan: Planner
    shape: tuple[int, int]
    is_left: bool

    def sizes(self, sizes: Sizes, other: int) -> Sizes:
        """The other factor's `other` nodes join the features or the batch."""
        matrices, batch, features = sizes
        return (
            Sizes(matrices, batch, other * features)
            if self.is_left
            else Sizes(matrices, batch * other, features)
        )


class KroneckerPlan(Plan):
    """The fixed factor along its axis, unless it is the identity, and then the trained one along the other."""

    def __init__(self, trained: Factor, fixed: Factor, is_identity: bool) -> None:
        self.trained, self.fixed, self.is_identity = trained, fixed, is_identity

    def _mixed(self, x: Tensor, sizes: Sizes, transpose: bool) -> tuple[Tensor, Sizes]:
        """x after the fixed factor, and the sizes in which the trained factor sees it."""
        fixed, nodes = self.fixed, self.trained.shape[not transpose]
        after = self.trained.sizes(sizes, fixed.shape[transpose])
        if self.is_identity:
            return x, after
        mixed = empty((math.prod(after), nodes), x)
        shared = fixed.sizes(Sizes(1, sizes.matrices * sizes.batch, sizes.features), nodes)
        fixed.plan(shared, x).product(x.new_empty(0), x, mixed, shared, transpose, True)
        return mixed, after

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        x, sizes = self._mixed(x, sizes, transpose)
        self.trained.plan(sizes, x).product(theta, x, out, sizes, transpose, constants)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        x, sizes = self._mixed(x, sizes, False)
        self.trained.plan(sizes, x).outer(g, x, out, sizes)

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
        if not self.is_identity:
            super().backward(theta, g, x, dtheta, dx, sizes, transpose, constants)
            return
        sizes = self.trained.sizes(sizes, self.fixed.shape[0])
        self.trained.plan(sizes, x).backward(theta, g, x, dtheta, dx, sizes, transpose, constants)


class SumPlan(Plan):
    """Two sets of terms on one θ."""

    def __init__(self, first: Plan, second: Planner) -> None:
        self.first, self.second = first, second

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        more = empty(out.shape, out)
        self.first.product(theta, x, out, sizes, transpose, constants)
        self.second(sizes, x).product(theta, x, more, sizes, transpose, constants)
        out += more

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        more = empty(out.shape, out)
        self.first.outer(g, x, out, sizes)
        self.second(sizes, x).outer(g, x, more, sizes)
        out += more
