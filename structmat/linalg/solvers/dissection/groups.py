"""A group of boxes, padded to one size so that batched dense algebra takes them together."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...._util.arrays import Array


@dataclass(eq=False)
class Group:
    """`count` boxes of one level whose parents are in one group, each with `pivots` + `ring` rows.

    The unknowns of all separators, padding included, are numbered consecutively as *slots*. Padding comes before a
    box's pivots, as rows of the identity, and after its ring, as rows of zeros that need no place of their own.
    """

    count: int
    pivots: int
    ring: int
    first_slot: int
    first_value: int  # among those that one matrix stores
    slots: Tensor  # (count, size): those of each front
    parents: Tensor  # (count, 1)
    above: Tensor  # (count, ring): the rows of the parent's front
    spots: Tensor  # where its entries lie in the upper triangles of the flattened fronts,
    places: Tensor  # their places among the values,
    mirrors: Tensor  # and those of their mirror images. The place after the last stands for none.
    extents: Array  # (count, 2): where each front starts and stops, without its padding
    entry_starts: Array  # where each box's entries start
    children: list[Group] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.pivots + self.ring

    @property
    def n_values(self) -> int:
        return self.count * self.pivots * self.size

    @property
    def is_narrow(self) -> bool:
        return self.places.dtype == self.spots.dtype == torch.int32

    @property
    def own_slots(self) -> slice:
        return slice(self.first_slot, self.first_slot + self.count * self.pivots)
