"""From θ to a layout's values, and from their gradient back to θ's."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array
from ..._util.memory import empty
from ...pattern.terms import CONSTANT, PARAM, ROW, Explicit, Listed, Runs, are_ones, ones
from ..plan import Sizes, Slots
from .gathers import Gather, gatherer, picker
from .masked_copy import MaskedCopy
from .sweeps import SweepPlan


class CpuValueMap:
    """Nothing if θ is in order already, and otherwise copies of runs, a masked copy or a gather."""

    def __init__(self, slots: Slots, n_params: int) -> None:
        self.count, self.n_params, self.is_identity = slots.size, n_params, slots.are_theta(n_params)
        if self.is_identity:
            return
        fixed = slots.terms.params == CONSTANT
        self.constants = slots.terms.take(fixed).listed()
        self._copy = _copier(slots.terms.take(~fixed) if fixed.any() else slots.terms, self.count, n_params)

    def values(self, theta: Tensor, matrices: int, constants: bool) -> Tensor:
        if self.is_identity:
            return theta
        values = empty((matrices, self.count), theta)
        self._copy(False, theta, values, matrices)
        if constants and self.constants.n_terms:
            coefs = torch.from_numpy(self.constants.coefs.copy()).to(values.dtype)
            values.index_add_(1, torch.from_numpy(self.constants.rows), coefs.expand(matrices, -1))
        return values

    def gradient(self, dvalues: Tensor, dtheta: Tensor, matrices: int) -> None:
        if not self.is_identity:
            self._copy(True, dvalues, dtheta, matrices)


def _copier(stored: Explicit, count: int, n_params: int) -> Callable[[bool, Tensor, Tensor, int], None]:
    """`copy(back, source, out, matrices)`. Only a gather keeps the terms."""
    if (runs := stored.as_runs()) and (runs.step[[ROW, PARAM]] == 1).all() and n_params:
        # Contiguous copies are a product with a constant matrix of diagonal runs.
        copies = Runs.of((runs.start[ROW], runs.params, CONSTANT), (1, 1, 0), runs.length, runs.coefs)
        return partial(_copy_runs, SweepPlan(copies, (count, n_params), 0))
    terms = stored.listed()
    if (
        terms.n_terms == n_params > 0
        and are_ones(terms.coefs)
        and (np.diff(terms.rows) > 0).all()
        and (np.diff(terms.params) == 1).all()
    ):
        return MaskedCopy(terms.rows, count)
    return _Gathers(terms, count, n_params)


def _copy_runs(plan: SweepPlan, back: bool, source: Tensor, out: Tensor, matrices: int) -> None:
    plan.product(source, source, out, Sizes(1, matrices, 1), back, True)


class _Gathers:
    """The table for each direction is made on first use."""

    def __init__(self, terms: Listed, count: int, n_params: int) -> None:
        self.terms, self.count, self.n_params = terms, count, n_params

    @cached_property
    def _forth(self) -> Gather:
        return gatherer(self.terms.rows, self.terms.params, self.terms.coefs, self.count, self.n_params)

    @cached_property
    def _back(self) -> Gather:
        return gatherer(self.terms.params, self.terms.rows, self.terms.coefs, self.n_params, self.count)

    def __call__(self, back: bool, source: Tensor, out: Tensor, matrices: int) -> None:
        (self._back if back else self._forth)(source, out, matrices)


class PickedValues:
    """A `ValueMap` whose value `e` is `θ[params[e]]`. Without `params` the values are θ as it stands."""

    def __init__(self, params: Array | None, count: int, n_params: int) -> None:
        self.params, self.count, self.n_params, self.is_identity = params, count, n_params, params is None

    @cached_property
    def _forth(self) -> Gather:
        return picker(cast(Array, self.params)[None], self.n_params)

    @cached_property
    def _back(self) -> Gather:
        count = self.count
        return gatherer(cast(Array, self.params), np.arange(count), ones(count), self.n_params, count)

    def values(self, theta: Tensor, matrices: int, constants: bool) -> Tensor:
        if self.is_identity:
            return theta
        values = empty((matrices, self.count), theta)
        self._forth(theta, values, matrices)
        return values

    def gradient(self, dvalues: Tensor, dtheta: Tensor, matrices: int) -> None:
        if not self.is_identity:
            self._back(dvalues, dtheta, matrices)
