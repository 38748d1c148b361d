"""From θ to a layout's values on the device, and from their gradient back to θ's."""

from __future__ import annotations

from torch import Tensor

from ...pattern.terms import COL, CONSTANT, PARAM, ROW, Listed, Runs
from ..gathered import GatherPlan
from ..plan import Plan, Sizes, Slots
from .launch import group_weight, room_for_sums
from .sums import Sums, VectorSums
from .sweeps import sweep_along
from .tables import Tables

# Runs are copied whole from this mean length on. Shorter ones would leave most of a program idle.
LONG_RUN = 128


class _Values:
    """What both kinds of `ValueMap` have: `size` values, which weigh `count` in a group of matrices."""

    is_identity = False

    def __init__(self, size: int, n_params: int) -> None:
        self.size, self.n_params, self.count = size, n_params, group_weight(size, n_params)


class _Listed(_Values):
    """Gathers term by term."""

    def __init__(self, tables: Tables, terms: Listed, size: int, n_params: int) -> None:
        super().__init__(size, n_params)
        self.forth = VectorSums(tables, (size, n_params), terms.rows, terms.params, terms.coefs)
        terms = terms.take(terms.params != CONSTANT)
        self.back = VectorSums(tables, (n_params, size), terms.params, terms.rows, terms.coefs)

    def values(self, theta: Tensor, matrices: int, constants: bool) -> Tensor:
        values = theta.new_empty((matrices, self.size))
        self.forth(values, theta, matrices, constants)
        return values

    def gradient(self, dvalues: Tensor, dtheta: Tensor, matrices: int) -> None:
        self.back(dtheta, dvalues, matrices)


class _Copied(_Values):
    """Copies runs of θ. That is a product with a constant matrix of diagonal runs."""

    def __init__(self, tables: Tables, runs: Runs, fixed: Listed, size: int, n_params: int) -> None:
        super().__init__(size, n_params)
        copies = Runs.of((runs.start[ROW], runs.params, CONSTANT), (1, 1, 0), runs.length, runs.coefs)
        self.forth = sweep_along(tables, copies, (ROW, PARAM, COL), size)
        self.back = sweep_along(tables, copies, (COL, PARAM, ROW), n_params)
        self.fixed = Sums(tables, (size, 0), fixed.rows, coefs=fixed.coefs, add=True)

    def values(self, theta: Tensor, matrices: int, constants: bool) -> Tensor:
        values = theta.new_empty((matrices, self.size))
        self.forth.product(values, theta, theta, self.n_params, Sizes(1, matrices, 1), True)
        if constants:
            self.fixed(values, Sizes(matrices, 1, 1), None)
        return values

    def gradient(self, dvalues: Tensor, dtheta: Tensor, matrices: int) -> None:
        self.back.product(dtheta, dvalues, dvalues, self.size, Sizes(1, matrices, 1), True)


class _WideGatherPlan(GatherPlan):
    """The values' gradient stays in float32 until a parameter's share of it has been added up."""

    takes_half = True

    def __init__(self, inner: Plan, value_map: _Listed | _Copied) -> None:
        super().__init__(inner, value_map)
        self.size = value_map.size

    def _room(self, dtheta: Tensor, sizes: Sizes) -> Tensor:
        return room_for_sums(dtheta, sizes.matrices, self.size)


def on_theta(tables: Tables, inner: Plan, slots: Slots, n_params: int) -> Plan:
    """`inner`, which takes the values that `slots` describes, as a plan that takes θ."""
    terms, count = slots
    if slots.are_theta(n_params):
        return inner
    if runs := terms.as_runs():
        fixed = runs.params == CONSTANT
        moving = runs.take(~fixed)
        if moving.n_terms > LONG_RUN * len(moving.length) and (moving.step[[ROW, PARAM]] == 1).all():
            return _WideGatherPlan(
                inner, _Copied(tables, moving, terms.take(fixed).listed(), count, n_params)
            )
    return _WideGatherPlan(inner, _Listed(tables, terms.listed(), count, n_params))
