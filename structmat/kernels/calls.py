"""One call into a backend, on tensors that have memory: sizes, outputs, and conversion of half types."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._util import registry
from .._util.cache import cached
from .._util.memory import empty
from .._util.modes import in_memory
from .._util.torch_private import saved_tensors_are_hooked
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
        self, data: Tensor, batch_ndim: int, plans: dict[Plan, Plan] | None = None
    ) -> tuple[Plan, Sizes, int]:
        """The plan and the sizes for data of this shape, and the number of values that a node has in all.

        `plans` holds the plans that are prepared for this call's θ.
        """
        structure = self.structure
        chooser = cached(
            structure if type(structure) is Structure else self.found(),
            chooser_for,
            self.backend,
            data.device,
        )
        sizes, width = _sizes(data.shape, batch_ndim, self.dim)
        plan = chooser.plan(sizes, data)
        if plans is not None:
            plan = plans.get(plan) or plans.setdefault(plan, plan.prepared())
        return plan, sizes, width


@functools.lru_cache(256)
def _sizes(shape: torch.Size, batch_ndim: int, dim: int) -> tuple[Sizes, int]:
    node = len(shape) + dim
    sizes = Sizes(
        math.prod(shape[:batch_ndim]), math.prod(shape[batch_ndim:node]), math.prod(shape[node + 1 :])
    )
    return sizes, math.prod(sizes)


def _ready(tensor: Tensor, count: int, like: Tensor, plan: Plan, may_be_heads: bool = False) -> Tensor:
    """As a plan takes it. Kernels check no bounds, and a saved tensor's data can be replaced."""
    dtype = tensor.dtype
    if tensor.numel() != count or (
        tensor is not like and (dtype is not like.dtype or tensor.device != like.device)
    ):
        raise RuntimeError(
            f"A {dtype} tensor of shape {tuple(tensor.shape)} does not fit this product: its data was replaced "
            "after the forward pass. Run the forward pass again."
        )
    tensor = in_memory(tensor)
    if dtype in _HALF and not plan.takes_half:
        tensor = tensor.float()
    if tensor.is_contiguous() or (
        may_be_heads and plan.takes_heads and tensor.transpose(0, 1).is_contiguous()
    ):
        return tensor
    return tensor.contiguous()


def _has_heads(x: Tensor, call: Call) -> bool:
    return call.dim == -2 and x.dim() == 3 and x.shape[2] >= 8


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def run_product(
    theta: Tensor, x: Tensor, call: Call, plans: dict[Plan, Plan] | None = None, for_backward: bool = False
) -> Tensor:
    """With `for_backward`, `plans` gets the prepared plan only if that has something worth keeping."""
    structure, transpose, shape = call.structure, call.transpose, list(x.shape)
    n_out, n_in = structure.shape[::-1] if transpose else structure.shape
    shape[call.dim] = n_out
    if not (x.numel() and n_out):
        return x.new_zeros(shape)
    plan, sizes, width = call.prepare(x, theta.ndim - 1, None if for_backward else plans)
    if for_backward and plan.keeps_values and plans is not None and not saved_tensors_are_hooked():
        plan = plans.setdefault(plan, plan.prepared())
    data = _ready(x, width * n_in, x, plan, _has_heads(x, call))
    out = empty(shape, data)
    plan.product(
        _ready(theta, sizes.matrices * structure.n_params, x, plan),
        data,
        out,
        sizes,
        transpose,
        call.constants,
    )
    return _as(out, x.dtype)


def run_outer(g: Tensor, x: Tensor, call: Call, batch_ndim: int) -> Tensor:
    shape, (n_rows, n_cols) = (*x.shape[:batch_ndim], call.structure.n_params), call.structure.shape
    if not (g.numel() and x.numel() and shape[-1]):
        return x.new_zeros(shape)
    (plan, sizes, width), heads = call.prepare(x, batch_ndim), _has_heads(x, call)
    data = _ready(x, width * n_cols, x, plan, heads)
    out = empty(shape, data)
    plan.outer(_ready(g, width * n_rows, x, plan, heads), data, out, sizes)
    return _as(out, x.dtype)


def run_backward(
    theta: Tensor, g: Tensor, x: Tensor, call: Call, plans: dict[Plan, Plan] | None = None
) -> tuple[Tensor, Tensor]:
    structure, transpose, dtype = call.structure, call.transpose, x.dtype
    n_params, (n_out, n_in) = structure.n_params, structure.shape[::-1] if transpose else structure.shape
    if not (g.numel() and x.numel() and n_params):
        return theta.new_zeros(theta.shape), run_product(theta, g, call.but(not transpose, call.constants))
    (plan, sizes, width), heads = call.prepare(x, theta.ndim - 1, plans), _has_heads(x, call)
    theta, g = _ready(theta, sizes.matrices * n_params, x, plan), _ready(g, width * n_out, x, plan, heads)
    x = _ready(x, width * n_in, x, plan, heads)
    dtheta, dx = empty(theta.shape, x), empty(x.shape, x)
    plan.backward(theta, g, x, dtheta, dx, sizes, transpose, call.constants)
    return _as(dtheta, dtype), _as(dx, dtype)
