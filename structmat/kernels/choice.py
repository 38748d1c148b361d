"""Which layout runs a call, on every backend: decided from the structure and the shapes, never by timing."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from .._util.torch_private import plain_tensors
from ..pattern.resident import Resident
from ..pattern.storage import Deferred, Listed, Runs, Store
from ..pattern.structure import Structure
from .layouts import SMALL, Diagonals, Panels, find_diagonals, find_panels, panel_cost
from .plan import Kernels, Plan, Rates, Sizes

# Runs need no memory for their terms. Another layout must be this much faster, and may take this many
# values, or this many a parameter.
MARGIN, SPARE_VALUES, SPARE_VALUES_PER_PARAM = 1.2, 1 << 24, 8
ROW_VALUES = 4  # planning compressed rows takes about as much memory as this many values a term


class Chooser:
    """One structure's plans on one backend and device. It must not refer to the structure, which owns it."""

    def __init__(self, structure: Structure, kernels: Kernels) -> None:
        self.terms, self.shape, self.n_params = structure.terms, structure.shape, structure.n_params
        self.n_terms, self.kernels = structure.n_terms, kernels
        self.plans: dict[str, Plan] = {}
        self.chosen: dict[tuple[int, torch.dtype, bool], Plan] = {}

    def plan(self, sizes: Sizes, x: Tensor) -> Plan:
        """Widths within an octave share a plan."""
        octave = (sizes.batch * sizes.features - 1).bit_length()
        key = (octave, x.dtype, x.is_cpu or torch.backends.cuda.matmul.fp32_precision != "tf32")
        plan = self.chosen.get(key)
        if plan is None:
            name = self.layout_for(1 << octave, x.dtype)
            with plain_tensors():
                plan = self.plans.get(name) or self.plans.setdefault(
                    name, self.kernels.build(lambda: self._build(name))
                )
            self.chosen[key] = plan
        return plan

    def layout_for(self, width: int, dtype: torch.dtype = torch.float32) -> str:
        if isinstance(self.terms, Resident):
            return "resident"
        if (
            width == 1
            and isinstance(self.store, Listed)
            and self.n_terms <= self.kernels.most_listed
            and 16 * self.shape[0] > self.n_terms
        ):
            return "listed"
        rates = self.kernels.rates(dtype)
        costs = {"rows": 0.0} if rates is None else self.costs(rates, width)
        return min(costs, key=costs.__getitem__)

    @cached_property
    def store(self) -> Store:
        return self.terms.joined() if isinstance(self.terms, Deferred | Resident) else self.terms

    @cached_property
    def diagonals(self) -> Diagonals | None:
        if isinstance(self.store, Listed) and 2 * self.n_terms >= self.shape[0] * self.shape[1]:
            return None  # half full: panels will do, and the search is slow
        found = find_diagonals(self.store)
        if found is None:
            return None
        n_values = self.n_params if found.slots is None else found.slots.size
        return found if self.kernels.sweeps_well(found.runs, n_values) else None

    @cached_property
    def panels(self) -> Panels | None:
        if self.n_terms < 16 * self.shape[0]:
            return None
        return find_panels(self.store, *self.shape, self.kernels.panel_style)

    def costs(self, rates: Rates, width: int) -> dict[str, float]:
        """The estimated time of a step in each layout that is possible."""
        n, untied = self.n_terms, self.n_terms == self.n_params
        in_order = untied and self.kernels.keeps_order(n, self.shape, width * rates.lane)
        reorder = 0 if in_order else rates.reorder if untied else 2 * rates.reorder
        lanes = width * rates.lane
        costs = {
            "rows": n * (rates.row + reorder + lanes * rates.row_term)
            + sum(self.shape) / 2 * lanes * rates.row_node
        }
        area = 0 if self.panels is None else self.panels.offsets[-1]
        if self.panels is not None:
            each = rates.panel_value + (0 if untied and n == area else rates.reorder) + width * rates.blas
            costs["panels"] = panel_cost(self.panels) * each + (2 + len(self.panels.blocks)) * rates.call
        if self.diagonals is not None:
            runs, slots = self.diagonals
            sweep = lanes * (runs.n_terms * rates.run_term + len(runs.length) * rates.run)
            costs["runs"] = (
                (sweep + (0 if slots is None else n * rates.reorder)) / MARGIN if n >= SMALL else 0
            )
            if area > max(SPARE_VALUES, SPARE_VALUES_PER_PARAM * self.n_params):
                del costs["panels"]
        if isinstance(self.store, Runs) and len(costs) > 1 and n * ROW_VALUES > SPARE_VALUES:
            del costs["rows"]
        return costs

    def _build(self, name: str) -> Plan:
        kernels, shape, n_params = self.kernels, self.shape, self.n_params
        if name == "resident":
            assert isinstance(self.terms, Resident)
            return kernels.resident(self.terms, shape, n_params)
        if name == "listed":
            return kernels.listed(self.store.listed(), shape, n_params)
        if name == "panels":
            assert self.panels is not None
            return kernels.on_theta(
                kernels.panels(self.panels, shape), self.panels.slots(self.store), n_params
            )
        if name == "runs":
            assert self.diagonals is not None
            runs, slots = self.diagonals
            if slots is None:
                return kernels.runs(runs, shape, n_params)
            return kernels.on_theta(kernels.runs(runs, shape, slots.size), slots, n_params)
        return kernels.rows(self.store, shape, n_params)
