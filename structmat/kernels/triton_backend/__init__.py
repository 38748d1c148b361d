"""The `triton` backend: deterministic GPU kernels, in which every output has exactly one writer."""

from __future__ import annotations

import torch

from ..._structure import Structure
from ..plan import Plan
from .choice import GpuPlan
from .launch import INTERPRETED, compile_probe


def check(device_type: str) -> None:
    if INTERPRETED and device_type in ("cpu", "cuda"):
        return
    if device_type != "cuda":
        raise ValueError(
            f"The triton backend takes CUDA tensors, but theta is on {device_type}. Use backend='auto', or "
            "set TRITON_INTERPRET=1 before Python starts to run its kernels slowly on CPU tensors."
        )
    try:
        compile_probe()
    except Exception as error:  # from Triton, the C compiler, the loader or ptxas, with no common type
        raise RuntimeError(
            f"The triton backend must compile kernels, but cannot here ({type(error).__name__}: {error}). "
            "It needs a CUDA driver, a C compiler and Python's headers. Install them, or use backend='scatter'."
        ) from error


def make_plan(structure: Structure, device: torch.device) -> Plan:
    return GpuPlan(structure, device)
