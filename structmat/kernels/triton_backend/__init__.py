"""The `triton` backend: deterministic GPU kernels, in which every output has exactly one writer."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from ..._util.modes import uses_tf32
from ..._util.streams import refuse_capture
from ...pattern.terms import PARAM, Resident, Runs, Storage
from ..layouts.blocks import BlockPlan
from ..plan import BlockSums, Extremes, Kernels, Panels, PanelStyle, Plan, Rates, RowTable, Segments, Slots
from .block_sums import GpuBlockSums
from .extremes import GpuExtremes
from .half_panels import HalfPanelPlan
from .launch import INTERPRETED, run_probe
from .resident import ResidentRows
from .rows import RowPlan
from .sweeps import SweepPlan
from .tables import OnDevice, Tables
from .values import on_theta

# One program adds up all the runs through a parameter. Beyond this many, compressed rows share the work.
MAX_RUNS_PER_PARAM = 1024
# It also takes its runs one after another, so more than this many must have this mean length.
FEW_RUNS, MIN_RUN_LENGTH = 64, 16


def check(device_type: str) -> None:
    if INTERPRETED and device_type in ("cpu", "cuda"):
        return
    if device_type != "cuda":
        raise ValueError(
            f"The triton backend takes CUDA tensors, but theta is on {device_type}. Use backend='auto', or "
            "set TRITON_INTERPRET=1 before Python starts to run its kernels slowly on CPU tensors."
        )
    try:
        run_probe(device_type)
    except Exception as error:  # from Triton, the C compiler, the loader or ptxas, with no common type
        raise RuntimeError(
            f"The triton backend must compile and load kernels, but cannot here ({type(error).__name__}: {error}). "
            "It needs a CUDA driver that is recent enough for Triton, a C compiler and Python's headers. "
            "Install them, or use backend='scatter'."
        ) from error


class GpuKernels(Kernels):
    """A plan copies the tables of all three contractions when it is made, so no later call copies any."""

    panel_style = PanelStyle(fill=100, most=8, align=8)
    takes_half = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.tables = Tables(device)

    def rates(self, dtype: torch.dtype) -> Rates:
        """Estimated from an H100's data sheet, not measured: gathers at L2's speed, and BLAS near its peak.

        For a wide batch, panels then win from about 9% density in float32, and 1.5% with TF32 or in half types.
        """
        tf32 = dtype == torch.float32 and uses_tf32()
        return Rates(
            dtype.itemsize / 4,
            reorder=0.004,
            row=0.02,
            row_term=1.3e-3,
            row_node=0.01,
            run_term=6e-4,
            run=0.02,
            panel_value=0.001 * dtype.itemsize,
            blas=8e-6 if dtype.itemsize == 2 else 1.6e-5 if tf32 else 1.15e-4,
            call=2000,
        )

    def rows(self, terms: Storage, shape: tuple[int, int], n_params: int) -> Plan:
        refuse_capture(self.device)
        if isinstance(terms, Resident):
            return ResidentRows(self.tables, terms, shape, n_params)
        return RowPlan(self.tables, terms.listed(), shape, n_params)

    def differences(self, terms: Storage, shape: tuple[int, int], n_params: int, in_runs: bool) -> Plan:
        plan = self.runs(cast(Runs, terms), shape, n_params) if in_runs else self.rows(terms, shape, n_params)
        cast(SweepPlan | RowPlan, plan).subtracts = True
        return plan

    def runs(self, runs: Runs, shape: tuple[int, int], n_params: int) -> Plan:
        return SweepPlan(self.tables, runs, shape, n_params)

    def panels(self, panels: Panels, shape: tuple[int, int]) -> Plan:
        return HalfPanelPlan(panels, shape)

    def block_sums(self, segments: Segments) -> BlockSums:
        refuse_capture(self.device)
        return GpuBlockSums(self.tables, segments)

    def on_theta(self, inner: Plan, slots: Slots, n_params: int) -> Plan:
        inner.takes_half |= isinstance(inner, BlockPlan)  # one `bmm`, which a card runs on tensor cores
        return on_theta(self.tables, inner, slots, n_params)

    def sweeps_well(self, runs: Runs, n_values: int) -> bool:
        if len(runs.length) > max(FEW_RUNS, runs.n_terms // MIN_RUN_LENGTH):
            return False
        return runs.take(runs.step[PARAM] == 1).n_terms <= MAX_RUNS_PER_PARAM * n_values

    def extremes(self, table: RowTable) -> Extremes:
        refuse_capture(self.device)
        return GpuExtremes.of(self.tables, table)

    def resident_extremes(
        self, terms: Storage, starts: Tensor, shape: tuple[int, int], n_params: int
    ) -> Extremes:
        rows = ResidentRows(self.tables, cast(Resident, terms), shape, n_params)
        return GpuExtremes(
            self.tables, rows, self.tables.made(lambda: self.tables.adopt(starts, rows.bound)), n_params
        )

    def build(self, make: Callable[[], Plan]) -> Plan:
        plan = super().build(make)
        # Older cards lack bfloat16.
        takes_half = self.device.type != "cuda" or torch.cuda.get_device_capability(self.device)[0] >= 8
        return OnDevice(plan, self.tables, takes_half)


KERNELS = GpuKernels
