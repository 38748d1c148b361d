"""Plans made of other structures' plans: a Kronecker product, a sum, and parts placed in a larger matrix."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ..._util.memory import empty
from ...pattern.storage import COL, ROW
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
    """One factor along its axis and then the other, in the order that has the smaller result in between."""

    def __init__(self, trained: Factor, fixed: Factor, is_identity: bool) -> None:
        self.trained, self.fixed, self.is_identity = trained, fixed, is_identity

    def _mixes_first(self, transpose: bool) -> bool:
        fixed, trained = self.fixed.shape, self.trained.shape
        return fixed[transpose] * trained[not transpose] <= fixed[not transpose] * trained[transpose]

    def _mix(self, x: Tensor, out: Tensor, sizes: Sizes, nodes: int, transpose: bool) -> None:
        """The fixed factor, on data that has `nodes` along the trained factor's axis."""
        shared = self.fixed.sizes(Sizes(1, sizes.matrices * sizes.batch, sizes.features), nodes)
        self.fixed.plan(shared, x).product(x.new_empty(0), x, out, shared, transpose, True)

    def _mixed(self, x: Tensor, sizes: Sizes, transpose: bool) -> tuple[Tensor, Sizes]:
        """x after the fixed factor, and the sizes in which the trained factor sees it."""
        nodes = self.trained.shape[not transpose]
        after = self.trained.sizes(sizes, self.fixed.shape[transpose])
        if self.is_identity:
            return x, after
        mixed = empty((math.prod(after), nodes), x)
        self._mix(x, mixed, sizes, nodes, transpose)
        return mixed, after

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        if self.is_identity or self._mixes_first(transpose):
            x, sizes = self._mixed(x, sizes, transpose)
            self.trained.plan(sizes, x).product(theta, x, out, sizes, transpose, constants)
            return
        before, nodes = (
            self.trained.sizes(sizes, self.fixed.shape[not transpose]),
            self.trained.shape[transpose],
        )
        between = empty((math.prod(before), nodes), x)
        self.trained.plan(before, x).product(theta, x, between, before, transpose, constants)
        self._mix(between, out, sizes, nodes, transpose)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        if self._mixes_first(False):
            x, sizes = self._mixed(x, sizes, False)
        else:
            g, sizes = self._mixed(g, sizes, True)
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


class Piece(NamedTuple):
    """A plan on some of the rows, columns and parameters. If `transposed`, it is the plan of their transpose."""

    plan: Planner
    nodes: tuple[slice, slice]
    params: slice
    transposed: bool

    def data(self, data: Tensor, sizes: Sizes, side: int) -> Tensor:
        return sizes.view(data)[:, :, self.nodes[side]]

    def values(self, theta: Tensor, sizes: Sizes) -> Tensor:
        return theta.view(sizes.matrices, -1)[:, self.params]


class PartsPlan(Plan):
    """The sum of pieces, each in its own layout. Each has parameters."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        out.zero_()
        for piece in self.pieces:
            given = piece.values(theta, sizes).contiguous(), piece.data(x, sizes, not transpose).contiguous()
            with _added_to(piece.data(out, sizes, transpose)) as y:
                piece.plan(sizes, x).product(*given, y, sizes, transpose != piece.transposed, constants)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        out.zero_()
        for piece in self.pieces:
            a, b = piece.data(g, sizes, ROW).contiguous(), piece.data(x, sizes, COL).contiguous()
            with _added_to(piece.values(out, sizes)) as dtheta:
                piece.plan(sizes, x).outer(*((b, a) if piece.transposed else (a, b)), dtheta, sizes)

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
        dtheta.zero_()
        dx.zero_()
        for piece in self.pieces:
            values = piece.values(theta, sizes).contiguous()
            a, b = (
                piece.data(g, sizes, transpose).contiguous(),
                piece.data(x, sizes, not transpose).contiguous(),
            )
            with (
                _added_to(piece.values(dtheta, sizes)) as dvalues,
                _added_to(piece.data(dx, sizes, not transpose)) as db,
            ):
                piece.plan(sizes, x).backward(
                    values, a, b, dvalues, db, sizes, transpose != piece.transposed, constants
                )


@contextlib.contextmanager
def _added_to(total: Tensor) -> Iterator[Tensor]:
    part = empty(total.shape, total)
    yield part
    total += part
