"""The `numba` backend: vectorised CPU kernels that run on torch's own threads."""

from __future__ import annotations

import functools
from typing import cast

import numba
import torch
from torch import Tensor

from ...pattern.terms import Explicit, Listed, Runs, Storage
from ...simd.widths import tile_width
from ..gathered import GatherPlan
from ..plan import BlockSums, ChannelSide, Extremes, Kernels, Panels, Plan, Rates, RowTable, Segments, Slots
from .block_sums import CpuBlockSums
from .channel_tiles import FusedTiles
from .extremes import CpuExtremes
from .pairs import PairPlan
from .panels import CpuPanelPlan
from .rows import RowPlan, can_spread
from .sweeps import SweepPlan
from .terms import TermPlan
from .transposition import copy
from .tree_sums import tree_sums
from .values import CpuValueMap


def check(device_type: str) -> None:
    if device_type != "cpu":
        raise ValueError(
            f"The numba backend takes CPU tensors, but theta is on {device_type}. Use backend='auto'."
        )
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "The numba backend needs Numba's compiler, but NUMBA_DISABLE_JIT is set. Unset it."
        )


@functools.cache
def _rates(lane: int) -> Rates:
    """Fitted to `benchmarks.sweep`."""
    return Rates(
        lane,
        reorder=2.0,
        row=1.0,
        row_term=0.09,
        row_node=2.5,
        run_term=0.3,
        run=35,
        panel_value=0.8,
        blas=0.045 * lane,
        call=40_000,
    )


class CpuKernels(Kernels):
    most_listed = 1 << 18  # beyond this, repeated products repay the narrower indices of tables

    def rates(self, dtype: torch.dtype) -> Rates:
        return _rates(max(dtype.itemsize // 4, 1))  # half precision runs in float32

    def rows(self, terms: Storage, shape: tuple[int, int], n_params: int) -> Plan:
        return RowPlan(terms.explicit(), shape, n_params)

    def listed(self, terms: Listed, shape: tuple[int, int], n_params: int) -> Plan:
        return TermPlan(terms, shape, n_params)

    def differences(self, terms: Storage, shape: tuple[int, int], n_params: int, in_runs: bool) -> Plan:
        if in_runs:
            return SweepPlan(cast(Runs, terms), shape, n_params, subtracts=True)
        return PairPlan(terms.listed(), shape[0])

    def extremes(self, table: RowTable) -> Extremes:
        return CpuExtremes(table)

    def runs(self, runs: Runs, shape: tuple[int, int], n_params: int) -> Plan:
        return SweepPlan(runs, shape, n_params)

    def panels(self, panels: Panels, shape: tuple[int, int]) -> Plan:
        return CpuPanelPlan(panels, shape)

    def block_sums(self, segments: Segments) -> BlockSums:
        return CpuBlockSums(segments)

    def channel_tiles(
        self, terms: Explicit, shape: tuple[int, int], n_params: int, n_out: int
    ) -> ChannelSide:
        return FusedTiles(terms.listed(), shape, n_params, n_out)

    def tree_sums(self, data: Tensor) -> Tensor:
        return tree_sums(data)

    def copy(self, out: Tensor, source: Tensor) -> Tensor:
        return copy(out, source)

    def on_theta(self, inner: Plan, slots: Slots, n_params: int) -> Plan:
        return GatherPlan(inner, CpuValueMap(slots, n_params))

    def keeps_order(self, n_terms: int, shape: tuple[int, int], lanes: float) -> bool:
        return lanes <= tile_width(torch.float32) and can_spread(n_terms, shape)


KERNELS = CpuKernels
