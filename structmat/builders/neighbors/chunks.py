"""On any device: candidates from a matrix product, a chunk of rows at a time.

|x|² + |y|² − 2 x·y cancels, so it serves only as a lower bound. The candidates are then measured by subtracting.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._util.arrays import Array, to_tensor
from .clouds import Clouds, Found, confirmed

#: The float64 values in one chunk.
ON_CPU, ON_DEVICE = 1 << 21, 1 << 24
_SPARE = 4  # candidates beyond the neighbours: the point itself, and some to show that no other is nearer


class Chunks:
    def __init__(self, clouds: Clouds) -> None:
        self.clouds = clouds

    @cached_property
    def _centred(self) -> tuple[Tensor, Tensor]:
        """The points about the median of three of their cloud, and their squared norms less all that may be rounded."""
        points, starts = self.clouds.points, self.clouds.starts
        three = np.stack([starts[:-1], (starts[:-1] + starts[1:]) // 2, starts[1:] - 1])
        centres = points[to_tensor(three, points.device)].sort(0).values[1].double()
        cloud = np.repeat(np.arange(len(centres)), np.diff(starts))
        centred = points - centres[to_tensor(cloud, points.device)]
        return centred, centred.square().sum(1) * (1 - 4 * (points.shape[1] + 8) * math.ulp(1))

    def __call__(self, rows: Array, width: int) -> Iterator[Found]:
        """Clouds whose sizes are within a factor of two are padded to one size, and share a product."""
        points, starts = self.clouds.points, self.clouds.starts
        sizes, asked = np.diff(starts), np.diff(rows.searchsorted(starts))
        octaves, budget = np.frexp(sizes - 1)[1], ON_CPU if points.is_cpu else ON_DEVICE
        for octave in np.unique(octaves[asked > 0]):
            alike = (octaves == octave) & (asked > 0)
            own, size = rows[np.repeat(alike, asked)], int(sizes[alike].max())
            count = min(width + _SPARE, size)
            per_row = max(size, count * points.shape[1])
            height = min(max(1, budget // per_row), int(asked[alike].max()))
            offsets, cloud = self.clouds.tiles(own, height)
            places = offsets[:-1, None] + np.arange(height)
            queries = np.where(places < offsets[1:, None], own.take(places, mode="clip"), -1)
            tiles = [to_tensor(table, points.device) for table in (queries, starts[cloud], starts[cloud + 1])]
            step = max(1, budget // (height * per_row + size * points.shape[1]))
            for first in range(0, len(cloud), step):
                rows_, low, high = (table[first : first + step] for table in tiles)
                yield self._nearest(rows_, low, high, size, count)

    def _nearest(self, rows: Tensor, low: Tensor, high: Tensor, size: int, count: int) -> Found:
        """For tiles of `rows`, padded with -1, each among the points from its `low` to its `high`."""
        points, (centred, norms) = self.clouds.points, self._centred
        others = low[:, None] + torch.arange(size, device=low.device)
        others, is_padding = others.clamp(max=len(points) - 1), others >= high[:, None]
        bounds = norms[others].masked_fill_(is_padding, math.inf)[:, None]
        bounds = torch.baddbmm(bounds, centred[rows], centred[others].mT, alpha=-2)
        bounds, nearest = bounds.topk(count, largest=False, sorted=False)
        tile, place = (rows >= 0).nonzero().T
        rows, bounds, cols = (
            rows[tile, place],
            bounds[tile, place],
            others[tile[:, None], nearest[tile, place]],
        )
        squares = points[cols].double().sub_(points[rows, None]).square_().sum(2)
        distances = squares.sqrt_().masked_fill_(bounds == math.inf, math.inf)
        floor = (bounds.amax(1) + norms[rows]).clamp_(min=0).sqrt_()
        floor.masked_fill_((high - low <= count)[tile], math.inf)
        return confirmed(rows, cols, distances, floor, self.clouds.radius)
