"""Solvers need float64. From a device that lacks it, such as Apple's MPS, the problem goes to the CPU and back."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..kernels.scatter import widest
from ..operator import Operator

Function = TypeVar("Function", bound=Callable[..., Any])


def lacks_double(device: torch.device) -> bool:
    return widest(device) is not torch.float64


def solvable(W: Operator) -> Operator:
    """W where solvers can take it. It keeps its history whatever the grad mode, as a factorisation must."""
    if not lacks_double(W.device):
        return W
    with torch.enable_grad():
        return W.to("cpu")


def with_double(function: Function) -> Function:
    """For a function of an operator, or a method of what has one as its `_operator`. Put `outside_graphs` above."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        W = args[0] if args else kwargs.get("W", kwargs.get("A"))
        W = W if isinstance(W, Operator) else getattr(W, "_operator", None)
        if not isinstance(W, Operator) or not lacks_double(device := W.device):
            return function(*args, **kwargs)

        def to_host(value: Any) -> Any:
            if isinstance(value, Tensor | Operator):
                if value.device != device and value.dtype is not torch.bool and value.shape:
                    raise ValueError(
                        f"An argument is on {value.device} but theta is on {device}. Move one with .to()."
                    )
                return value.to("cpu")
            return value

        kwargs = {name: to_host(value) for name, value in kwargs.items()}
        if callable(precondition := kwargs.get("preconditioner")):
            kwargs["preconditioner"] = lambda r: to_host(precondition(r.to(device)))
        result = function(*map(to_host, args), **kwargs)
        if isinstance(result, Tensor):
            return result.to(device)
        return tuple(part.to(device) if isinstance(part, Tensor) else part for part in result)

    # All these wrappers stay outside graphs, so they may share a mark. With `__wrapped__`, marking imports Dynamo.
    vars(wrapper)["__signature__"] = inspect.signature(vars(wrapper).pop("__wrapped__"))
    return cast(Function, wrapper)
