"""One θ for many products: its values are laid out once, and its gradient is gathered once.

A product's backward pass gives only dx, and leaves its g and x behind. A node between θ and all the products
runs after the last of them, and takes one contraction over all that they left.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._util.cache import cached
from .._util.modes import outside_graphs, under_autocast, uses_tf32
from .._util.torch_private import FormTest, backward_pass_id, decided, form_test, runs_plainly, will_run
from ..pattern.structure import Structure
from . import dispatch
from .calls import KEPT_FORMS, Call, PlannedCall, Step
from .choice import SMALL
from .derivatives import product_grads, save_factors
from .plan import Plan
from .sums import RowSums

# What waits is contracted once it is this many times as large as θ, or has this many elements if that is more.
_WAITING_PER_PARAM, WAITING = 8, 1 << 22
# The most entries for which torch's own matmul wins: with few vectors, which a plan multiplies faster, and with many.
_SMALL_MATRIX, _FEW_VECTORS = (1 << 17, 1 << 19), 64


class DeferredGradient:
    """The gradient that one backward pass has yet to give to θ."""

    def __init__(self) -> None:
        self.waiting: dict[tuple[Any, ...], list[tuple[Tensor, Tensor]]] = {}
        self.elements = 0
        self.total: Tensor | None = None

    def add(self, call: Call, batch_ndim: int, on_rows: Tensor, on_cols: Tensor, limit: int) -> None:
        key = (call.structure, call.backend, call.dim, batch_ndim, on_cols.shape)
        self.waiting.setdefault(key, []).append((on_rows, on_cols))
        self.elements += on_rows.numel() + on_cols.numel()
        if self.elements > limit:
            self.settle()

    def settle(self) -> Tensor | None:
        while self.waiting:
            (structure, backend, dim, batch_ndim, _), pairs = self.waiting.popitem()
            gs, xs = zip(*pairs, strict=True)
            part = (
                Call(structure, backend, dim, False, True).planned(xs[0], batch_ndim).outers(gs, xs).view(-1)
            )
            self.total = part if self.total is None else self.total.add_(part)
        self.elements = 0
        return self.total


class GatherGradient(Function):
    """The identity on θ, whose backward pass adds what the nodes after it have left in its `deferred`."""

    @staticmethod
    def forward(ctx: Any, theta: Tensor) -> Tensor:
        ctx.deferred, ctx.shape = defaultdict(DeferredGradient), theta.shape  # by backward pass
        ctx.set_materialize_grads(False)
        return theta.detach()

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, given: Tensor | None) -> Tensor | None:
        total = ctx.deferred.pop(backward_pass_id(), DeferredGradient()).settle()
        if total is None:
            return given
        return total.view(ctx.shape) if given is None else given + total.view(ctx.shape)


class _Steps(dict[Step, Step]):
    """For each step, the same on a plan that is prepared for one θ."""

    def __init__(self) -> None:
        self.plans: dict[Plan, Plan] = {}

    def __missing__(self, step: Step) -> Step:
        plan = self.plans.get(step.plan) or self.plans.setdefault(
            step.plan, step.plan.prepared(for_many=True)
        )
        return self.setdefault(step, step.on(plan))


class _Way(NamedTuple):
    """How θ multiplies node data of one form."""

    call: Call
    planned: PlannedCall
    forward: Step
    steps: _Steps


def _product(theta: Tensor, way: _Way, x: Tensor) -> Tensor:
    if (theta.requires_grad or x.requires_grad) and torch.is_grad_enabled():
        return _apply_product(theta, x, way)
    return way.forward.run(way.forward.plan, theta, x, None)[1]


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, theta: Tensor, x: Tensor, way: _Way) -> Tensor:
        save_factors(ctx, theta, x, way.call, way.planned.batch_ndim)
        ctx.way, ctx.collector = way, theta.grad_fn
        return way.forward.run(way.forward.plan, theta, x, None)[1]

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g: Tensor) -> Any:
        if torch.is_grad_enabled() or not runs_plainly(g):
            return *product_grads(ctx, g), None
        (theta, x), (call, planned, _, steps) = ctx.saved_tensors, ctx.way
        x = x if x is not None and will_run(ctx.collector) else None
        # θ's gradient waits, unless θ is smaller than what would wait for it.
        if x is not None and (theta is None or sum(planned.counts) <= planned.n_values):
            pair = (x.detach(), g) if call.transpose else (g, x.detach())
            limit = max(WAITING, _WAITING_PER_PARAM * planned.n_values)
            ctx.collector.deferred[backward_pass_id()].add(call, planned.batch_ndim, *pair, limit)
            x = None
        if theta is None:
            return None, None, None
        step = steps[planned.step(True, theta, g, x)]
        return *step.run(step.plan, theta, g, x), None


_apply_product = super(Function, _Product).apply  # as `derivatives._apply_eager`


def _as_column(s: Structure) -> Structure:
    """The matrix, row-major, as one column."""
    terms = s.terms.listed().flattened(0, s.shape[1])
    return Structure((math.prod(s.shape), 1), s.n_params, replace(terms, cols=0 * terms.cols))


def _is_small_and_full(structure: Structure, are_many: bool) -> bool:
    """Then a product is so quick that torch's own matmul, with less Python around it, wins."""
    return SMALL // 4 <= math.prod(structure.shape) <= min(_SMALL_MATRIX[are_many], 3 * structure.n_terms)


