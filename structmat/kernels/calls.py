"""One call into a backend, on tensors that have memory: sizes, outputs, and conversion of half types."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._structure import Structure
from .backends import plan_for
from .memory import empty
from .plan import Plan, Sizes

_HALF = (torch.float16, torch.bfloat16)


class Call:
    """A product's arguments other than θ and x.

    θ's batch axes are the first axes of x, and `dim` (negative) is x's node axis. In a compiled graph
    `key` and the sizes may be symbolic, and only the key names the structure.
    """

    __slots__ = (
        "backend",
        "constants",
        "dim",
        "key",
        "n_cols",
        "n_params",
        "n_rows",
        "structure",
        "transpose",
    )

    def __init__(
        self,
        key: int,
        n_rows: int,
        n_cols: int,
        n_params: int,
        backend: str,
        dim: int,
        transpose: bool,
        constants: bool,
        structure: Structure | None = None,
    ) -> None:
        self.key, self.n_rows, self.n_cols, self.n_params = key, n_rows, n_cols, n_params
        self.backend, self.dim, self.transpose, self.constants = backend, dim, transpose, constants
        self.structure = structure

    def numbers(self) -> tuple[Any, ...]:
        return (
            self.key,
            self.n_rows,
            self.n_cols,
            self.n_params,
            self.backend,
            self.dim,
            self.transpose,
            self.constants,
        )

    def but(self, transpose: bool, constants: bool) -> Call:
        return Call(
            self.key,
            self.n_rows,
            self.n_cols,
            self.n_params,
            self.backend,
            self.dim,
            transpose,
            constants,
            self.structure,
        )

    def output_shape(self, x: Tensor) -> list[int]:
        shape = list(x.shape)
        shape[self.dim] = self.n_cols if self.transpose else self.n_rows
        return shape

    def plan(self, device: torch.device) -> Plan:
        return plan_for(self.structure or Structure.find(self.key), self.backend, device)

    def sizes(self, x: Tensor, batch_ndim: int) -> Sizes:
        shape = tuple(x.shape)
        node = len(shape) + self.dim
        return Sizes(
            math.prod(shape[:batch_ndim]), math.prod(shape[batch_ndim:node]), math.prod(shape[node + 1 :])
        )


def _ready(tensor: Tensor, plan: Plan) -> Tensor:
    if tensor.is_neg() or tensor._is_zerotensor():  # lazy forms, whose memory does not hold the values
        tensor = tensor.clone()
    if tensor.dtype in _HALF and not plan.takes_half:
        tensor = tensor.float()
    if not tensor.data_ptr() and tensor.numel() and not tensor.is_meta:
        raise RuntimeError("A tensor's memory was freed before its use. Gather sharded parameters first.")
    return tensor.contiguous()


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def product(theta: Tensor, x: Tensor, call: Call) -> Tensor:
    shape = call.output_shape(x)
    if not x.numel() or 0 in shape:
        return x.new_zeros(shape)
    plan, dtype = call.plan(x.device), x.dtype
    theta, x = _ready(theta, plan), _ready(x, plan)
    out = empty(shape, x)
    plan.product(theta, x, out, call.sizes(x, theta.ndim - 1), call.transpose, call.constants)
    return _as(out, dtype)


def outer(g: Tensor, x: Tensor, call: Call, batch_ndim: int) -> Tensor:
    shape = (*x.shape[:batch_ndim], call.n_params)
    if not (g.numel() and x.numel() and call.n_params):
        return x.new_zeros(shape)
    plan, dtype = call.plan(x.device), x.dtype
    g, x = _ready(g, plan), _ready(x, plan)
    out = empty(shape, x)
    plan.outer(g, x, out, call.sizes(x, batch_ndim))
    return _as(out, dtype)


def backward(theta: Tensor, g: Tensor, x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    if not (g.numel() and x.numel() and call.n_params):
        return theta.new_zeros(theta.shape), product(theta, g, call.but(not call.transpose, call.constants))
    plan, dtype = call.plan(x.device), x.dtype
    theta, g, x = _ready(theta, plan), _ready(g, plan), _ready(x, plan)
    dtheta, dx = empty(theta.shape, x), empty(x.shape, x)
    plan.backward(theta, g, x, dtheta, dx, call.sizes(x, theta.ndim - 1), call.transpose, call.constants)
    return _as(dtheta, dtype), _as(dx, dtype)
