"""A block-sparse product: term by term, with one index per block, and θ read where it lies."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from torch import Tensor

from ...._util.arrays import offsets_of, sort_order
from ...._util.torch_private import plain_tensors
from ....pattern.terms import COL, PARAM, ROW
from ...choice import Workload
from ...plan import BlockSums, ChannelSide, Pair, Segments
from .choice import Method, SideChooser

_SLOWER = 1.3  # than tiles, whose matrix stays in the nearest cache
_READING = 4  # reading a block costs as much as multiplying it by this many vectors


def _cost(chooser: SideChooser, workload: Workload) -> float | None:
    if (rates := workload.rates) is None:
        return None
    return chooser.nodes.n_terms * chooser.area * rates.blas * (_SLOWER * workload.width + _READING)


class BlockSide(ChannelSide):
    def __init__(self, chooser: SideChooser) -> None:
        self.nodes = chooser.nodes

    def _sums(self, size: int, *axes: int) -> BlockSums:
        """By the index on the first of these axes, with the other two picking the factors."""
        terms = self.nodes.explicit.listed().with_axes(*axes)
        terms = terms.take(sort_order(terms.rows))
        starts = offsets_of(np.bincount(terms.rows, minlength=size))
        with plain_tensors():
            return self.nodes.kernels.block_sums(Segments(starts, terms.cols, terms.params, terms.coefs))

    @cached_property
    def by_row(self) -> BlockSums:
        return self._sums(self.nodes.shape[0], ROW, PARAM, COL)

    @cached_property
    def by_param(self) -> BlockSums:
        return self._sums(self.nodes.n_params, PARAM, ROW, COL)

    def make_tables(self, source: Tensor) -> None:
        _ = self.by_row, self.by_param

    def run(self, source: Tensor, product: Pair | None, outer: Pair | None) -> None:
        if product is not None:
            weights, out = product
            self.by_row(out.permute(0, 2, 3, 1), weights, source.permute(0, 2, 3, 1))
        if outer is not None:
            other, dweights = outer
            self.by_param(dweights, other.permute(0, 2, 3, 1), source.transpose(1, 2))


METHOD = Method(_cost, BlockSide)
