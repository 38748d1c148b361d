"""Which layout a structure gets on the GPU.

The choice depends on the terms alone, and the tables of all three contractions are made with the plan.
So no later call, whatever its sizes or direction, copies anything from the host.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._storage import PARAM, Runs
from ..._structure import Structure
from ..layouts import Panels, find_diagonals, find_panels, panel_cost
from ..plan import Plan, Sizes
from .half_panels import HalfPanelPlan
from .rows import RowPlan
from .sweeps import SweepPlan
from .tables import Tables
from .values import on_theta

# Panels may cost this many values a term where the other choice is compressed rows, and where it is runs.
FILL_OVER_ROWS, FILL_OVER_RUNS = 8, 3
# Each panel is a launch: there may be this many, or one for this many terms.
FEW_PANELS, PANEL_TERMS = 8, 1 << 16
# A pattern of runs, which needs no values at all, is expanded only up to this many terms a parameter.
FEW_TERMS, TERMS_PER_PARAM = 1 << 23, 4
# One program adds up all the runs through a parameter. Beyond this many, compressed rows share the work.
MAX_RUNS_PER_PARAM = 1024
# It also takes its runs one after another, so more than this many must have this mean length.
FEW_RUNS, MIN_RUN_LENGTH = 64, 16


def _worthwhile_panels(structure: Structure, fill: int) -> Panels | None:
    n_terms, n_rows = structure.n_terms, structure.shape[0]
    panels = find_panels(structure.store, n_rows) if n_terms >= 16 * n_rows else None
    if panels is None or len(panels.blocks) > max(FEW_PANELS, n_terms // PANEL_TERMS):
        return None
    return panels if panel_cost(panels) <= fill * n_terms else None


def _sweeps_well(runs: Runs, n_values: int) -> bool:
    if len(runs.length) > max(FEW_RUNS, runs.n_terms // MIN_RUN_LENGTH):
        return False
    return runs.take(runs.step[PARAM] == 1).n_terms <= MAX_RUNS_PER_PARAM * n_values


def build(structure: Structure, tables: Tables) -> tuple[str, Plan]:
    """The layout's name and its plan."""
    store, shape, n_params = structure.store, structure.shape, structure.n_params
    regular = isinstance(store, Runs) and store.is_diagonal
    if not regular or structure.n_terms <= max(FEW_TERMS, TERMS_PER_PARAM * n_params):
        panels = _worthwhile_panels(structure, FILL_OVER_RUNS if regular else FILL_OVER_ROWS)
        if panels is not None:
            return "panels", on_theta(tables, HalfPanelPlan(panels, shape), panels.slots(store), n_params)
    diagonals = find_diagonals(store)
    if diagonals is not None:
        runs, slots = diagonals
        if slots is not None and _sweeps_well(runs, slots.size):
            return "runs", on_theta(tables, SweepPlan(tables, runs, shape, slots.size), slots, n_params)
        if slots is None and _sweeps_well(runs, n_params):
            return "runs", SweepPlan(tables, runs, shape, n_params)
    return "rows", RowPlan(tables, store.listed(), shape, n_params)


class GpuPlan(Plan):
    def __init__(self, structure: Structure, device: torch.device) -> None:
        self.takes_half = True
        if device.type == "cuda":
            with torch.cuda.device(device):
                if torch.cuda.is_current_stream_capturing():
                    raise RuntimeError(
                        f"A pattern's first product on {device} copies its tables there, which a CUDA graph "
                        "cannot capture. Run the step once before capturing it."
                    )
            self.takes_half = torch.cuda.get_device_capability(device)[0] >= 8  # older cards lack bfloat16
        self.tables = Tables(device)
        self.layout, self.inner = build(structure, self.tables)

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        with self.tables.in_use():
            self.inner.product(theta, x, out, sizes, transpose, constants)

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        with self.tables.in_use():
            self.inner.outer(g, x, out, sizes)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        with self.tables.in_use():
            self.inner.backward(*args, **kwargs)
