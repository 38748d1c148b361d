"""Solvers read values, so they run outside graphs, and refuse what would record them wrongly or is not finite."""

from __future__ import annotations

import cmath

import torch
from torch import Tensor

from .._util.modes import are_plain, in_memory, is_exporting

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
    """`tensor`, with its values in its memory."""
    if are_plain(tensor):
        return tensor if tensor.data_ptr() and not tensor.is_neg() else in_memory(tensor)
    if tensor.is_meta and type(tensor) in (Tensor, torch.nn.Parameter):
        return tensor  # the solvers that need values refuse it
    raise NotImplementedError(NEEDS_VALUES)


def all_finite(tensor: Tensor) -> bool:
    """A sum is several times faster than `isfinite`, and can only err by overflowing."""
    return tensor.is_meta or cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def require_finite(tensor: Tensor, name: str) -> None:
    if not all_finite(tensor):
        bad = tensor[~tensor.isfinite()]
        raise ValueError(
            f"{name} must be finite, but {len(bad)} of its values are NaN or infinite, such as "
            f"{bad[0].item()}. Find the step that made them."
        )
