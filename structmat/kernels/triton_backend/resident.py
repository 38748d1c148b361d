"""Compressed rows for a graph that lies on the card. Its tables are made there, and nothing is read back."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...pattern.terms import COL, PARAM, ROW
from ...pattern.terms.resident import Axis, Resident
from ..plan import Sizes
from .launch import group_weight
from .levels import Keep, levels_for
from .rows import RowPlan
from .sums import Sums
from .tables import Tables


class _DeviceSums(Sums):
    """The same tables as `Sums` makes, for unit coefficients and no constants. Without `params`, item k reads θ[k]."""

    def __init__(
        self,
        keep: Keep,
        shape: tuple[int, int],
        targets: Axis,
        sources: Tensor | None = None,
        params: Tensor | None = None,
        numbered: bool = False,
    ) -> None:
        (self.n_out, self.n_source), self.add, self.has_constants = shape, False, False
        nodes, count = targets.values, len(targets.values)
        if not targets.ascends:
            nodes, order = nodes.sort(stable=True)
            sources, params = (None if index is None else index[order] for index in (sources, params))
        elif numbered or params is None:
            order = torch.arange(count, device=nodes.device)
        self.items = (
            None if sources is None else keep(sources),
            keep(order if params is None else params),
            None,
        )
        self.numbers = keep(order) if numbered else None
        starts = torch.searchsorted(nodes, torch.arange(self.n_out + 1, device=nodes.device))
        self.levels = levels_for(starts, count, shape, keep, most=targets.most)


class _Sides(dict[bool, Sums]):
    """Each is made when first used, since a graph may serve only one step."""

    def __init__(self, make: Callable[[bool], Sums]) -> None:
        self.make = make

    def __missing__(self, transpose: bool) -> Sums:
        return self.setdefault(transpose, self.make(transpose))


class _ByParam:
    """Adds up the dots of each parameter."""

    def __init__(self, make: Callable[[], Sums]) -> None:
        self.make = make

    @cached_property
    def sums(self) -> Sums:
        return self.make()

    def __call__(self, out: Tensor, dots: Tensor, matrices: int) -> None:
        self.sums(out, Sizes(matrices, 1, 1), None, dots)


class ResidentRows(RowPlan):
    """Its dots are numbered as its terms are."""

    sides: Any
    by_param: Any

    def __init__(self, tables: Tables, terms: Resident, shape: tuple[int, int], n_params: int) -> None:
        self.terms = terms = tables.made(lambda: terms.to(tables.device))
        n, params = terms.n_terms, terms.axes[PARAM]
        self.tables, self.shape, self.n_dots, self.group_weight = tables, shape, n, group_weight(n, n_params)
        self.bound = bound = 2 * max(*shape, n_params, n)
        in_order = params.counts_to(n_params)

        def sums(*args: Any) -> Sums:
            return tables.made(lambda: _DeviceSums(lambda index: tables.adopt(index, bound), *args))

        def side(transpose: bool) -> Sums:
            rows, cols, _ = (terms.transposed() if transpose else terms).axes
            size = shape[::-1] if transpose else shape
            return sums(size, rows, cols.values, None if in_order else params.values, not in_order)

        self.sides = _Sides(side)
        self.by_param = None if in_order else _ByParam(lambda: sums((n_params, n), params))

    @cached_property
    def ends(self) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        rows, cols = (self.terms.axes[axis].values for axis in (ROW, COL))
        return self.tables.made(
            lambda: (self.tables.adopt(rows, self.bound), self.tables.adopt(cols, self.bound))
        )
