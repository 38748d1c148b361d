"""Solvers read values and call SciPy, so they run outside graphs, and refuse what would record them wrongly."""

from __future__ import annotations

import torch
from torch import Tensor

from .._util.modes import are_plain, is_exporting
from .._util.torch_private import is_lazy_zero


def refuse_recording() -> None:
    if is_exporting() or torch.jit.is_tracing():
        raise NotImplementedError(
            "structmat.linalg cannot be exported or traced, since its steps depend on the values. Export the "
            "parts of the model before and after it."
        )


def readable(tensor: Tensor) -> Tensor:
    """`tensor` without history, and with its values in its memory."""
    if not are_plain(tensor):
        raise NotImplementedError(
            "structmat.linalg needs ordinary tensors with values, but got a meta, fake or subclassed one, or "
            "runs under a dispatch mode or is_grads_batched. Call it eagerly, and batch with torch.func."
        )
    tensor = tensor.detach()
    if tensor.is_neg() or is_lazy_zero(tensor):
        return tensor.clone()
    if tensor.numel() and not tensor.data_ptr():
        raise RuntimeError("A tensor's memory was freed before its use. Gather sharded parameters first.")
    return tensor
