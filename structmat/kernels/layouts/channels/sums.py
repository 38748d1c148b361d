"""Sums over nodes with fixed coefficients, run as a product in the backend's compressed rows."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ...._util.arrays import Array
from ...._util.memory import empty
from ...._util.torch_private import plain_tensors
from ....pattern.terms import CONSTANT, Listed, are_ones, ones
from ...plan import Kernels, Plan, Sizes


class NodeSums:
    """`out[rows[k]] += coefs[k] * data[cols[k]]`, along one axis of the data."""

    def __init__(
        self, kernels: Kernels, shape: tuple[int, int], rows: Array, cols: Array, coefs: Array | None = None
    ) -> None:
        count = len(rows)
        terms = Listed(rows, cols, np.full(count, CONSTANT), ones(count) if coefs is None else coefs)
        is_diagonal = shape == (count, count) and np.array_equal(rows, cols)
        self.is_identity = is_diagonal and are_ones(terms.coefs) and bool((np.diff(rows) > 0).all())
        self.kernels, self.shape, self.prepared = kernels, shape, dict[torch.dtype, Plan]()
        if not self.is_identity:
            with plain_tensors():
                self.plan = kernels.rows(terms, shape, 0)

    def __call__(self, data: Tensor, axis: int, transpose: bool = False) -> Tensor:
        """The result is contiguous, or else is `data` itself."""
        if self.is_identity:
            return data
        data = self.kernels.contiguous(data)
        before, after = data.shape[:axis], data.shape[axis + 1 :]
        out = empty((*before, self.shape[transpose], *after), data)
        plan = self.prepared.get(data.dtype) or self.prepared.setdefault(
            data.dtype, self.plan.prepared(for_many=True)
        )
        plan.product(
            data.new_empty(0), data, out, Sizes(1, math.prod(before), math.prod(after)), transpose, True
        )
        return out
