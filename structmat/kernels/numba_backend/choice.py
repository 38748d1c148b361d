"""Which layout runs a call: decided from the terms and the width of x, never by timing."""

from __future__ import annotations

from functools import cached_property

from torch import Tensor

from ..._structure import Structure
from ..gathered import Gathered
from ..layouts import Diagonals, Panels, find_diagonals, find_panels, panel_cost
from ..panels import PanelPlan
from ..plan import Plan, Sizes
from .rows import RowPlan
from .sweeps import SweepPlan
from .values import Values

# A step costs about `size * (fixed + width * per_value)` nanoseconds, where the size is the number of
# terms or the panels' area, and the width is batch × features. Only the ratios matter.
COSTS = {"runs": (0.3, 0.12), "rows": (2.5, 0.08), "panels": (1.2, 0.036)}
# Panels may take this many values, or this many a parameter, where runs could do without them.
PANEL_VALUES, PANEL_VALUES_PER_PARAM = 1 << 24, 8


class CpuPlan(Plan):
    def __init__(self, structure: Structure) -> None:
        self.store, self.shape, self.n_params = structure.store, structure.shape, structure.n_params
        self.n_terms = structure.n_terms
        self.layouts: dict[str, Plan] = {}
        self.chosen: dict[int, Plan] = {}

    @cached_property
    def diagonals(self) -> Diagonals | None:
        return find_diagonals(self.store)

    @cached_property
    def panels(self) -> Panels | None:
        return find_panels(self.store, self.shape[0])

    def layout_for(self, width: int) -> str:
        def cost(name: str, size: float) -> float:
            return size * (COSTS[name][0] + width * COSTS[name][1])

        dense = float("inf")
        if self.n_terms >= 16 * self.shape[0] and self.panels is not None:
            dense = cost("panels", panel_cost(self.panels))
        if (
            self.n_terms * 1.5 >= self.shape[0] * self.shape[1]
            and dense < cost("rows", self.n_terms)
            and not self._is_regular()
        ):
            return "panels"
        if self.diagonals is None:
            return "panels" if dense < cost("rows", self.n_terms) else "rows"
        room = max(PANEL_VALUES, PANEL_VALUES_PER_PARAM * self.n_params)
        if dense < cost("runs", self.n_terms) and self.panels is not None and self.panels.offsets[-1] <= room:
            return "panels"
        return "runs"

    def _is_regular(self) -> bool:
        return getattr(self.store, "is_diagonal", False)

    def build(self, name: str) -> Plan:
        if name == "panels" and self.panels is not None:
            return Gathered(
                PanelPlan(self.panels, self.shape), Values(self.panels.slots(self.store), self.n_params)
            )
        if name == "runs" and self.diagonals is not None:
            runs, slots = self.diagonals
            if slots is None:
                return SweepPlan(runs, self.shape, self.n_params)
            return Gathered(SweepPlan(runs, self.shape, slots.size), Values(slots, self.n_params))
        return RowPlan(self.store, self.shape, self.n_params)

    def _plan(self, sizes: Sizes) -> Plan:
        octave = (sizes.batch * sizes.features).bit_length()
        plan = self.chosen.get(octave)
        if plan is None:
            name = self.layout_for(1 << (octave - 1))
            plan = self.chosen[octave] = self.layouts.get(name) or self.layouts.setdefault(
                name, self.build(name)
            )
        return plan

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        self._plan(sizes).product(theta, x, out, sizes, transpose, constants)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        self._plan(sizes).outer(g, x, out, sizes)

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
        self._plan(sizes).backward(theta, g, x, dtheta, dx, sizes, transpose, constants)
