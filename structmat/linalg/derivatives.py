"""The solve primitive, S·b, and its one rule, dS = −S·dW·S, which calls it again and so holds to any order.

S and the shapes are as in `Inverse`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from .._util.modes import outside_graphs
from .._util.torch_private import backward_pass_id, forward_mode_on, only_reverse_mode, will_run
from ..kernels.derivatives import batch_first
from ..kernels.prepared import WAITING
from .columns import Columns
from .inverse import Inverse


class Task(NamedTuple):
    """x = S·(x + offset), `steps` times from x = b. With `columns`, b and the last x are as the caller has them."""

    inverse: Inverse
    fixed: Tensor | None
    transpose: bool
    strict: bool
    steps: int = 1
    guess: Tensor | None = None
    columns: Columns | None = None


def solve(
    inverse: Inverse, theta: Tensor, fixed: Tensor | None, b: Tensor, transpose: bool = False
) -> Tensor:
    """For derivative rules. It passes NaN in b on, as loss scaling expects."""
    return run(theta, b, None, Task(inverse, fixed, transpose, False))


def run(theta: Tensor, b: Tensor, offset: Tensor | None, task: Task) -> Tensor:
    if not only_reverse_mode():
        return _steps(lambda *inputs: _Solve.apply(*inputs, task.inverse), theta, b, offset, task, False)[0]
    if torch.is_grad_enabled() and (
        theta.requires_grad or b.requires_grad or (offset is not None and offset.requires_grad)
    ):
        return _apply_eager(theta, b, offset, task)[0]
    return _steps(task.inverse.apply, theta, b, offset, task, False)[0]


def _steps(
    apply: Any, theta: Tensor, b: Tensor, offset: Tensor | None, task: Task, keep: bool
) -> list[Tensor]:
    """The result, and then each step's x if it should `keep` them."""
    _, fixed, transpose, strict, steps, guess, columns = task
    x, states = b if columns is None else columns.gather(b), []
    for _ in range(steps):
        x = apply(theta, fixed, x if offset is None else x + offset, guess, transpose, strict)
        if keep:
            states.append(x)
    return [x if columns is None else columns.restore(x), *states]


def _factors(adjoint: Tensor, x: Tensor, transpose: bool) -> tuple[Tensor, Tensor]:
    """W's gradient is the outer product of these."""
    return (x, -adjoint) if transpose else (-adjoint, x)


def all_first(info: Any, in_dims: tuple[Any, ...], *tensors: Tensor | None) -> list[Any]:
    pairs = zip(tensors, in_dims, strict=False)
    return [None if t is None else batch_first(t, dim, info.batch_size) for t, dim in pairs]


def primals(ctx: Any) -> list[Any]:
    """A `jvp` rule runs with forward mode on again, so that an outer level sees it, on these values."""
    return [
        forward_ad.unpack_dual(t).primal if t is not None and t.is_floating_point() else t
        for t in ctx.saved_tensors
    ]


class _Solve(Function):
    """One step, for `torch.func` and forward mode. It takes the arguments of `Inverse.apply`, then the inverse."""

    @staticmethod
    @outside_graphs
    def forward(*inputs: Any) -> Tensor:
        return inputs[-1].apply(*inputs[:-1]).detach()  # not a view, which could not be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        theta, fixed, _, _, ctx.transpose, _, ctx.inverse = inputs
        ctx.save_for_backward(theta, fixed, output if ctx.needs_input_grad[0] else None)
        ctx.save_for_forward(theta, fixed, output)
        ctx.set_materialize_grads(False)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g: Tensor | None) -> Any:
        if g is None:
            return (None,) * 7
        theta, fixed, x = ctx.saved_tensors
        adjoint = solve(ctx.inverse, theta, fixed, g, not ctx.transpose)
        dtheta = None if x is None else ctx.inverse.outer(*_factors(adjoint, x, ctx.transpose))
        return dtheta, None, adjoint, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, dtheta: Tensor | None, _: None, db: Tensor | None, *rest: None) -> Tensor:
        with forward_mode_on():
            theta, fixed, x = primals(ctx)
            change = torch.zeros_like(x) if db is None else db
            if dtheta is not None:
                change = change - ctx.inverse.product(dtheta, x, ctx.transpose)
            return solve(ctx.inverse, theta, fixed, change, ctx.transpose)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        theta, fixed, b, guess, *rest = inputs
        if in_dims[0] is not None or in_dims[1] is not None:
            return _Solve.apply(*all_first(info, in_dims, theta, fixed, b, guess), *rest), 0
        # One matrix for all: the mapped axis joins the right-hand sides.
        b, guess = all_first(info, in_dims[2:], b, guess)
        columns = [None if t is None else t.movedim(0, -1).flatten(-2) for t in (b, guess)]
        x = _Solve.apply(theta, fixed, *columns, *rest)
        return x.unflatten(-1, (b.shape[-1], info.batch_size)), x.ndim


class _EagerSolve(Function):
    """All steps as one node, without the `setup_context` of `torch.func`, which costs as much as a small solve.

    The steps' x are outputs too, so that the backward pass can itself be differentiated. Where θ comes from a
    node that collects its gradient, one contraction there serves a whole loop of solves.
    """

    @staticmethod
    def forward(ctx: Any, theta: Tensor, b: Tensor, offset: Tensor | None, task: Task) -> Any:
        result, *states = _steps(task.inverse.apply, theta, b, offset, task, ctx.needs_input_grad[0])
        ctx.task, ctx.collector = task, theta.grad_fn
        ctx.save_for_backward(theta, *states)
        ctx.set_materialize_grads(False)
        return result.detach(), *states

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g: Tensor | None, *g_states: Tensor | None) -> Any:
        (theta, *states), (inverse, fixed, transpose, _, steps, _, columns) = ctx.saved_tensors, ctx.task
        adjoint, collector = g if g is None or columns is None else columns.gather(g), ctx.collector
        # Whether no derivative of this pass will be taken.
        is_last = not torch.is_grad_enabled() and only_reverse_mode()
        dtheta = doffset = None
        for step in range(steps - 1, -1, -1):
            if states and g_states[step] is not None:
                adjoint = _sum(adjoint, g_states[step])
            if adjoint is None:
                continue
            if is_last:
                adjoint = inverse.apply(theta, fixed, adjoint, None, not transpose, False)
            else:
                adjoint = solve(inverse, theta, fixed, adjoint, not transpose)
            if ctx.needs_input_grad[2]:
                doffset = _sum(doffset, adjoint)
            if not states:
                continue
            on_rows, x = _factors(adjoint, states[step], transpose)
            if not (is_last and hasattr(collector, "deferred")):
                dtheta = _sum(dtheta, inverse.outer(on_rows, x))
            elif will_run(collector):
                collector.deferred[backward_pass_id()].add(
                    inverse.call, 1, on_rows, inverse.at_columns(x), WAITING
                )
        db = adjoint if adjoint is None or columns is None else columns.restore(adjoint)
        return dtheta, db, doffset, None


# `Function.apply` only adds what `torch.func` needs, which does not come this way.
_apply_eager = super(Function, _EagerSolve).apply


def _sum(a: Tensor | None, b: Any) -> Tensor:
    return b if a is None else a + b
