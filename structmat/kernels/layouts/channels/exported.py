"""The tiles in standard operators, so that an exported program holds no index for each pair of channels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...._util.arrays import Array, sort_order, to_tensor
from ...._util.modes import without_autocast
from ....pattern.structure import Structure
from ....pattern.terms import COL, ROW, are_ones
from ...plan import accumulator
from ...scatter import added_at, widest
from .factors import Matrices, factors_of
from .tiles import in_tiles


class TileTensors(NamedTuple):
    """One slot per term. An empty slot joins two further nodes, of which one is zero and the other is dropped."""

    shape: tuple[int, int]  # of the nodes
    matrices: Matrices
    height: int
    ends: tuple[Tensor, Tensor]  # each slot's row and column
    coefs: Tensor | None
    params: Tensor  # each tile's

    def _gathered(self, data: Tensor, dim: int, axis: int, scales: bool) -> Tensor:
        """`(..., tiles, height, channels)`."""
        data = data.to(accumulator(data.dtype)).transpose(dim, -1)
        if self.matrices.channels_first:
            data = data.unflatten(-1, (self.matrices.shape[axis], self.shape[axis])).transpose(-1, -2)
        else:
            data = data.unflatten(-1, (self.shape[axis], self.matrices.shape[axis]))
        slots = F.pad(data, (0, 0, 0, 1)).index_select(-2, self.ends[axis])
        slots = slots * self.coefs.to(slots.dtype)[:, None] if scales and self.coefs is not None else slots
        return slots.unflatten(-2, (-1, self.height))

    def product(self, theta: Tensor, x: Tensor, dim: int, transpose: bool) -> Tensor:
        slots = self._gathered(x, dim, ROW if transpose else COL, True)
        weights = self.matrices.view(theta.to(slots.dtype)).index_select(-3, self.params)
        for _ in range(x.dim() - theta.dim()):
            weights = weights.unsqueeze(-4)
        with without_autocast(x):
            terms = torch.einsum(
                "...tsj,...tji->...its" if transpose else "...tsj,...tij->...its", slots, weights
            )
        y = added_at(terms.flatten(-2), self.ends[int(transpose)], self.shape[int(transpose)] + 1)[..., :-1]
        y = y if self.matrices.channels_first else y.transpose(-1, -2)
        return y.flatten(-2).transpose(dim, -1).to(x.dtype).contiguous()

    def outer(self, g: Tensor, x: Tensor, dim: int, batch_ndim: int) -> Tensor:
        a, b = (
            self._gathered(data, dim, axis, axis == COL).unsqueeze(batch_ndim).flatten(batch_ndim, -4)
            for data, axis in ((g, ROW), (x, COL))
        )
        with without_autocast(x):
            dots = torch.einsum("...btsi,...btsj->...ijt", a, b)
        sums = added_at(dots, self.params, self.matrices.number)
        sums = sums.transpose(-3, -2) if self.matrices.by_columns else sums
        return (sums if self.matrices.numbers_last else sums.movedim(-1, -3)).flatten(-3).to(x.dtype)


def tiles_on(structure: Structure, device: torch.device) -> TileTensors | None:
    """If the structure has dense channels."""
    factors = factors_of(structure.terms)
    if factors is None or not factors.is_dense:
        return None
    terms, shape = factors.nodes.terms.listed(), factors.nodes.shape
    terms = terms.take(sort_order(terms.params))
    tiles = in_tiles(terms.params, factors.channels.shape)

    def in_slots(values: Array, fill: int) -> Array:
        filled = np.full(len(tiles.params) * tiles.height, fill, values.dtype)
        filled[tiles.slots] = values
        return filled

    rows, cols = (to_tensor(in_slots(terms.first[axis], shape[axis]), device) for axis in (ROW, COL))
    coefs = None if are_ones(terms.coefs) else to_tensor(in_slots(terms.coefs, 0), device, widest(device))
    return TileTensors(
        shape, factors.matrices, tiles.height, (rows, cols), coefs, to_tensor(tiles.params, device)
    )
