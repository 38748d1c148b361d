"""What torch is doing around a call: tracing it, transforming it, or just running it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from .torch_private import (
    PLAIN_TYPES,
    has_storage,
    is_lazy_zero,
    never_traced,
    run_while_tracing,
    runs_plainly,
    under_dispatch_mode,
)

P = ParamSpec("P")
T = TypeVar("T")


@run_while_tracing
def is_exporting() -> bool:
    """Traced directly, torch 2.11's `is_exporting` is true under `torch.compile` too."""
    return torch.compiler.is_exporting()


def are_plain(*tensors: Tensor) -> bool:
    """Whether these are ordinary tensors with memory, and no dispatch mode is watching them."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or tensor.is_meta or not has_storage(tensor):
            return False
    return not under_dispatch_mode()


def can_inspect(tensor: Tensor) -> bool:
    """Whether reading values neither breaks a trace or a transform nor waits for a device."""
    return runs_plainly(tensor) and tensor.is_cpu


def outside_graphs(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that reads values or builds a pattern: `torch.compile` breaks its graph at each call."""
    return never_traced(
        function,
        f"structmat's {function.__qualname__} reads values or builds a pattern, which no graph can hold. Call it "
        "outside the compiled function and pass its result in, or compile without fullgraph=True.",
    )


def have_memory(*tensors: Tensor | None) -> bool:
    """Whether each has memory behind it. Freed tensors and lazy zeros have none, and empty ones need have none.

    A storage without memory has the address 0, and no element takes more than 16 bytes.
    """
    for tensor in tensors:  # noqa: SIM110, since a generator takes twice as long
        if tensor is not None and tensor.data_ptr() <= 16 * tensor.storage_offset():
            return False
    return True


def in_memory(tensor: Tensor) -> Tensor:
    """For a kernel that reads its address: `tensor`, or a copy if its memory does not hold its values."""
    if have_memory(tensor) and not tensor.is_neg():
        return tensor
    if tensor.is_neg() or is_lazy_zero(tensor):
        return tensor.clone()
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise RuntimeError("A tensor's memory was freed before its use. Gather sharded parameters first.")
    return tensor


def under_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled("cpu" if tensor.is_cpu else tensor.device.type)


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """For calls into torch on tensors whose dtypes are settled."""
    is_on = under_autocast(tensor)
    return torch.autocast(tensor.device.type, enabled=False) if is_on else contextlib.nullcontext()


def allows_less_precision(tensor: Tensor) -> bool:
    """Whether `torch.set_float32_matmul_precision` has allowed less than "highest" on this tensor's device."""
    backend = torch.backends.mkldnn if tensor.is_cpu else torch.backends.cuda
    return backend.matmul.fp32_precision in ("tf32", "bf16")


def uses_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
