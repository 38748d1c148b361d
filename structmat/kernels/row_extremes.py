"""`reduce` with max and min in plain torch, for any device and for exported programs."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.arrays import to_tensor
from .plan import Extremes, RowTable, Sizes


class RowTensors(NamedTuple):
    """A `RowTable` on a device, with each row's first entry and each entry's row."""

    starts: Tensor
    rows: Tensor
    cols: Tensor
    params: Tensor

    @staticmethod
    def of(table: RowTable, device: torch.device) -> RowTensors:
        rows = np.repeat(np.arange(len(table.starts) - 1), np.diff(table.starts))
        return RowTensors(
            *(to_tensor(a, device) for a in (table.starts[:-1], rows, table.cols, table.params))
        )

    def winners(self, theta: Tensor, x: Tensor, sign: int, step: int | None) -> tuple[Tensor, Tensor]:
        """Each row's extreme and its place in the row, in two passes over `step` entries at a time."""
        count, shape = self.rows.shape[0], (x.shape[0], x.shape[1], self.starts.shape[0], x.shape[3])
        parts = [slice(None)] if step is None else [slice(k, k + step) for k in range(0, count, step)]
        places = torch.arange(count, device=x.device) - self.starts[self.rows]
        best, first = x.new_full(shape, -torch.inf), places.new_full(shape, count)

        def candidates(part: slice) -> tuple[Tensor, Tensor]:
            values = (sign * theta[:, self.params[part]])[:, None, :, None] * x.index_select(
                2, self.cols[part]
            )
            return values, self.rows[part, None].expand(values.shape)

        for values, rows in map(candidates, parts):
            best.scatter_reduce_(2, rows, values, "amax")
        for part, (values, rows) in zip(parts, map(candidates, parts), strict=True):
            wins = (values == best.gather(2, rows)) | values.isnan()
            first.scatter_reduce_(2, rows, torch.where(wins, places[part, None], count), "amin")
        return torch.where(first < count, sign * best, 0), torch.where(first < count, first, -1)


class ChunkedExtremes(Extremes):
    def __init__(self, table: RowTensors) -> None:
        self.table, self.budget = table, 1 << (20 if table.rows.is_cpu else 25)

    def forward(
        self, theta: Tensor, x: Tensor, out: Tensor, winners: Tensor, sizes: Sizes, sign: int
    ) -> None:
        best, first = self.table.winners(theta, x, sign, max(1, self.budget // math.prod(sizes)))
        out.copy_(best)
        winners.copy_(first)
