"""One call into a backend, on tensors that have memory: sizes, outputs, and conversion of half types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._util import registry
from .._util.cache import cached
from .._util.memory import empty, placeholder
from .._util.modes import in_memory, uses_tf32
from ..pattern.structure import Structure
from .backends import chooser_for
from .plan import Plan, Sizes

_HALF = (torch.float16, torch.bfloat16)
_KEPT_SHAPES = 64


class Key(NamedTuple):
    """A structure as a compiled graph knows it. The numbers may be symbolic."""

    key: int
    shape: tuple[int, int]
    n_params: int
    keeper: Tensor | None  # the backward graph takes it as an input, and so keeps the structure alive


class PlannedCall:
    """All that follows from a call's arguments and from x's shape, dtype and device. It is worked out once.

    It must not refer to the structure, which owns it.
    """

    def __init__(self, structure: Structure, call: Call, x: Tensor, batch_ndim: int) -> None:
        shape, node = x.shape, x.dim() + call.dim
        self.dtype, self.device = x.dtype, x.device
        self.transpose, self.constants = call.transpose, call.constants
        self.is_cpu = x.is_cpu  # quicker to ask than the device
        self.sizes = Sizes(*map(math.prod, (shape[:batch_ndim], shape[batch_ndim:node], shape[node + 1 :])))
        self.theta_shape, self.x_shape = (*shape[:batch_ndim], structure.n_params), tuple(shape)
        self.y_shape = tuple(call.output_shape(x))
        self.theta_count, self.y_count = math.prod(self.theta_shape), math.prod(self.y_shape)
        self.x_count = math.prod(self.sizes) * structure.shape[not call.transpose]
        self.plan: Plan = _NOTHING
        if self.x_count and self.y_count:
            self.plan = cached(structure, chooser_for, call.backend, x.device).plan(self.sizes, x)
        self.widens = x.dtype in _HALF and not self.plan.takes_half
        self.takes_heads = self.plan.takes_heads and (node, x.dim()) == (1, 3) and self.sizes.features >= 8
        is_delivered = self.plan.delivers and self.sizes.matrices == self.sizes.features == 1
        self.new_data = placeholder if is_delivered else empty

    def ready(self, tensor: Tensor, count: int, is_data: bool = True) -> Tensor:
        """θ or node data, as the plan takes it.

        Kernels check no bounds, and a saved tensor's data can be replaced. So sizes are checked here again.
        """
        is_there = tensor.is_cpu if self.is_cpu else tensor.device == self.device
        if tensor.numel() != count or tensor.dtype is not self.dtype or not is_there:
            raise RuntimeError(
                f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)} does not fit this product: its data was "
                "replaced after the forward pass. Run the forward pass again."
            )
        tensor = in_memory(tensor).float() if self.widens else in_memory(tensor)
        if tensor.is_contiguous() or (
            is_data and self.takes_heads and tensor.transpose(0, 1).is_contiguous()
        ):
            return tensor
        return tensor.contiguous()

    def product(self, theta: Tensor, x: Tensor, plan: Plan) -> Tensor:
        """`plan` is `self.plan`, or the copy of it that was prepared for this θ."""
        theta, x = self.ready(theta, self.theta_count, False), self.ready(x, self.x_count)
        out = self.new_data(self.y_shape, x)
        plan.product(theta, x, out, self.sizes, self.transpose, self.constants)
        return out.to(self.dtype) if self.widens else out

    def backward(self, theta: Tensor, g: Tensor, x: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
        theta = self.ready(theta, self.theta_count, False)
        g, x = self.ready(g, self.y_count), self.ready(x, self.x_count)
        dtheta, dx = empty(self.theta_shape, x), self.new_data(self.x_shape, x)
        if self.theta_count:
            plan.backward(theta, g, x, dtheta, dx, self.sizes, self.transpose, self.constants)
        else:
            plan.product(theta, g, dx, self.sizes, not self.transpose, self.constants)
        return (dtheta.to(self.dtype), dx.to(self.dtype)) if self.widens else (dtheta, dx)

    def outers(self, gs: Sequence[Tensor], xs: Sequence[Tensor]) -> Tensor:
        """dθ, summed over pairs of one shape. The call is not transposed."""
        if not self.theta_count:
            return xs[0].new_zeros(self.theta_shape)
        gs, xs = [self.ready(g, self.y_count) for g in gs], [self.ready(x, self.x_count) for x in xs]
        out = empty(self.theta_shape, xs[0])
        if len(xs) == 1:
            self.plan.outer(gs[0], xs[0], out, self.sizes)
        else:
            self.plan.outers([g.contiguous() for g in gs], [x.contiguous() for x in xs], out, self.sizes)
        return out.to(self.dtype) if self.widens else out


class _Nothing(Plan):
    """For node data without elements, on either side."""

    takes_half = True

    def product(self, theta: Tensor, x: Tensor, out: Tensor, *_: Any, **__: Any) -> None:
        out.zero_()

    def outer(self, g: Tensor, x: Tensor, out: Tensor, sizes: Sizes) -> None:
        out.zero_()

    def outers(self, gs: Sequence[Tensor], xs: Sequence[Tensor], out: Tensor, sizes: Sizes) -> None:
        out.zero_()


_NOTHING = _Nothing()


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
        return Call(Key(key, (n_rows, n_cols), n_params, rest[4] if rest[4:] else None), *rest[:4])

    def numbers(self) -> tuple[Any, ...]:
        s = self.structure
        key, keeper = (s.key, s.keeper) if isinstance(s, Key) else (s._cache.key, None)
        return key, *s.shape, s.n_params, self.backend, self.dim, self.transpose, self.constants, keeper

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

    def planned(self, x: Tensor, batch_ndim: int) -> PlannedCall:
        """For the input `x` of this call, whose first `batch_ndim` axes are θ's."""
        structure = self.structure if type(self.structure) is Structure else self.found()
        where = x.is_cpu or (x.device, uses_tf32())
        key = (x.shape, x.dtype, where, batch_ndim, self.backend, self.dim, self.transpose, self.constants)
        entries = structure._cache.entries
        known = entries.get(_PLANNED_CALLS) or entries.setdefault(_PLANNED_CALLS, {})
        planned = known.get(key)
        if planned is None:
            if len(known) >= _KEPT_SHAPES:
                known.clear()
            planned = known[key] = PlannedCall(structure, self, x, batch_ndim)
        return planned


#: The key under which a structure's cache holds its planned calls.
_PLANNED_CALLS = (PlannedCall,)


def run_product(theta: Tensor, x: Tensor, call: Call) -> Tensor:
    planned = call.planned(x, theta.dim() - 1)
    return planned.product(theta, x, planned.plan)


def run_outer(g: Tensor, x: Tensor, call: Call, batch_ndim: int) -> Tensor:
    return call.but(False, True).planned(x, batch_ndim).outers([g], [x])


def run_backward(theta: Tensor, g: Tensor, x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    planned = call.planned(x, theta.dim() - 1)
    return planned.backward(theta, g, x, planned.plan)
