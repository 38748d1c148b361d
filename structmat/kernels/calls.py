"""One call into a backend, on tensors that have memory: sizes, outputs, and conversion of half types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._util import registry
from .._util.cache import cached
from .._util.memory import empty
from .._util.modes import in_memory, uses_tf32
from .._util.torch_private import saved_tensors_are_hooked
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


class PlannedCall(NamedTuple):
    """All that follows from x's shape and dtype, worked out once."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    plan: Plan
    sizes: Sizes
    out_shape: tuple[int, ...]
    counts: tuple[int, int, int]  # the elements of θ, x and the output
    widens: bool  # half precision runs in float32
    heads: bool  # x may be a transposed view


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

    def bind(self, x: Tensor, batch_ndim: int) -> PlannedCall:
        """For the input `x` of this call, whose first `batch_ndim` axes are θ's. Neither side is empty."""
        structure, device = self.structure if type(self.structure) is Structure else self.found(), x.device
        chooser = structure._cache.entries.get((chooser_for, self.backend, device)) or cached(
            structure, chooser_for, self.backend, device
        )
        key = (x.shape, x.dtype, batch_ndim, self.dim, self.transpose, x.is_cpu or uses_tf32())
        bound = chooser.bound.get(key)
        if bound is None:
            shape, node = x.shape, x.dim() + self.dim
            sizes = Sizes(
                math.prod(shape[:batch_ndim]), math.prod(shape[batch_ndim:node]), math.prod(shape[node + 1 :])
            )
            plan, (n_out, n_in) = chooser.plan(sizes, x), structure.shape[:: -1 if self.transpose else 1]
            counts = (sizes.matrices * structure.n_params, math.prod(sizes) * n_in, math.prod(sizes) * n_out)
            heads = plan.takes_heads and (node, x.dim()) == (1, 3) and sizes.features >= 8
            widens = x.dtype in _HALF and not plan.takes_half
            if len(chooser.bound) >= _KEPT_SHAPES:
                chooser.bound.clear()
            bound = chooser.bound[key] = PlannedCall(
                shape, x.dtype, device, plan, sizes, tuple(self.output_shape(x)), counts, widens, heads
            )
        return bound


def _ready(tensor: Tensor, bound: PlannedCall, role: int) -> Tensor:
    """θ (role 0), the input (1) or data like the output (2), as a plan takes it.

    Kernels check no bounds, and a saved tensor's data can be replaced. So sizes are checked here again.
    """
    if (
        tensor.numel() != bound.counts[role]
        or tensor.dtype is not bound.dtype
        or tensor.device != bound.device
    ):
        raise RuntimeError(
            f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)} does not fit this product: its data was "
            "replaced after the forward pass. Run the forward pass again."
        )
    tensor = in_memory(tensor).float() if bound.widens else in_memory(tensor)
    if tensor.is_contiguous() or (role and bound.heads and tensor.transpose(0, 1).is_contiguous()):
        return tensor
    return tensor.contiguous()


def _prepared(plan: Plan, plans: dict[Plan, Plan]) -> Plan:
    """`plans` holds those that are prepared for this call's θ."""
    return plans.get(plan) or plans.setdefault(plan, plan.prepared())


def run_product(
    theta: Tensor, x: Tensor, call: Call, plans: dict[Plan, Plan] | None = None, for_backward: bool = False
) -> Tensor:
    """With `for_backward`, `plans` gets the prepared plan only if that has something worth keeping."""
    if not x.numel() or 0 in call.structure.shape:
        return x.new_zeros(call.output_shape(x))
    bound = call.bind(x, theta.dim() - 1)
    plan, x = bound.plan, _ready(x, bound, 1)
    if plans is not None and (not for_backward or (plan.keeps_values and not saved_tensors_are_hooked())):
        plan = _prepared(plan, plans)
    out = empty(bound.out_shape, x)
    plan.product(_ready(theta, bound, 0), x, out, bound.sizes, call.transpose, call.constants)
    return out.to(bound.dtype) if bound.widens else out


def run_outers(gs: Sequence[Tensor], xs: Sequence[Tensor], call: Call, batch_ndim: int) -> Tensor:
    """dθ, summed over pairs of one shape. `call` is not transposed."""
    shape = (*xs[0].shape[:batch_ndim], call.structure.n_params)
    if not (gs[0].numel() and xs[0].numel() and shape[-1]):
        return xs[0].new_zeros(shape)
    bound = call.bind(xs[0], batch_ndim)
    gs, xs = [_ready(g, bound, 2) for g in gs], [_ready(x, bound, 1) for x in xs]
    out = empty(shape, xs[0])
    if len(xs) == 1:
        bound.plan.outer(gs[0], xs[0], out, bound.sizes)
    else:
        bound.plan.outers([g.contiguous() for g in gs], [x.contiguous() for x in xs], out, bound.sizes)
    return out.to(bound.dtype) if bound.widens else out


def run_outer(g: Tensor, x: Tensor, call: Call, batch_ndim: int) -> Tensor:
    return run_outers([g], [x], call.but(False, call.constants), batch_ndim)


def run_backward(
    theta: Tensor, g: Tensor, x: Tensor, call: Call, plans: dict[Plan, Plan] | None = None
) -> tuple[Tensor, Tensor]:
    if not (g.numel() and x.numel() and theta.numel()):
        return theta.new_zeros(theta.shape), run_product(
            theta, g, call.but(not call.transpose, call.constants)
        )
    bound = call.bind(x, theta.dim() - 1)
    theta, g, x = _ready(theta, bound, 0), _ready(g, bound, 2), _ready(x, bound, 1)
    plan = _prepared(bound.plan, plans) if plans else bound.plan
    dtheta, dx = empty(theta.shape, x), empty(bound.shape, x)
    plan.backward(theta, g, x, dtheta, dx, bound.sizes, call.transpose, call.constants)
    return (dtheta.to(bound.dtype), dx.to(bound.dtype)) if bound.widens else (dtheta, dx)