class Prepared:
    """Products with one θ. Its holder must see to it that θ does not change."""

    def __init__(self, theta: Tensor) -> None:
        self.theta = theta
        #: θ with its prepared steps, or W itself with its transpose.
        self.forms: dict[tuple[Any, ...], tuple[Tensor, Any]] = {}
        #: For each call, the latest forms of its tensors, each with the product as a function of x.
        self.known: dict[tuple[Any, ...], tuple[tuple[FormTest, Callable[[Tensor], Tensor]], ...]] = {}

    def product(
        self,
        structure: Structure,
        backend: str,
        theta: Tensor,
        x: Tensor,
        dim: int,
        transpose: bool,
        check: dispatch.Check | None = None,
    ) -> Tensor:
        """As `kernels.product`. `theta` is this θ, perhaps with other axes of size 1 or after autocast."""
        key = structure, backend, dim, transpose, check, self.theta.requires_grad, x.is_cpu or uses_tf32()
        if found := decided(self.known.get(key, ()), theta, x):
            return found[1](x)
        if check is not None:
            backend, theta, x = check(structure, backend, theta, x, dim, transpose)
        if x.is_complex() or not runs_plainly(theta, x) or not (x.numel() and all(structure.shape)):
            return dispatch.product(structure, backend, theta, x, dim, transpose)
        run = self._decide(structure, backend, theta, x, dim, transpose)
        if not under_autocast(x) and (test := form_test(theta, x)):  # only autocast makes `check` change them
            self.known[key] = ((test, run), *self.known.get(key, ()))[:KEPT_FORMS]
        return run(x)

    def _decide(
        self, structure: Structure, backend: str, theta: Tensor, x: Tensor, dim: int, transpose: bool
    ) -> Callable[[Tensor], Tensor]:
        if structure.mirror is not None:
            structure, transpose = structure.mirror, not transpose
        as_matrix = (
            backend == "numba"
            and theta.dim() == 1
            and theta.itemsize >= 4
            and cached(structure, _is_small_and_full, x.numel() > _FEW_VECTORS * x.shape[dim])
        )
        key = (
            structure,
            as_matrix,
            theta.shape,
            theta.dtype,
            self.theta.requires_grad,
            torch.is_inference_mode_enabled(),
        )
        form = self.forms.get(key) or self.forms.setdefault(
            key, self._form(structure, backend, theta, as_matrix)
        )
        if isinstance(form[1], Tensor):
            return partial(torch.matmul, other=form[not transpose]) if dim == -1 else form[transpose].matmul
        theta, steps = form
        call = Call(structure, backend, dim, transpose, True)
        planned = call.planned(x, theta.dim() - 1)
        return partial(
            _product, theta, _Way(call, planned, steps[planned.step(False, theta, x, None)], steps)
        )

    @torch.enable_grad()
    def _form(self, structure: Structure, backend: str, like: Tensor, as_matrix: bool) -> tuple[Tensor, Any]:
        theta = self.theta.to(like.dtype).reshape(like.shape).contiguous()
        if as_matrix:
            matrix = RowSums.apply(cached(structure, _as_column), theta, backend).view(structure.shape)
            return matrix, matrix.T
        return GatherGradient.apply(theta), _Steps()
