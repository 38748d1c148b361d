"""Derivative and batching rules, written once for all backends.

The derivative of each contraction is the other two, so the rules call them again and
hold to any order. Where a tangent stands in θ's place, the constant terms are left out.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from .._util.modes import are_plain, outside_graphs
from .._util.torch_private import (
    base,
    forward_mode_on,
    is_grads_batched,
    only_reverse_mode,
    runs_plainly,
    saved_tensors_are_hooked,
)
from ..pattern.structure import Structure
from . import calls, ops
from .calls import Call, Key, PlannedCall, Step

Grads = tuple[Tensor | None, Tensor | None]


def apply_product(theta: Tensor, x: Tensor, call: Call) -> Tensor:
    """W·x or Wᵀ·x. Each wrapper costs microseconds, so a call goes through only those that it needs."""
    if runs_plainly(theta, x):
        planned = call.planned(x, theta.dim() - 1)
        return eager_product(theta, x, call.structure, planned, planned.step(False, theta, x, None))
    if is_grads_batched(theta) or is_grads_batched(x):
        return ops.product_op(theta, x, *call.numbers())
    return _writable(_Product.apply(theta, x, call))


def eager_product(
    theta: Tensor, x: Tensor, structure: Structure | Key, planned: PlannedCall, step: Step
) -> Tensor:
    """`apply_product`, for tensors that run plainly and have the form of `step`."""
    if (theta.requires_grad or x.requires_grad) and torch.is_grad_enabled():
        return _apply_eager(theta, x, [structure, planned, step])
    return step.run(planned.plan, theta, x, None)[1]


def apply_outer(g: Tensor, x: Tensor, call: Call, batch_ndim: int) -> Tensor:
    """dθ, with g on W's rows and x on its columns. The first `batch_ndim` axes are kept."""
    if runs_plainly(g, x):
        if torch.is_grad_enabled() and (g.requires_grad or x.requires_grad):
            return _apply_eager_outer(g, x, call, batch_ndim)
        return calls.run_outer(g, x, call, batch_ndim)
    if is_grads_batched(g) or is_grads_batched(x):
        return ops.outer_op(g, x, batch_ndim, *call.numbers())
    return _writable(_Outer.apply(g, x, call, batch_ndim))


def _writable(result: Tensor) -> Tensor:
    """A subclass wraps a result as a view. Autograd forbids changing one that a `Function` returned."""
    return result if type(result) is Tensor or base(result) is result else result.clone()


def save_factors(ctx: Any, a: Tensor, b: Tensor, call: Call, batch_ndim: int) -> None:
    """Each factor is needed only for the other's gradient."""
    ctx.call, ctx.batch_ndim = call, batch_ndim
    needs = ctx.needs_input_grad
    ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None)


def product_grads(ctx: Any, g: Tensor) -> Grads:
    theta, x = ctx.saved_tensors
    return _product_grads(ctx.call, ctx.batch_ndim, theta, g, x)


def _product_grads(call: Call, batch_ndim: int, theta: Any, g: Tensor, x: Any) -> Grads:
    if theta is not None and x is not None and not torch.is_grad_enabled() and only_reverse_mode():
        if are_plain(theta, g, x):
            return calls.run_backward(theta, g, x, call)
        if not is_grads_batched(g):
            return ops.backward_op(theta, g, x, *call.numbers())
    on_rows, on_cols = (x, g) if call.transpose else (g, x)
    dtheta = None if x is None else apply_outer(on_rows, on_cols, call, batch_ndim)
    dx = None if theta is None else apply_product(theta, g, call.but(not call.transpose, call.constants))
    return dtheta, dx


def _outer_grads(ctx: Any, h: Tensor) -> Grads:
    (g, x), call = ctx.saved_tensors, ctx.call
    dg = None if x is None else apply_product(h, x, call.but(False, False))
    if g is x and isinstance(call.structure, Structure) and call.structure.terms.is_symmetric:
        return dg, dg
    return dg, None if g is None else apply_product(h, g, call.but(True, False))


def _tangent(ctx: Any, da: Tensor | None, db: Tensor | None, along_a: Any, along_b: Any) -> Tensor:
    """The product rule.

    PyTorch turns forward mode off around a `jvp` rule, which hides the rule from an outer forward level:
    `jacfwd(jacfwd(f))` would lose terms. So it is turned on again, for factors without this level's tangent.
    """
    with forward_mode_on():
        a, b = (forward_ad.unpack_dual(factor).primal for factor in ctx.saved_tensors)
        if da is None or db is None:
            return along_b(a, db) if da is None else along_a(da, b)
        return along_a(da, b) + along_b(a, db)


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


