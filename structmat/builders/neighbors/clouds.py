"""The question that every way of searching is asked, and the answer that it gives."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array, ragged_range


@dataclass(frozen=True)
class Clouds:
    """Cloud `c` is `points[starts[c] : starts[c + 1]]`. Each point wants at most `k` neighbours, within `radius`."""

    points: Tensor
    starts: Array
    k: int
    radius: float

    def tiles(self, rows: Array, height: int) -> tuple[Array, Array]:
        """Ascending `rows` in tiles of at most `height` from one cloud: their offsets in `rows`, and their clouds."""
        firsts = rows.searchsorted(self.starts)
        cloud, number = ragged_range(-(-np.diff(firsts) // height))
        return np.append(firsts[cloud] + number * height, len(rows)), cloud


class Found(NamedTuple):
    """The start of some points' lists of neighbours.

    `cols[i]` has the nearest other points of `rows[i]` in order, and -1 at places to pass over. `is_all[i]` says
    that there is no further one within the radius.
    """

    rows: Tensor
    cols: Tensor
    is_all: Tensor


def confirmed(rows: Tensor, cols: Tensor, distances: Tensor, floor: Tensor, radius: float) -> Found:
    """What is certain of these candidates, if no other point is nearer than `floor`. It may write to them.

    An infinite distance marks an empty place.
    """
    is_in_order = (distances[:, 1:] > distances[:, :-1]) | (distances[:, 1:] == math.inf)
    mixed = (~is_in_order.all(1)).nonzero()[:, 0]
    by_index, order = cols[mixed].sort(1)
    distances[mixed], order = distances[mixed].gather(1, order).sort(dim=1, stable=True)
    cols[mixed] = by_index.gather(1, order)
    is_neighbour = (distances < floor[:, None]) & (distances <= radius) & (cols != rows[:, None])
    return Found(rows, torch.where(is_neighbour, cols, -1), (floor > radius) | (floor == math.inf))
