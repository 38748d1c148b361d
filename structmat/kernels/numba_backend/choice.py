"""Which layout runs a call: decided from the terms and the width of x, never by timing."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from ..._storage import Listed, Runs
from ..._structure import Structure
from ..gathered import Gathered
from ..layouts import SMALL, Diagonals, Panels, find_diagonals, find_panels, panel_cost
from ..panels import PanelPlan
from ..plan import Plan, Sizes
from .rows import RowPlan, can_spread
from .sweeps import SweepPlan
from .values import Values
from .widths import tile_width

# Nanoseconds a step, fitted to `benchmarks.sweep`. Only their ratios matter.
REORDER = 2.0  # to gather one value from θ, and its gradient back
RUN_TERM, RUN = 0.3, 35  # a lane
ROW_FIXED, ROW_TERM, ROW_NODE = 1.0, 0.125, 2.5  # a term; a term and lane; a node and lane
PANEL_FIXED, PANEL_VALUE, PANEL = 0.8, 0.045, 40_000  # a value; a value and lane; a panel
# Runs need no memory for their terms. Another layout must be this much faster, and may take this many
# values, or this many a parameter.
MARGIN, SPARE_VALUES, SPARE_VALUES_PER_PARAM = 1.2, 1 << 24, 8
ROW_VALUES = 4  # planning compressed rows takes about as much memory as this many values a term


class CpuPlan(Plan):
    def __init__(self, structure: Structure) -> None:
        self.store, self.shape, self.n_params = structure.store, structure.shape, structure.n_params
        self.n_terms = structure.n_terms
        self.layouts: dict[str, Plan] = {}
        self.chosen: dict[int, Plan] = {}

    @cached_property
    def diagonals(self) -> Diagonals | None:
        if isinstance(self.store, Listed) and 2 * self.n_terms >= self.shape[0] * self.shape[1]:
            return None  # half full: panels will do, and the search is slow
        return find_diagonals(self.store)

    @cached_property
    def panels(self) -> Panels | None:
        return find_panels(self.store, self.shape[0]) if self.n_terms >= 16 * self.shape[0] else None

    def _costs(self, width: int) -> dict[str, float]:
        """The estimated time of each layout that is possible, for `width` lanes of float32."""
        n, untied = self.n_terms, self.n_terms == self.n_params
        spreads = untied and width <= tile_width(torch.float32) and can_spread(n, self.shape)
        fixed = ROW_FIXED + (0 if spreads else REORDER if untied else 2 * REORDER)
        costs = {"rows": n * (fixed + width * ROW_TERM) + sum(self.shape) / 2 * width * ROW_NODE}
        area = 0 if self.panels is None else self.panels.offsets[-1]
        if self.panels is not None:
            each = PANEL_FIXED + (0 if untied and n == area else REORDER) + width * PANEL_VALUE
            costs["panels"] = panel_cost(self.panels) * each + (2 + len(self.panels.blocks)) * PANEL
        if self.diagonals is not None:
            runs, slots = self.diagonals
            sweep = width * (runs.n_terms * RUN_TERM + len(runs.length) * RUN)
            costs["runs"] = (sweep + (0 if slots is None else n * REORDER)) / MARGIN if n >= SMALL else 0
            if area > max(SPARE_VALUES, SPARE_VALUES_PER_PARAM * self.n_params):
                del costs["panels"]
        if isinstance(self.store, Runs) and len(costs) > 1 and n * ROW_VALUES > SPARE_VALUES:
            del costs["rows"]
        return costs

    def layout_for(self, width: int) -> str:
        costs = self._costs(width)
        return min(costs, key=costs.__getitem__)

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

    def _plan(self, sizes: Sizes, x: Tensor) -> Plan:
        octave = (sizes.batch * sizes.features * x.itemsize // 4 - 1).bit_length()
        plan = self.chosen.get(octave)
        if plan is None:
            name = self.layout_for(1 << octave)
            plan = self.chosen[octave] = self.layouts.get(name) or self.layouts.setdefault(
                name, self.build(name)
            )
        return plan

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        self._plan(sizes, x).product(theta, x, out, sizes, transpose, constants)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        self._plan(sizes, x).outer(g, x, out, sizes)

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
        self._plan(sizes, x).backward(theta, g, x, dtheta, dx, sizes, transpose, constants)
