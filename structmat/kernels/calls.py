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

    def prepare(
        self, batch_ndim: int, theta: Tensor | None, on_rows: Tensor | None, on_cols: Tensor | None
    ) -> tuple[Plan, Sizes, list[Tensor]]:
        """The plan, the sizes, and those tensors that are given, as a plan takes them.

        Kernels check no bounds, and a saved tensor's data can be replaced. So sizes are checked here again.
        """
        structure = self.structure or Structure.find(self.key)
        data: Tensor = on_rows if on_cols is None else on_cols  # type: ignore[assignment]
        shape, dtype, device = tuple(data.shape), data.dtype, data.device
        node = len(shape) + self.dim
        sizes = Sizes(
            math.prod(shape[:batch_ndim]), math.prod(shape[batch_ndim:node]), math.prod(shape[node + 1 :])
        )
        plan, width, ready = plan_for(structure, self.backend, device), math.prod(sizes), []
        fits = (self.n_rows, self.n_cols) == structure.shape and self.n_params == structure.n_params
        for tensor, count in (
            (theta, sizes.matrices * self.n_params),
            (on_rows, width * self.n_rows),
            (on_cols, width * self.n_cols),
        ):
            if tensor is None:
                continue
            if not fits or tensor.numel() != count or tensor.dtype is not dtype or tensor.device != device:
                raise RuntimeError(
                    f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)} does not fit this product: its data "
                    "was replaced after the forward pass. Run the forward pass again."
                )
            if (
                tensor.is_neg() or tensor._is_zerotensor()
            ):  # lazy forms, whose memory does not hold the values
                tensor = tensor.clone()
            if count and not tensor.untyped_storage().nbytes():
                raise RuntimeError(
                    "A tensor's memory was freed before its use. Gather sharded parameters first."
                )
            ready.append((tensor.float() if dtype in _HALF and not plan.takes_half else tensor).contiguous())
        return plan, sizes, ready


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def product(theta: Tensor, x: Tensor, call: Call) -> Tensor:
    shape, dtype = call.output_shape(x), x.dtype
    if not x.numel() or 0 in shape:
        return x.new_zeros(shape)
    on_rows, on_cols = (x, None) if call.transpose else (None, x)
    plan, sizes, (theta, x) = call.prepare(theta.ndim - 1, theta, on_rows, on_cols)
    out = empty(shape, x)
    plan.product(theta, x, out, sizes, call.transpose, call.constants)
    return _as(out, dtype)


def outer(g: Tensor, x: Tensor, call: Call, batch_ndim: int) -> Tensor:
    shape, dtype = (*x.shape[:batch_ndim], call.n_params), x.dtype
    if not (g.numel() and x.numel() and call.n_params):
        return x.new_zeros(shape)
    plan, sizes, (g, x) = call.prepare(batch_ndim, None, g, x)
    out = empty(shape, x)
    plan.outer(g, x, out, sizes)
    return _as(out, dtype)


def backward(theta: Tensor, g: Tensor, x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    if not (g.numel() and x.numel() and call.n_params):
        return theta.new_zeros(theta.shape), product(theta, g, call.but(not call.transpose, call.constants))
    dtype = x.dtype
    if call.transpose:
        plan, sizes, (theta, x, g) = call.prepare(theta.ndim - 1, theta, x, g)
    else:
        plan, sizes, (theta, g, x) = call.prepare(theta.ndim - 1, theta, g, x)
    dtheta, dx = empty(theta.shape, x), empty(x.shape, x)
    plan.backward(theta, g, x, dtheta, dx, sizes, call.transpose, call.constants)
    return _as(dtheta, dtype), _as(dx, dtype)
