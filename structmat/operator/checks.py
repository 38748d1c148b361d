"""Checks of θ, and of what is combined with it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.modes import under_autocast
from ..pattern.structure import Structure

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.complex128)
_AUTOCAST_FROM = (torch.float32, torch.float16, torch.bfloat16)


def check_theta(structure: Structure, theta: Any) -> None:
    if not isinstance(theta, Tensor):
        raise TypeError(f"theta must be a tensor, but is a {type(theta).__name__}. Use torch.as_tensor.")
    shape = theta.shape
    if len(shape) > 1 and hasattr(type(theta), "is_layer_weight"):
        raise TypeError(
            "theta is a layer's weight, which is its matrix. Pass layer.theta, or use layer.operator()."
        )
    if theta.dtype not in DTYPES or theta.layout is not torch.strided:
        raise TypeError(
            f"theta must be a dense floating-point or complex tensor, but has dtype {theta.dtype} and layout "
            f"{theta.layout}. Convert it, with .float() say."
        )
    if not shape or shape[-1] != structure.n_params:
        raise ValueError(
            f"theta has {theta.shape[-1] if theta.dim() else 'no axis of'} values but this pattern has "
            f"{structure.n_params} parameters ({_describe_entries(structure)}). Pass one value per parameter, on "
            "the last axis, or get theta from a matrix with pattern.params_from."
        )


def _describe_entries(structure: Structure) -> str:
    if torch.compiler.is_dynamo_compiling():
        return f"shape {structure.shape}"
    name, count = structure.describe_size().replace("nnz", "entries").split("=")
    return f"{count} {name}" + (", some tied or fixed" if int(count) > structure.n_params else "")


def check_tensor(x: Any, name: str = "x") -> int:
    """Require a dense tensor with at least one axis, and return how many it has."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(x).__name__}. Use torch.as_tensor.")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor, but is nested or has layout {x.layout}. Make it dense."
        )
    if not (ndim := x.dim()):
        raise ValueError(
            f"{name} must have at least one axis, but is a scalar. To scale the matrix, use a * W."
        )
    return ndim


def agreeing(theta: Tensor, x: Tensor, names: tuple[str, str] = ("theta", "x")) -> tuple[Tensor, Tensor, str]:
    """Both after autocast, and their kind of device."""
    device_type = "cpu" if x.is_cpu else x.device.type
    if not (device_type == "cpu" and theta.is_cpu) and x.device != theta.device:
        raise ValueError(
            f"{names[1]} is on device {x.device} but {names[0]} is on {theta.device}. Move one with .to()."
        )
    if under_autocast(x):
        low = torch.get_autocast_dtype(device_type)
        theta = theta.to(low) if theta.dtype in _AUTOCAST_FROM else theta
        x = x.to(low) if x.dtype in _AUTOCAST_FROM else x
    if x.dtype is not theta.dtype:
        raise TypeError(
            f"{names[1]} has dtype {x.dtype} but {names[0]} has {theta.dtype}. Convert one with .to()."
        )
    return theta, x, device_type


def check_device(tensor: Tensor, theta: Tensor, name: str) -> None:
    if tensor.device != theta.device and not (tensor.is_cpu and tensor.dim() == 0):
        raise ValueError(f"{name} is on device {tensor.device} but theta is on {theta.device}. Use .to().")


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, complex, np.number))


def as_factors(factors: Any, name: str, size: int, theta: Tensor) -> Tensor:
    if not isinstance(factors, Tensor):
        raise TypeError(
            f"{name} must be a tensor or None, but is a {type(factors).__name__}. Use torch.as_tensor."
        )
    if factors.shape[-1:] != (size,):
        raise ValueError(
            f"{name} has shape {tuple(factors.shape)} but the matrix has {size} {name}. Pass (..., {size})."
        )
    check_device(factors, theta, name)
    return factors


def as_diagonal(d: Any, size: int, theta: Tensor) -> Tensor:
    """With a last axis of one value, or of one per diagonal entry."""
    if is_number(d):
        return theta.new_full((1,), d) if isinstance(d, int | float) else theta.new_ones(1) * d
    if not isinstance(d, Tensor):
        raise TypeError(f"d must be a number or a tensor, but is a {type(d).__name__}. Use torch.tensor.")
    if d.dim() and d.shape[-1] not in (1, size):
        raise ValueError(
            f"d has shape {tuple(d.shape)} but the diagonal has {size} entries. Pass a scalar, (..., {size}), or "
            "(..., 1) for one value per matrix."
        )
    check_device(d, theta, "d")
    # Multiplying takes a CPU scalar to the device without waiting for it.
    return d.to(torch.promote_types(theta.dtype, d.dtype)) if d.dim() else theta.new_ones(1) * d


def check_batch_index(index: tuple[Any, ...], theta: Tensor) -> None:
    masks = [item for item in index if getattr(item, "dtype", None) in (torch.bool, np.bool_)]
    used = sum([item is not None and item is not ... for item in index]) + sum(
        [mask.ndim - 1 for mask in masks]
    )
    if used >= theta.dim():
        raise IndexError(
            f"An operator is indexed on its batch axes, which are {tuple(theta.shape[:-1])}, but the index has "
            f"{used}. For rows and columns use W.select(rows, cols)."
        )
