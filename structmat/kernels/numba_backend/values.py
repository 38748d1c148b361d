"""From θ to a layout's values, and from their gradient back to θ's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._util.memory import empty
from ...pattern.terms import CONSTANT, PARAM, ROW, Runs, are_ones
from ..plan import Sizes, Slots
from .gathers import gatherer
from .masked_copy import MaskedCopy
from .sweeps import SweepPlan

_CACHED = 1 << 15  # so few values stay in cache in any order


class CpuValueMap:
    """Nothing if θ is in order already, and otherwise copies of runs, a masked copy or a gather."""

    def __init__(self, slots: Slots, n_params: int) -> None:
        self.count, self.n_params, self.is_identity = slots.size, n_params, slots.are_theta(n_params)
        if self.is_identity:
            return
        fixed = slots.terms.params == CONSTANT
        self.constants = slots.terms.take(fixed).listed()
        self.terms = terms = slots.terms.take(~fixed) if fixed.any() else slots.terms
        self.copier = None
        if (runs := terms.as_runs()) and (runs.step[[ROW, PARAM]] == 1).all() and n_params:
            # Contiguous copies are a product with a constant matrix of diagonal runs.
            copies = Runs.of((runs.start[ROW], runs.params, CONSTANT), (1, 1, 0), runs.length, runs.coefs)
            self.copier = SweepPlan(copies, (self.count, n_params), 0)
        else:
            self.terms = terms.listed()

    def _mapping(self, back: bool) -> Callable[[Tensor, Tensor, int], None]:
        copier = self.copier
        if copier is not None:
            return lambda source, out, matrices: copier.product(
                source, source, out, Sizes(1, matrices, 1), back, True
            )
        if self._masked_copy is not None:
            return functools.partial(self._masked_copy, back)
        terms = self.terms.listed()
        if back:
            return gatherer(terms.params, terms.rows, terms.coefs, self.n_params, self.count)
        return gatherer(terms.rows, terms.params, terms.coefs, self.count, self.n_params)

    @cached_property
    def _masked_copy(self) -> MaskedCopy | None:
        terms = self.terms.listed()
        if terms.n_terms < _CACHED or not are_ones(terms.coefs):
            return None
        if (
            terms.n_terms == self.n_params
            and (np.diff(terms.rows) > 0).all()
            and (np.diff(terms.params) == 1).all()
        ):
            return MaskedCopy(terms.rows, self.count)
        return None

    @cached_property
    def _forth(self) -> Callable[[Tensor, Tensor, int], None]:
        return self._mapping(False)

    @cached_property
    def _back(self) -> Callable[[Tensor, Tensor, int], None]:
        return self._mapping(True)

    def values(self, theta: Tensor, matrices: int, constants: bool) -> Tensor:
        if self.is_identity:
            return theta
        values = empty((matrices, self.count), theta)
        self._forth(theta, values, matrices)
        if constants and self.constants.n_terms:
            coefs = torch.from_numpy(self.constants.coefs.copy()).to(values.dtype)
            values.index_add_(1, torch.from_numpy(self.constants.rows), coefs.expand(matrices, -1))
        return values

    def gradient(self, dvalues: Tensor, dtheta: Tensor, matrices: int) -> None:
        if not self.is_identity:
            self._back(dvalues, dtheta, matrices)
