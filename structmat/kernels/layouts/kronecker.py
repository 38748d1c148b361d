"""A Kronecker product with a fixed matrix, factor by factor, each in its own layout."""

from __future__ import annotations

import math
from typing import NamedTuple, cast

from torch import Tensor

from ..._util.memory import empty
from ...pattern.structure import Structure
from ...pattern.terms import are_ones
from ...pattern.terms.kronecker import Kronecker
from ..choice import CERTAIN, Chooser, Layout, Workload
from ..plan import Plan, Planner, Sizes


def _cost(chooser: Chooser, workload: Workload) -> float | None:
    applies = isinstance(chooser.terms, Kronecker) and chooser.terms.fixed is not None
    return CERTAIN if applies and chooser.is_large(workload) else None


def _build(chooser: Chooser) -> Plan:
    terms = cast(Kronecker, chooser.terms)
    factors = [Factor(chooser.of(s).plan, s.shape, not k) for k, s in enumerate(terms.operands)]
    fixed = cast(int, terms.fixed)
    return KroneckerPlan(factors[1 - fixed], factors[fixed], _is_identity(terms.operands[fixed]))


LAYOUT = Layout(_cost, _build)


def _is_identity(s: Structure) -> bool:
    if s.shape != (s.n_terms, s.n_terms) or not s.distinct:
        return False
    return all(are_ones(terms.coefs) and (terms.rows == terms.cols).all() for terms in s.terms.chunks())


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
