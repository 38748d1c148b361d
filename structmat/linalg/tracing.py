"""Solvers read values, so they run outside graphs, and refuse what would record them wrongly or is not finite."""

from __future__ import annotations

import cmath

import torch
from torch import Tensor

from .._util.modes import are_plain, is_exporting
from .._util.torch_private import is_lazy_zero

NEEDS_VALUES = (
    "structmat.linalg needs ordinary tensors with values, but got a meta, fake or subclassed one, or runs under "
    "a dispatch mode or is_grads_batched. Call it eagerly, and batch with torch.func."
)


def refuse_recording() -> None:
    if is_exporting() or torch.jit.is_tracing():
        raise NotImplementedError(
            "structmat.linalg cannot be exported or traced, since its steps depend on the values. Export the "
            "parts of the model before and after it."
        )


def readable(tensor: Tensor) -> Tensor:
    """`tensor` without history, and with its values in its memory."""
    if tensor.is_meta and type(tensor) in (Tensor, torch.nn.Parameter):
        return tensor.detach()  # the solvers that need values refuse it
    if not are_plain(tensor):
        raise NotImplementedError(NEEDS_VALUES)
    tensor = tensor.detach()
    if tensor.is_neg() or is_lazy_zero(tensor):
        return tensor.clone()
    if tensor.numel() and not tensor.data_ptr():
        raise RuntimeError("A tensor's memory was freed before its use. Gather sharded parameters first.")
    return tensor


def all_finite(*tensors: Tensor) -> bool:
    """A sum is several times faster than `isfinite`, and can only err by overflowing."""
    total = tensors[0].sum()
    for tensor in tensors[1:]:
        total += tensor.sum()
    return total.is_meta or cmath.isfinite(total.item()) or all(t.isfinite().all() for t in tensors)


def require_finite(tensor: Tensor, name: str) -> None:
    if not all_finite(tensor):
        bad = tensor[~tensor.isfinite()]
        raise ValueError(
            f"{name} must be finite, but {len(bad)} of its values are NaN or infinite, such as "
            f"{bad[0].item()}. Find the step that made them."
        )


def precise(tensor: Tensor) -> Tensor:
    """In float64, on the devices that have it."""
    return tensor if tensor.is_mps else tensor.double()
