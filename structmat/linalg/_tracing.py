"""Solvers read values and call SciPy, so they run outside graphs, and refuse what would record them wrongly."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from .._caching import is_exporting
from ..kernels.ops import can_bypass

P = ParamSpec("P")
T = TypeVar("T")


def outside_graphs(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, without importing Dynamo for those who do not compile."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling() or "torch._dynamo" in sys.modules:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


def refuse_recording() -> None:
    if is_exporting() or torch.jit.is_tracing():
        raise NotImplementedError(
            "structmat.linalg cannot be exported or traced, since its steps depend on the values. Export the "
            "parts of the model before and after it."
        )


def readable(tensor: Tensor) -> Tensor:
    """`tensor` without history, and with its values in its memory."""
    if not can_bypass(tensor):
        raise NotImplementedError(
            "structmat.linalg needs ordinary tensors with values, but got a meta, fake or subclassed one, or "
            "runs under a dispatch mode or is_grads_batched. Call it eagerly, and batch with torch.func."
        )
    tensor = tensor.detach()
    if tensor.is_neg() or tensor._is_zerotensor():
        return tensor.clone()
    if tensor.numel() and not tensor.data_ptr():
        raise RuntimeError("A tensor's memory was freed before its use. Gather sharded parameters first.")
    return tensor
