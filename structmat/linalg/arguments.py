"""Checking the public functions' arguments."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_array, as_choice, as_flag, as_int, require_square
from ..operator import Operator
from .preconditioners import PRECONDITIONERS
from .solver import Options
from .solvers.auto import method_names
from .tracing import refuse_recording


def check_operator(W: Any, what: str, square: bool = True) -> None:
    refuse_recording()
    if not isinstance(W, Operator):
        raise TypeError(
            f"{what} needs an Operator, but got a {type(W).__name__}. Use sm.Operator(pattern, theta), "
            "sm.as_operator(matrix) or layer.operator()."
        )
    if square:
        require_square((W.shape[-2], W.shape[-1]), what)
    if W.dtype in (torch.float16, torch.bfloat16):
        raise TypeError(
            f"{what} needs single or double precision, but theta is {W.dtype}. Use theta.float()."
        )


def as_options(
    W: Operator, method: Any, rtol: Any, maxiter: Any, preconditioner: Any, nullspace: Any, strict: Any = True
) -> Options:
    as_choice(method, "method", method_names())
    as_choice(nullspace, "nullspace", (None, "constant"))
    if not callable(preconditioner):
        as_choice(preconditioner, "Unless it is a function, preconditioner", ("auto", *PRECONDITIONERS))
    if nullspace and W.dtype.is_complex:
        raise TypeError(
            f"nullspace='constant' needs a real Laplacian, but theta is {W.dtype}. Use theta.real."
        )
    if rtol is not None and not (isinstance(rtol, numbers.Real) and 0 < float(rtol) < 1):
        raise ValueError(f"rtol must be a number between 0 and 1, but is {rtol!r}. Pass one such as 1e-8.")
    maxiter = None if maxiter is None else as_int(maxiter, "maxiter", minimum=0)
    rtol, best_effort = None if rtol is None else float(rtol), not as_flag(strict, "strict")
    return Options(method, rtol, maxiter, preconditioner, nullspace, best_effort=best_effort)


def as_fixed(fixed: Any, W: Operator) -> Tensor | None:
    """A copy of the mask, on W's device."""
    if fixed is None:
        return None
    if not isinstance(fixed, Tensor):
        fixed = as_array(fixed, "fixed")
        fixed = torch.from_numpy(fixed.astype(bool)) if fixed.dtype == bool or not fixed.size else fixed
    n = W.shape[-2]
    if fixed.dtype is not torch.bool:
        raise TypeError(f"fixed must be a bool mask, but holds {fixed.dtype}. Pass a mask, not indices.")
    if fixed.shape[-1:] != (n,):
        raise ValueError(
            f"fixed has shape {tuple(fixed.shape)} but the matrix has {n} nodes. Pass (..., {n}); for an "
            "image, use pattern.flatten."
        )
    return fixed.to(W.device, copy=True)


def check_data(data: Any, name: str, dtype: torch.dtype, device: torch.device) -> None:
    """`dtype` and `device` are θ's."""
    if not isinstance(data, Tensor) or data.layout != torch.strided or data.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor, but is a sparse or nested one, or a {type(data).__name__}. Use "
            "torch.as_tensor or .to_dense()."
        )
    if data.dtype != dtype:
        raise TypeError(f"{name} has dtype {data.dtype} but theta has {dtype}. Convert one with .to().")
    if data.device != device:
        raise ValueError(f"{name} is on device {data.device} but theta is on {device}. Move one with .to().")
