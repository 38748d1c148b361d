"""The `scatter` backend: plain gather and scatter-add, on any device. It is the oracle for the others."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import to_tensor
from .._util.cache import cached
from ..pattern.structure import Structure
from ..pattern.terms import COL, CONSTANT, PARAM, ROW, Listed, Storage
from .gathered import GatherPlan
from .plan import Kernels, Plan, Sizes, Slots

# The most elements that one chunk's terms × batch temporary may have.
CHUNK_ELEMENTS = {"cpu": 1 << 20}
DEVICE_CHUNK_ELEMENTS = 1 << 25


class TermTensors(NamedTuple):
    """The terms on a device. The constant ones come last, from `n_trainable` on, with parameter `n_params`."""

    rows: Tensor
    cols: Tensor
    params: Tensor
    coefs: Tensor | None
    n_trainable: int

    def trainable(self) -> TermTensors:
        count = self.n_trainable
        coefs = None if self.coefs is None else self.coefs[:count]
        return TermTensors(self.rows[:count], self.cols[:count], self.params[:count], coefs, count)

    def values(self, theta: Tensor) -> Tensor:
        """Every term's value, differentiably."""
        if self.n_trainable < self.rows.shape[0]:
            theta = torch.cat([theta, theta.new_ones((*theta.shape[:-1], 1))], -1)
        values = theta.index_select(-1, self.params)
        return values if self.coefs is None else values * self.coefs.to(values.dtype)


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def added_at(summands: Tensor, places: Tensor, size: int) -> Tensor:
    """Sums by place on the last axis. With scatter_add, as ONNX exporters have turned index_add into an overwrite."""
    blank = summands.new_zeros((*summands.shape[:-1], size))
    return blank.scatter_add(-1, places.expand_as(summands), summands)


def terms_on(structure: Structure, device: torch.device) -> TermTensors:
    return cached(structure, _term_tensors, device)


def _term_tensors(structure: Structure, device: torch.device) -> TermTensors:
    return _on_device(structure.terms, structure.n_params, device)


def _on_device(stored: Storage, n_params: int, device: torch.device) -> TermTensors:
    if stored.on_device:
        rows, cols, params = (stored.index(axis, device) for axis in (ROW, COL, PARAM))
        return TermTensors(rows, cols, params, None, stored.n_terms)
    terms = stored.listed()
    fixed = terms.params == CONSTANT
    if terms.has_constants:
        terms = terms.with_params(np.where(fixed, n_params, terms.params))
        terms = terms.take(np.argsort(fixed, kind="stable"))
    coefs = None if (terms.coefs == 1).all() else to_tensor(terms.coefs, device, widest(device))
    rows, cols, params = (to_tensor(index, device) for index in (terms.rows, terms.cols, terms.params))
    return TermTensors(rows, cols, params, coefs, int((~fixed).sum()))


class ScatterPlan(Plan):
    def __init__(self, terms: TermTensors, subtracts: bool = False) -> None:
        self.terms, self.subtracts = terms, subtracts
        self.budget = CHUNK_ELEMENTS.get(terms.rows.device.type, DEVICE_CHUNK_ELEMENTS)

    def _chunks(self, start: int, stop: int, sizes: Sizes) -> Iterator[slice]:
        step = max(1, self.budget // (sizes.matrices * sizes.batch * sizes.features))
        return (slice(first, min(first + step, stop)) for first in range(start, stop, step))

    def _read(self, data: Tensor, nodes: Tensor, other_ends: Tensor, part: slice) -> Tensor:
        values = data.index_select(2, nodes[part])
        return data.index_select(2, other_ends[part]).sub_(values) if self.subtracts else values

    def product(
        self, theta: Tensor, x: Tensor, out: Tensor, sizes: Sizes, transpose: bool, constants: bool
    ) -> None:
        terms = self.terms
        rows, cols = (terms.cols, terms.rows) if transpose else (terms.rows, terms.cols)
        theta, x, out = theta.view(sizes.matrices, theta.shape[-1]), sizes.view(x), sizes.view(out).zero_()
        ends = [(0, terms.n_trainable), (terms.n_trainable, len(rows) if constants else 0)]
        for trainable, (start, stop) in zip((True, False), ends, strict=True):
            for part in self._chunks(start, stop, sizes):
                summands = self._read(x, cols, rows, part)
                if trainable:
                    summands *= theta.index_select(1, terms.params[part])[:, None, :, None]
                if terms.coefs is not None:
                    summands *= terms.coefs[part, None].to(x.dtype)
                out.squeeze(3).index_add_(2, rows[part], summands.squeeze(3))

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        terms, g, x = self.terms, sizes.view(g), sizes.view(x)
        # One parameter may collect millions of terms, which float32 would add up poorly.
        sums = out.new_zeros((sizes.matrices, out.shape[-1]), dtype=widest(out.device))
        for part in self._chunks(0, terms.n_trainable, sizes):
            on_rows = self._read(g, terms.rows, terms.cols, part)
            dots = on_rows.mul_(self._read(x, terms.cols, terms.rows, part)).sum((1, 3)).to(sums.dtype)
            dots = -dots if self.subtracts else dots  # the two differences run in opposite directions
            sums.index_add_(1, terms.params[part], dots if terms.coefs is None else dots * terms.coefs[part])
        out.view(sums.shape).copy_(sums)


class IndexedValues:
    """A `ValueMap` in plain torch."""

    is_identity = False

    def __init__(self, slots: Slots, n_params: int, device: torch.device) -> None:
        self.count, self.plan = (
            slots.size,
            ScatterPlan(_on_device(_first_column(slots.terms.listed()), n_params, device)),
        )

    def values(self, theta: Tensor, matrices: int, constants: bool) -> Tensor:
        values = theta.new_empty((matrices, self.count))
        self.plan.product(theta, theta.new_ones(matrices), values, Sizes(matrices, 1, 1), False, constants)
        return values

    def gradient(self, dvalues: Tensor, dtheta: Tensor, matrices: int) -> None:
        self.plan.outer(dvalues, dvalues.new_ones(matrices), dtheta, Sizes(matrices, 1, 1))


def _first_column(terms: Listed) -> Listed:
    return Listed(terms.rows, np.zeros_like(terms.rows), terms.params, terms.coefs)


def check(device_type: str) -> None:
    """Every device will do."""


class ScatterKernels(Kernels):
    def rows(self, terms: Storage, shape: tuple[int, int], n_params: int) -> Plan:
        return ScatterPlan(_on_device(terms, n_params, self.device))

    def differences(self, terms: Storage, shape: tuple[int, int], n_params: int, in_runs: bool) -> Plan:
        return ScatterPlan(_on_device(terms, n_params, self.device), subtracts=True)

    def on_theta(self, inner: Plan, slots: Slots, n_params: int) -> Plan:
        return GatherPlan(inner, IndexedValues(slots, n_params, self.device))


KERNELS = ScatterKernels
