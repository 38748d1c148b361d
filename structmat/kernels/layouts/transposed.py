"""A described transpose inside another structure. At the top, `dispatch.py` swaps the sides itself."""

from __future__ import annotations

from typing import cast

from torch import Tensor

from ...pattern.structure import Structure
from ..choice import CERTAIN, Chooser, Demand, Layout
from ..plan import Plan, Planner, Sizes


def _cost(chooser: Chooser, demand: Demand) -> float | None:
    return CERTAIN if chooser.mirror and chooser.terms.is_described and chooser.is_large(demand) else None


LAYOUT = Layout(_cost, lambda c: TransposedPlan(c.of(cast(Structure, c.mirror)).plan))


class TransposedPlan(Plan):
    def __init__(self, plan: Planner) -> None:
        self.plan = plan

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        self.plan(sizes, x).product(theta, x, out, sizes, not transpose, constants)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        self.plan(sizes, x).outer(x, g, out, sizes)
