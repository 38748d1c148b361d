"""How a normalised Laplacian in single precision was made, so that solvers can make it again in double.

Its values are no linear function of the weights. Once rounded, their errors add up to a leak at every node, which
outweighs a weak edge or a small shift.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch

from .._util.torch_private import version
from ..kernels.scatter import widest

Method = TypeVar("Method", bound=Callable[..., Any])
SINGLE = (torch.float32, torch.complex64)
_MOST_STEPS = 32  # a loop that derives for ever must not remember for ever


class History(NamedTuple):
    """The operator at the start, and the methods since, each with its arguments and whether gradients were on."""

    start: Any
    steps: tuple[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any], bool], ...] = ()
    size: int = 0  # the steps, with those of the operators among their arguments
    changes: int | None = None  # those of the resulting θ, when it was made


def history_of(W: Any) -> History | None:
    """It holds until someone writes to W's own θ, or makes that a leaf to train."""
    history = getattr(W, "_history", None)
    if history is None or torch.compiler.is_compiling():
        return history
    theta = W._theta
    is_changed = history.changes is not None and history.changes != version(theta)
    return None if is_changed or (theta.is_leaf and theta.requires_grad) else history


def record(
    result: Any, W: Any, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Note that `result` is `method(W, *args, **kwargs)`."""
    start, steps, size, _ = history_of(W) or History(W)
    size += 1 + sum([other.size for other in map(history_of, args) if other is not None])
    if size <= _MOST_STEPS and result.dtype not in (torch.float16, torch.bfloat16):
        step = (method, args, kwargs, torch.is_grad_enabled())
        result._history = History(start, (*steps, step), size, changes_of(result._theta))


def changes_of(theta: torch.Tensor) -> int | None:
    return None if torch.compiler.is_compiling() or theta.is_inference() else version(theta)


def recorded(method: Method) -> Method:
    """For a method that derives an operator: it continues its operands' history, if they have one."""

    @functools.wraps(method)
    def wrapper(W: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(W, *args, **kwargs)
        has_history = W._history is not None or (args and getattr(args[0], "_history", None) is not None)
        if has_history and result is not NotImplemented and result is not W:
            record(result, W, method, args, kwargs)
        return result

    return cast(Method, wrapper)


def in_double(W: Any, device: torch.device | None = None) -> Any:
    """The operator in the widest precision of its device. All steps are taken there, since another may lack float64."""
    theta, history = W._values(), history_of(W)
    device = device or theta.device
    if history is None:
        return moved(W, device, theta.dtype)

    def here(value: Any) -> Any:
        if isinstance(value, type(W)):
            return in_double(value, device)
        if isinstance(value, torch.device):
            return device
        return value.to(device) if isinstance(value, torch.Tensor) else value

    result, is_on = in_double(history.start, device), torch.is_grad_enabled()
    for method, args, kwargs, was_on in history.steps:
        with torch.set_grad_enabled(is_on and was_on):
            result = method(result, *map(here, args), **{name: here(value) for name, value in kwargs.items()})
    return result


def moved(W: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """As `to`, but in the widest precision. MPS cannot convert to float64 while it copies."""
    return (W if W.device == device else W.to(device)).to(torch.promote_types(dtype, widest(device)))
