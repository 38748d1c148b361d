"""The `numba` backend: vectorised CPU kernels that run on torch's own threads."""

from __future__ import annotations

import numba
import torch

from ..._structure import Structure
from ..plan import Plan
from .choice import CpuPlan


def check(device_type: str) -> None:
    if device_type != "cpu":
        raise ValueError(
            f"The numba backend takes CPU tensors, but theta is on {device_type}. Use backend='auto'."
        )
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "The numba backend needs Numba's compiler, but NUMBA_DISABLE_JIT is set. Unset it."
        )


def make_plan(structure: Structure, device: torch.device) -> Plan:
    return CpuPlan(structure)
