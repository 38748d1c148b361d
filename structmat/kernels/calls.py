"""One call into a backend, on tensors that have memory: sizes, outputs, and conversion of half types."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._util import registry
from .._util.cache import cached
from .._util.memory import empty, placeholder
from .._util.modes import have_memory, in_memory, uses_tf32
from .._util.torch_private import FormTest, decided, form_test
from ..pattern.structure import Structure
from .backends import chooser_for
from .plan import Contraction, Plan, Sizes

_HALF = (torch.float16, torch.bfloat16)
_KEPT_SHAPES = 64
KEPT_FORMS = 8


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
        shape, node = tuple(x.shape), x.dim() + call.dim
        self.dtype, self.device, self.batch_ndim = x.dtype, x.device, batch_ndim
        self.arguments = call.backend, call.dim, call.transpose, call.constants
        self.transpose, self.constants = call.transpose, call.constants
        self.tf32 = None if x.is_cpu else uses_tf32()
        self.sizes = Sizes(*map(math.prod, (shape[:batch_ndim], shape[batch_ndim:node], shape[node + 1 :])))
        self.theta_shape = (*shape[:batch_ndim], structure.n_params)
        self.n_values = self.sizes.matrices * structure.n_params
        self.shapes = shape, tuple(call.output_shape(x))  # x's and y's
        self.counts = math.prod(self.sizes) * structure.shape[not call.transpose], math.prod(self.shapes[1])
        self.plan: Plan = _NOTHING
        if all(self.counts):
            self.plan = cached(structure, chooser_for, call.backend, self.device).plan(self.sizes, x)
        self.widens = x.dtype in _HALF and not self.plan.takes_half
        self.takes_heads = self.plan.takes_heads and (node, x.dim()) == (1, 3) and self.sizes.features >= 8
        self.steps: dict[tuple[Any, ...], Step] = {}
        #: For each kind of step, the latest forms of its tensors.
        self.forms: dict[tuple[bool, ...], tuple[tuple[FormTest, Step], ...]] = {}

    def check(self, tensor: Tensor, count: int) -> None:
        """Kernels check no bounds, and a saved tensor's data can be replaced. So sizes are checked here again."""
        if tensor.numel() != count or tensor.dtype is not self.dtype or tensor.device != self.device:
            raise RuntimeError(
                f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)} does not fit this product: its data was "
                "replaced after the forward pass. Run the forward pass again."
            )

    def step(self, is_back: bool, theta: Any, source: Tensor, other: Any) -> Step:
        """`source` is x, or if `is_back` y's gradient. `other` is the other of the two. It or θ may be `None`."""
        return (self.known(is_back, theta, source, other) or self.decide(is_back, theta, source, other))[1]

    def known(self, is_back: bool, theta: Any, source: Tensor, other: Any) -> tuple[FormTest, Step] | None:
        """What `decide` gave for tensors of this form. If there is anything, they run plainly."""
        forms = self.forms.get((is_back, theta is None, other is None, other is source))
        return decided(forms, *_distinct(theta, source, other)) if forms else None

    def decide(self, is_back: bool, theta: Any, source: Tensor, other: Any) -> tuple[FormTest | None, Step]:
        """Check the tensors and find their step. From its second use on, their form gets a test, and is kept."""
        converts = self.widens
        strides: list[Any] = [None, None, None]
        counts = self.n_values, self.counts[is_back], self.counts[not is_back]
        for k, tensor in enumerate((theta, source, other)):
            if tensor is not None:
                self.check(tensor, counts[k])
                is_ready = tensor.is_contiguous()
                if not is_ready and k and self.takes_heads and tensor.transpose(0, 1).is_contiguous():
                    is_ready, strides[k] = True, tensor.stride()[:2]
                converts = converts or not is_ready or tensor.is_neg()
        key = (is_back, theta is not None, other is not None, converts, tuple(strides))
        if (step := self.steps.get(key)) is None:
            return None, self.steps.setdefault(key, Step(self, *key))
        if test := form_test(*_distinct(theta, source, other)):
            kind = (is_back, theta is None, other is None, other is source)
            self.forms[kind] = ((test, step), *self.forms.get(kind, ()))[:KEPT_FORMS]
        return test, step

    def outers(self, gs: Sequence[Tensor], xs: Sequence[Tensor]) -> Tensor:
        """dθ, summed over pairs of one shape. The call is not transposed."""
        if len(xs) == 1 or not self.n_values:
            return self.step(False, None, xs[0], gs[0]).run(self.plan, None, xs[0], gs[0])[0]
        for data, count in zip((xs, gs), self.counts, strict=True):
            for tensor in data:
                self.check(tensor, count)
        gs, xs = ([_converted(tensor, self.widens, False) for tensor in data] for data in (gs, xs))
        out = empty(self.theta_shape, xs[0])
        self.plan.outers(gs, xs, out, self.sizes)
        return out.to(self.dtype)


def _distinct(theta: Any, source: Tensor, other: Any) -> tuple[Tensor, ...]:
    data = (source,) if other is None or other is source else (source, other)
    return data if theta is None else (theta, *data)


class Step:
    """One contraction of a planned call, for tensors that lie in one way. It has nothing left to check or choose.

    `strides` has those that θ, the source and the other data keep, and `None` for each that is to be contiguous.
    """

    def __init__(
        self,
        planned: PlannedCall,
        is_back: bool,
        multiplies: bool,
        dots: bool,
        converts: bool,
        strides: tuple[Any, ...],
    ) -> None:
        sizes, plan = planned.sizes, planned.plan
        self.dtype, self.widens, self.converts, self.strides = (
            planned.dtype,
            planned.widens,
            converts,
            strides,
        )
        self.plan, self.dots = plan, dots and planned.n_values > 0
        self.contraction = Contraction(
            sizes,
            torch.float32 if self.widens else self.dtype,
            multiplies,
            self.dots,
            planned.transpose != is_back,
            planned.constants,
            (strides[1], strides[2] if self.dots else None),
        )
        self.bound = plan.bind(self.contraction) if multiplies or self.dots else _do_nothing
        self.out_shape, self.theta_shape = planned.shapes[not is_back], planned.theta_shape
        self.new_out = placeholder if plan.delivers and sizes.matrices == sizes.features == 1 else empty

    def on(self, plan: Plan) -> Step:
        """This step, bound to a copy of its plan that is prepared for one θ."""
        step = copy.copy(self)
        step.plan, step.bound = plan, plan.bind(self.contraction)
        return step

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
            dtheta, out = (None if result is None else result.to(self.dtype) for result in (dtheta, out))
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
