"""Values made once and kept on their owner, also when first asked for inside a trace or a transform."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ._arrays import Array

T = TypeVar("T")


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Tensors made here are fit to keep: not fake, traced, wrapped by `torch.func` or inference-only."""
    tracing = torch._C._get_tracing_state()
    if tracing:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableFuncTorch(),
            torch.inference_mode(False),
        ):
            yield
    finally:
        if tracing:
            torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]


def to_tensor(array: Array, device: Any = "cpu", dtype: torch.dtype | None = None) -> torch.Tensor:
    """A contiguous copy that shares no memory with `array`."""
    return torch.from_numpy(np.array(array, order="C")).to(device=device, dtype=dtype)


def run_while_tracing(function: Callable[..., T]) -> Callable[..., T]:
    """Have Dynamo call `function` rather than trace it: `assume_constant_result`, without its 2 s import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def is_exporting() -> bool:
    """Traced directly, torch 2.11's `is_exporting` is true under `torch.compile` too."""
    return torch.compiler.is_exporting()


class Owner:
    """An object that keeps cached values. Dynamo can pass it to `run_while_tracing` only by its name."""

    _name: str

    def _enrol(self) -> None:
        self.__dict__["_name"] = name = f"owner_{next(_numbers)}"
        _owners[name] = self


_numbers = itertools.count()
_owners: weakref.WeakValueDictionary[str, Owner] = weakref.WeakValueDictionary()


def cached(owner: Owner, name: str, make: Callable[..., T], *args: Any) -> T:
    """`make(owner, *args)`, kept as the attribute `name`. `make` is a module-level function.

    Dynamo runs `_fill_by_name` for its effect and then guards on the attribute as on any other, so NumPy
    code can derive a pattern in the middle of a `fullgraph=True` trace.
    """
    if torch.compiler.is_dynamo_compiling():
        _fill_by_name(
            name, make, *[(True, a._name) if isinstance(a, Owner) else (False, a) for a in (owner, *args)]
        )
    elif name not in owner.__dict__:
        _fill(name, make, owner, *args)
    return getattr(owner, name)


@run_while_tracing
def _fill_by_name(name: str, make: Callable[..., Any], *args: tuple[bool, Any]) -> bool:
    _fill(name, make, *(_owners[value] if is_name else value for is_name, value in args))
    return True


def _fill(name: str, make: Callable[..., Any], owner: Owner, *args: Any) -> None:
    if name not in owner.__dict__:
        with plain_tensors():
            owner.__dict__.setdefault(name, make(owner, *args))


def device_name(device: torch.device) -> str:
    """`device` as part of an attribute name."""
    return f"{device.type}_{device.index}"
