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
from .._util.modes import have_memory, in_memory, uses_tf32
from .._util.torch_private import Decisions, decided, with_decision
from ..pattern.structure import Structure
from .backends import chooser_for
from .plan import Contraction, Plan, Sizes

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
        self.dtype, self.device, self.batch_ndim = x.dtype, x.device, batch_ndim
        self.arguments = call.backend, call.dim, call.transpose, call.constants
        self.transpose, self.constants = call.transpose, call.constants
        self.tf32 = None if x.is_cpu else uses_tf32()
        self.sizes = Sizes(*map(math.prod, (shape[:batch_ndim], shape[batch_ndim:node], shape[node + 1 :])))
        self.theta_shape = (*shape[:batch_ndim], structure.n_params)
        self.shapes = tuple(shape), tuple(call.output_shape(x))  # x's and y's
        self.counts = math.prod(self.sizes) * structure.shape[not call.transpose], math.prod(self.shapes[1])
        self.plan: Plan = _NOTHING
        if all(self.counts):
            self.plan = cached(structure, chooser_for, call.backend, x.device).plan(self.sizes, x)
        self.widens = x.dtype in _HALF and not self.plan.takes_half
        self.takes_heads = self.plan.takes_heads and (node, x.dim()) == (1, 3) and self.sizes.features >= 8
        self.steps: dict[tuple[bool, bool, bool], Decisions[Step]] = {}

    def check(self, tensor: Tensor, count: int) -> None:
        """Kernels check no bounds, and a saved tensor's data can be replaced. So sizes are checked here again."""
        if tensor.numel() != count or tensor.dtype is not self.dtype or tensor.device != self.device:
            raise RuntimeError(
                f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)} does not fit this product: its data was "
                "replaced after the forward pass. Run the forward pass again."
            )

    def step(self, is_back: bool, theta: Any, source: Tensor, other: Any) -> Step:
        """The step for tensors of this form. It is kept from the second use on.

        `source` is x, or if `is_back` y's gradient. `other` is the other of the two. Either it or θ may be `None`.
        """
        step = self.known_step(is_back, theta, source, other)
        if step is None:
            step, kind = Step(self, is_back, theta, source, other), (is_back, theta is None, other is None)
            given, known = [t for t in (theta, source, other) if t is not None], self.steps.get(kind)
            self.steps[kind] = () if known is None else with_decision(known, step, *given)
        return step

    def known_step(self, is_back: bool, theta: Any, source: Tensor, other: Any) -> Step | None:
        """If there is one, the tensors run plainly."""
        if not (known := self.steps.get((is_back, theta is None, other is None))):
            return None
        if other is None:
            return decided(known, theta, source)
        return decided(known, source, other) if theta is None else decided(known, theta, source, other)

    def outers(self, gs: Sequence[Tensor], xs: Sequence[Tensor]) -> Tensor:
        """dθ, summed over pairs of one shape. The call is not transposed."""
        if len(xs) == 1 or not math.prod(self.theta_shape):
            return self.step(False, None, xs[0], gs[0]).run(self.plan, None, xs[0], gs[0])[0]
        for data, count in zip((xs, gs), self.counts, strict=True):
            for tensor in data:
                self.check(tensor, count)
        gs, xs = ([_converted(tensor, self.widens, False) for tensor in data] for data in (gs, xs))
        out = empty(self.theta_shape, xs[0])
        self.plan.outers(gs, xs, out, self.sizes)
        return out.to(self.dtype)


class Step:
    """One contraction of a planned call, for tensors of one form. It leaves nothing to check or to choose."""

    def __init__(self, planned: PlannedCall, is_back: bool, theta: Any, source: Tensor, other: Any) -> None:
        sizes, plan, n_values = planned.sizes, planned.plan, math.prod(planned.theta_shape)
        self.dtype, self.widens, self.converts = planned.dtype, planned.widens, planned.widens
        strides: list[Any] = [None, None, None]
        counts = n_values, planned.counts[is_back], planned.counts[not is_back]
        for k, tensor in enumerate((theta, source, other)):
            if tensor is not None:
                planned.check(tensor, counts[k])
                is_ready = tensor.is_contiguous()
                if not is_ready and k and planned.takes_heads and tensor.transpose(0, 1).is_contiguous():
                    is_ready, strides[k] = True, tensor.stride()[:2]
                self.converts |= not is_ready or tensor.is_neg()
        self.strides, self.dots = strides, other is not None and n_values > 0
        self.contraction = Contraction(
            sizes,
            torch.float32 if self.widens else self.dtype,
            theta is not None,
            self.dots,
            planned.transpose != is_back,
            planned.constants,
            (strides[1], strides[2] if self.dots else None),
        )
        self.plan = plan
        self.bound = plan.bind(self.contraction) if theta is not None or self.dots else _do_nothing
        self.out_shape, self.theta_shape = planned.shapes[not is_back], planned.theta_shape
        self.new_out = placeholder if plan.delivers and sizes.matrices == sizes.features == 1 else empty

    def run(self, plan: Plan, theta: Any, source: Any, other: Any) -> tuple[Any, Any]:
        """dθ if `other` is given, and the product if θ is. `plan` is the call's, or a copy prepared for this θ."""
        if self.converts or not have_memory(theta, source, other):
            theta, source, other = (
                None if tensor is None else _converted(tensor, self.widens, strides is not None)
                for tensor, strides in zip((theta, source, other), self.strides, strict=True)
            )
        out = None if theta is None else self.new_out(self.out_shape, source)
        dtheta = None if other is None else empty(self.theta_shape, source)
        bound = self.bound if plan is self.plan else plan.bind(self.contraction)
        if self.dots:
            bound(theta, source, out, other, dtheta)
        else:
            bound(theta, source, out, None, None)
        if self.widens:
            return None if dtheta is None else dtheta.to(self.dtype), None if out is None else out.to(
                self.dtype
            )
        return dtheta, out


def _converted(tensor: Tensor, widens: bool, keeps_strides: bool) -> Tensor:
    """A copy of a tensor without gaps has its strides."""
    tensor = in_memory(tensor).float() if widens else in_memory(tensor)
    return tensor if keeps_strides else tensor.contiguous()


def _do_nothing(*_: Any) -> None:
    """For the gradient of a θ without elements."""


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
    return planned.step(False, theta, x, None).run(planned.plan, theta, x, None)[1]


def run_outer(g: Tensor, x: Tensor, call: Call, batch_ndim: int) -> Tensor:
    return call.but(False, True).planned(x, batch_ndim).outers([g], [x])


def run_backward(theta: Tensor, g: Tensor, x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    planned = call.planned(x, theta.dim() - 1)
    return planned.step(True, theta, g, x).run(planned.plan, theta, g, x)
