"""One call into a backend, on tensors that have memory: sizes, outputs, and conversion of half types."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._util import registry
from .._util.cache import cached
from .._util.memory import empty
from .._util.modes import in_memory
from ..pattern.structure import Structure
from .backends import chooser_for
from .plan import Plan, Sizes

_HALF = (torch.float16, torch.bfloat16)


class Key(NamedTuple):
    """A structure as a compiled graph knows it. The numbers may be symbolic."""

    key: int
    shape: tuple[int, int]
    n_params: int


class Call:
    """A contraction's arguments other than its tensors.

    θ's batch axes are the first axes of x, and `dim` (negative) is x's node axis.
    """

    __slots__ = ("backend", "constants", "dim", "structure", "transpose")

    def __init__(
        self, structure: Structure | Key, backend: str, dim: int, transpose: bool, constants: bool
    ) -> None:
        self.structure, self.backend, self.dim = structure, backend, dim
        self.transpose, self.constants = transpose, constants

    @staticmethod
    def of(key: int, n_rows: int, n_cols: int, n_params: int, *rest: Any) -> Call:
        """The inverse of `numbers`."""
        return Call(Key(key, (n_rows, n_cols), n_params), *rest)

    def numbers(self) -> tuple[Any, ...]:
        s = self.structure
        key = s.key if isinstance(s, Key) else s._cache.key
        return key, *s.shape, s.n_params, self.backend, self.dim, self.transpose, self.constants

    def but(self, transpose: bool, constants: bool) -> Call:
        return Call(self.structure, self.backend, self.dim, transpose, constants)

    def output_shape(self, x: Tensor) -> list[int]:
        shape = list(x.shape)
        shape[self.dim] = self.structure.shape[self.transpose]
        return shape

    def found(self) -> Structure:
        structure = self.structure
        if isinstance(structure, Key):
            known, structure = structure, registry.find(structure.key)
            if (known.shape, known.n_params) != (structure.shape, structure.n_params):
                raise RuntimeError(
                    f"A graph takes a pattern of shape {structure.shape} for {known.shape}. Compile again."
                )
        return cast(Structure, structure)

    def prepare(
        self, batch_ndim: int, theta: Tensor | None, on_rows: Tensor | None, on_cols: Tensor | None
    ) -> tuple[Plan, Sizes, list[Tensor]]:
        """The plan, the sizes, and those tensors that are given, as a plan takes them.

        Kernels check no bounds, and a saved tensor's data can be replaced. So sizes are checked here again.
        """
        structure = self.found()
        data: Tensor = on_rows if on_cols is None else on_cols  # type: ignore[assignment]
        shape, dtype, device = tuple(data.shape), data.dtype, data.device
        node, (n_rows, n_cols) = len(shape) + self.dim, structure._shape
        sizes = Sizes(
            math.prod(shape[:batch_ndim]), math.prod(shape[batch_ndim:node]), math.prod(shape[node + 1 :])
        )
        plan, width, ready = (
            cached(structure, chooser_for, self.backend, device).plan(sizes, data),
            math.prod(sizes),
            [],
        )
        for tensor, count in (
            (theta, sizes.matrices * structure._n_params),
            (on_rows, width * n_rows),
            (on_cols, width * n_cols),
        ):
            if tensor is None:
                continue
            if tensor.numel() != count or tensor.dtype is not dtype or tensor.device != device:
                raise RuntimeError(
                    f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)} does not fit this product: its data "
                    "was replaced after the forward pass. Run the forward pass again."
                )
            tensor = in_memory(tensor)
            ready.append((tensor.float() if dtype in _HALF and not plan.takes_half else tensor).contiguous())
        return plan, sizes, ready


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def run_product(theta: Tensor, x: Tensor, call: Call) -> Tensor:
    shape, dtype = call.output_shape(x), x.dtype
    if not x.numel() or 0 in shape:
        return x.new_zeros(shape)
    on_rows, on_cols = (x, None) if call.transpose else (None, x)
    plan, sizes, (theta, x) = call.prepare(theta.ndim - 1, theta, on_rows, on_cols)
    out = empty(shape, x)
    plan.product(theta, x, out, sizes, call.transpose, call.constants)
    return _as(out, dtype)


def run_outer(g: Tensor, x: Tensor, call: Call, batch_ndim: int) -> Tensor:
    shape, dtype = (*x.shape[:batch_ndim], call.structure.n_params), x.dtype
    if not (g.numel() and x.numel() and call.structure.n_params):
        return x.new_zeros(shape)
    plan, sizes, (g, x) = call.prepare(batch_ndim, None, g, x)
    out = empty(shape, x)
    plan.outer(g, x, out, sizes)
    return _as(out, dtype)


def run_backward(theta: Tensor, g: Tensor, x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    if not (g.numel() and x.numel() and call.structure.n_params):
        return theta.new_zeros(theta.shape), run_product(
            theta, g, call.but(not call.transpose, call.constants)
        )
    dtype = x.dtype
    if call.transpose:
        plan, sizes, (theta, x, g) = call.prepare(theta.ndim - 1, theta, x, g)
    else:
        plan, sizes, (theta, g, x) = call.prepare(theta.ndim - 1, theta, g, x)
    dtheta, dx = empty(theta.shape, x), empty(x.shape, x)
    plan.backward(theta, g, x, dtheta, dx, sizes, call.transpose, call.constants)
    return _as(dtheta, dtype), _as(dx, dtype)