class _EagerProduct(Function):
    """Without `setup_context`, which `torch.func` needs and which makes `apply` several times slower."""

    @staticmethod
    def forward(ctx: Any, theta: Tensor, x: Tensor, kept: list[Any]) -> Tensor:
        """`kept` has the structure, the planned call and the step, whose place the plan then takes."""
        (_, planned, step), (for_theta, for_x, _) = kept, ctx.needs_input_grad
        plan = planned.plan
        if plan.keeps_values and for_theta and for_x and not saved_tensors_are_hooked():
            plan = plan.prepared(for_many=False)
        ctx.save_for_backward(theta if for_x else None, x if for_theta else None)
        ctx.kept, kept[2] = kept, plan
        return step.run(plan, theta, x, None)[1]

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g: Tensor) -> Any:
        (theta, x), kept = ctx.saved_tensors, ctx.kept
        structure, planned, plan = kept
        kept[2] = planned.plan  # a prepared plan's values go with the first pass
        is_back = theta is not None or planned.transpose  # dθ alone runs from W's columns to its rows
        source, other = (g, x) if is_back else (x, g)
        if not torch.is_grad_enabled():
            found: Any = planned.known(is_back, theta, source, other)
            if not found and runs_plainly(*[t for t in (theta, g, x) if t is not None]):
                found = planned.decide(is_back, theta, source, other)
            if found:
                return *found[1].run(plan, theta, source, other), None
        return *_product_grads(Call(structure, *planned.arguments), planned.batch_ndim, theta, g, x), None


class _EagerOuter(Function):
    @staticmethod
    def forward(ctx: Any, g: Tensor, x: Tensor, call: Call, batch_ndim: int) -> Tensor:
        save_factors(ctx, g, x, call, batch_ndim)
        return calls.run_outer(g, x, call, batch_ndim)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, h: Tensor) -> Any:
        return *_outer_grads(ctx, h), None, None


# `Function.apply` only adds what `torch.func` needs, which does not come this way.
_apply_eager = super(Function, _EagerProduct).apply
_apply_eager_outer = super(Function, _EagerOuter).apply


class _Product(Function):
    @staticmethod
    def forward(theta: Tensor, x: Tensor, call: Call) -> Tensor:
        return (
            calls.run_product(theta, x, call)
            if are_plain(theta, x)
            else ops.product_op(theta, x, *call.numbers())
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        theta, x, call = inputs
        save_factors(ctx, theta, x, call, theta.ndim - 1)
        ctx.save_for_forward(theta, x)
        ctx.set_materialize_grads(False)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g: Tensor | None) -> Any:
        return *((None, None) if g is None else product_grads(ctx, g)), None

    @staticmethod
    def jvp(ctx: Any, dtheta: Tensor | None, dx: Tensor | None, _: None) -> Tensor:
        call, linear = ctx.call, ctx.call.but(ctx.call.transpose, False)
        return _tangent(
            ctx, dtheta, dx, lambda t, x: apply_product(t, x, linear), lambda t, x: apply_product(t, x, call)
        )

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], theta: Tensor, x: Tensor, call: Call) -> tuple[Tensor, int]:
        if in_dims[0] is None:  # one θ for all: the mapped axis joins x's batch
            return apply_product(theta, x.movedim(in_dims[1], theta.ndim - 1), call), theta.ndim - 1
        return apply_product(
            theta.movedim(in_dims[0], 0), batch_first(x, in_dims[1], info.batch_size), call
        ), 0


class _Outer(Function):
    @staticmethod
    def forward(g: Tensor, x: Tensor, call: Call, batch_ndim: int) -> Tensor:
        if are_plain(g, x):
            return calls.run_outer(g, x, call, batch_ndim)
        return ops.outer_op(g, x, batch_ndim, *call.numbers())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        save_factors(ctx, *inputs)
        ctx.save_for_forward(*inputs[:2])
        ctx.set_materialize_grads(False)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, h: Tensor | None) -> Any:
        return *((None, None) if h is None else _outer_grads(ctx, h)), None, None

    @staticmethod
    def jvp(ctx: Any, dg: Tensor | None, dx: Tensor | None, *_: None) -> Tensor:
        def along(g: Tensor, x: Tensor) -> Tensor:
            return apply_outer(g, x, ctx.call, ctx.batch_ndim)

        return _tangent(ctx, dg, dx, along, along)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[Any, ...], g: Tensor, x: Tensor, call: Call, batch_ndim: int
    ) -> tuple[Tensor, int]:
        g, x = batch_first(g, in_dims[0], info.batch_size), batch_first(x, in_dims[1], info.batch_size)
        return apply_outer(g, x, call, batch_ndim + 1), 0


# The operators get the reverse rules too: `is_grads_batched` and traced graphs call them without a Function.
torch.library.register_autograd(
    "structmat::product",
    lambda ctx, g: (*product_grads(ctx, g), *[None] * 9),
    setup_context=lambda ctx, inputs, output: save_factors(
        ctx, inputs[0], inputs[1], Call.of(*inputs[2:]), inputs[0].ndim - 1
    ),
    lib=ops.library,
)
torch.library.register_autograd(
    "structmat::outer",
    lambda ctx, h: (*_outer_grads(ctx, h), *[None] * 10),
    setup_context=lambda ctx, inputs, output: save_factors(
        ctx, inputs[0], inputs[1], Call.of(*inputs[3:]), inputs[2]
    ),
    lib=ops.library,
)
