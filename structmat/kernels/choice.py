"""Which layout runs a call, on every backend: decided from the structure and the shapes, never by timing."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._util.modes import uses_tf32
from ..pattern.structure import Structure
from ..pattern.terms import Explicit
from .plan import Kernels, Plan, Rates, Sizes

T = TypeVar("T")

#: Below this many terms the layout does not matter, so nothing is converted.
SMALL = 4096
#: Up to this many, listing the terms is feasible and searching them is quick.
FEW_TERMS = 1 << 22
#: A search first tries one term in this many.
SAMPLE_STEP = 101
#: With this many features, rows serve listed terms well and no diagonals are sought.
WIDE_NODES = 16
#: The cost of a layout that is sure to win. No later row of the table is asked.
CERTAIN = -math.inf


class Workload(NamedTuple):
    """What a plan is wanted for. The reference backends have no `rates`."""

    width: int  # batch × features
    dtype: torch.dtype
    wide_nodes: bool
    rates: Rates | None


class Layout(NamedTuple):
    """A row of the table in `layouts/`. `cost` is a step's time by the backend's rates, or `None` if it cannot be."""

    cost: Callable[[Chooser, Workload], float | None]
    build: Callable[[Chooser], Plan]


class Chooser:
    """One structure's plans on one backend and device. It must not refer to the structure, which owns it."""

    def __init__(self, structure: Structure, kernels: Kernels, layouts: Mapping[str, Layout]) -> None:
        self.terms, self.shape, self.n_params = structure.terms, structure.shape, structure.n_params
        self.n_terms, self.image, self.derives_values = (
            structure.n_terms,
            structure.image,
            structure.derives_values,
        )
        self.kernels, self.layouts = kernels, layouts
        self.plans: dict[str, Plan] = {}
        self.chosen: dict[tuple[Any, ...], Plan] = {}
        self._found: dict[Any, Any] = {}

    def of(self, part: Structure) -> Chooser:
        """For a structure that this one is made of."""
        return Chooser(part, self.kernels, self.layouts)

    def found(self, search: Callable[[Chooser], T]) -> T:
        """`search(self)`, run once."""
        if search not in self._found:
            self._found[search] = search(self)
        return self._found[search]

    @cached_property
    def explicit(self) -> Explicit:
        return self.terms.find_runs() or self.terms.explicit()

    def is_large(self, workload: Workload) -> bool:
        """The reference backends keep to their definition for as long as it is feasible."""
        return self.n_terms >= (SMALL if workload.rates else FEW_TERMS)

    def plan(self, sizes: Sizes, x: Tensor) -> Plan:
        """Widths within an octave share a plan."""
        octave = (sizes.batch * sizes.features - 1).bit_length()
        key = (octave, sizes.features >= WIDE_NODES, x.dtype, x.is_cpu or uses_tf32())
        plan = self.chosen.get(key)
        if plan is None:
            plan = self.chosen[key] = self.plan_named(self.layout_for(1 << octave, x.dtype, key[1]))
        return plan

    def plan_named(self, name: str) -> Plan:
        return self.plans.get(name) or self.plans.setdefault(
            name, self.kernels.build(lambda: self.layouts[name].build(self))
        )

    def layout_for(self, width: int, dtype: torch.dtype = torch.float32, wide_nodes: bool = False) -> str:
        costs = self.costs(Workload(width, dtype, wide_nodes, self.kernels.rates(dtype)))
        return min(costs, key=costs.__getitem__)

    def costs(self, workload: Workload) -> dict[str, float]:
        return costs_in(self.layouts, self, workload)


def costs_in(table: Mapping[str, Any], chooser: Any, workload: Workload) -> dict[str, float]:
    """The costs of the table's rows that apply, up to the first that is certain."""
    costs = {}
    for name, row in table.items():
        if (cost := row.cost(chooser, workload)) is not None:
            costs[name] = cost
        if cost == CERTAIN:
            break
    return costs
