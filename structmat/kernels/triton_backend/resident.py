"""Compressed rows for a graph that lies on the card. Its tables are made there, and only sizes are read back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._util.torch_private import plain_tensors
from ...pattern.terms import Resident
from ..plan import Sizes
from .launch import group_weight
from .rows import RowPlan
from .sums import Sums, levels_for
from .tables import Tables


class _DeviceSums(Sums):
    """The same tables as `Sums` makes, for unit coefficients and no constants."""

    def __init__(
        self,
        tables: Tables,
        shape: tuple[int, int],
        targets: Tensor,
        sources: Tensor | None,
        params: Tensor,
        bound: int,
        numbered: bool = False,
    ) -> None:
        (self.n_out, self.n_source), self.add, self.has_constants = shape, False, False
        targets, order = targets.sort(stable=True)
        self.items = (
            None if sources is None else tables.adopt(sources[order], bound),
            tables.adopt(params[order], bound),
            None,
        )
        self.numbers = tables.adopt(order, bound) if numbered else None
        edges = torch.arange(self.n_out + 1, device=targets.device)
        nodes, counts = edges[:-1], torch.searchsorted(targets, edges).diff()
        self.levels = levels_for(nodes, counts, len(targets), sum(shape), lambda t: tables.adopt(t, bound))


class _Sides(dict[bool, Sums]):
    """Each is made when first used, since a graph may serve only one step."""

    def __init__(
        self, tables: Tables, terms: Resident, shape: tuple[int, int], bound: int, numbered: bool
    ) -> None:
        self.tables, self.terms, self.shape, self.options = tables, terms, shape, (bound, numbered)

    def __missing__(self, transpose: bool) -> Sums:
        terms, shape = (self.terms.transposed(), self.shape[::-1]) if transpose else (self.terms, self.shape)
        with plain_tensors():
            return self.setdefault(
                transpose,
                _DeviceSums(self.tables, shape, terms.rows, terms.cols, terms.params, *self.options),
            )


class _ByParam:
    """Adds up the dots of each parameter."""

    def __init__(self, tables: Tables, params: Tensor, n_params: int, bound: int) -> None:
        self.arguments, self.params, self.bound = (tables, (n_params, len(params))), params, bound
        self.sums: Sums | None = None

    def __call__(self, out: Tensor, dots: Tensor, matrices: int) -> None:
        if self.sums is None:
            with plain_tensors():
                numbers = torch.arange(len(self.params), device=self.params.device)
                self.sums = _DeviceSums(*self.arguments, self.params, None, numbers, self.bound)
        self.sums(out, Sizes(matrices, 1, 1), None, dots)


class ResidentRows(RowPlan):
    """Its dots are numbered as its terms are."""

    sides: Any
    by_param: Any

    def __init__(self, tables: Tables, terms: Resident, shape: tuple[int, int], n_params: int) -> None:
        terms = Resident(*(index.to(tables.device) for index in (terms.rows, terms.cols, terms.params)))
        n, bound = terms.n_terms, max(*shape, n_params, terms.n_terms)
        in_order = n == n_params and torch.equal(terms.params, torch.arange(n, device=tables.device))
        self.shape, self.n_dots, self.group_weight = shape, n, group_weight(n, n_params)
        self.ends = tables.adopt(terms.rows, bound), tables.adopt(terms.cols, bound)
        self.by_param = None if in_order else _ByParam(tables, terms.params, n_params, bound)
        self.sides = _Sides(tables, terms, shape, bound, not in_order)
