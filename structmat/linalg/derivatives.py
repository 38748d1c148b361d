"""The solve primitive, with derivative and batching rules that call it again.

θ is `(..., n_params)`, `fixed` is `(..., n)` and b is `(..., n, k)`, all with the same leading axes.
The primitive is S·b, where S inverts W on the free nodes and is zero elsewhere. So dS = −S·dW·S.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.linalg import LinAlgError

from .._util.modes import outside_graphs
from .._util.torch_private import forward_mode_on, only_reverse_mode
from ..kernels.derivatives import batch_first
from .arguments import Columns
from .system import System
from .tracing import all_finite, readable, require_finite


def solve(system: System, theta: Tensor, fixed: Tensor | None, b: Tensor, transpose: bool = False) -> Tensor:
    """For derivative rules. It passes NaN in b on, as loss scaling expects."""
    return solve_steps(theta, b, None, Steps(system, fixed, transpose, False))


class Steps(NamedTuple):
    """x = S·(x + offset), `count` times from x = b. With `columns`, b and x are in the caller's shape."""

    system: System
    fixed: Tensor | None
    transpose: bool
    strict: bool
    count: int = 1  # type: ignore[assignment]
    guess: Tensor | None = None
    columns: Columns | None = None

    def run(self, solve: Any, theta: Tensor, b: Tensor, offset: Tensor | None, keep: bool) -> list[Tensor]:
        """The last x, after the earlier ones if it should `keep` them."""
        system, fixed, transpose, strict, count, guess, columns = self
        x, earlier = b if columns is None else columns.gather(b), []
        for step in range(count):
            if keep and step:
                earlier.append(x)
            x = solve(theta, fixed, x if offset is None else x + offset, guess, system, transpose, strict)
        return [*earlier, x if columns is None else columns.restore(x)]


def solve_steps(theta: Tensor, b: Tensor, offset: Tensor | None, steps: Steps) -> Tensor:
    if not only_reverse_mode():
        return steps.run(_Solve.apply, theta, b, offset, False)[0]
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (theta, b, offset)):
        return _EagerSteps.apply(theta, b, offset, steps)[0]
    return steps.run(_substitute, theta, b, offset, False)[0]


def _substitute(
    theta: Tensor,
    fixed: Tensor | None,
    b: Tensor,
    guess: Tensor | None,
    system: System,
    transpose: bool,
    strict: bool,
) -> Tensor:
    """Only a `strict` solve refuses NaN in b."""
    b, given = readable(b), b.shape
    shape = (math.prod(given[:-2]), given[-2], given[-1])
    solver = system.solver(theta, fixed, shape[2]) if shape[0] and shape[1] else None
    if solver is None or not shape[2]:
        return b.new_zeros(given)
    if guess is not None:
        guess = readable(guess).reshape(shape)
        require_finite(guess, "x0")
    x = solver.solve(b.reshape(shape), transpose, guess, strict)
    # NaN in b shows in x, except at a fixed node.
    if strict and not (all_finite(x) if fixed is None else all_finite(x, b)):
        require_finite(b, "b")
        raise LinAlgError(
            f"The solution overflows {b.dtype}, so the matrix is nearly singular or b is too large. Scale "
            "them, or add to the diagonal with add_diagonal."
        )
    return x.reshape(given)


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
    @staticmethod
    @outside_graphs
    def forward(*inputs: Any) -> Tensor:
        return _substitute(*inputs).detach()  # not a view, which could not be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        theta, fixed, _, _, ctx.system, ctx.transpose, _ = inputs
        ctx.save_for_backward(theta, fixed, output if ctx.needs_input_grad[0] else None)
        ctx.save_for_forward(theta, fixed, output)
        ctx.set_materialize_grads(False)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g: Tensor | None) -> Any:
        if g is None:
            return (None,) * 7
        theta, fixed, x = ctx.saved_tensors
        adjoint = solve(ctx.system, theta, fixed, g, not ctx.transpose)
        dtheta = None if x is None else -ctx.system.outer(*((x, adjoint) if ctx.transpose else (adjoint, x)))
        return dtheta, None, adjoint, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, dtheta: Tensor | None, _: None, db: Tensor | None, *rest: None) -> Tensor:
        with forward_mode_on():
            theta, fixed, x = primals(ctx)
            change = torch.zeros_like(x) if db is None else db
            if dtheta is not None:
                change = change - ctx.system.along(dtheta, x, ctx.transpose)
            return solve(ctx.system, theta, fixed, change, ctx.transpose)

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


class _EagerSteps(Function):
    """All steps as one node, with one contraction for θ's gradient.

    It has no `setup_context`, which `torch.func` needs and which costs as much as a small solve. The earlier
    steps are a second output, so that the backward pass can itself be differentiated.
    """

    @staticmethod
    @outside_graphs
    def forward(ctx: Any, theta: Tensor, b: Tensor, offset: Tensor | None, steps: Steps) -> Any:
        trained = ctx.needs_input_grad[0]
        *states, x = steps.run(_substitute, theta, b, offset, trained)
        x, earlier = x.detach(), torch.stack(states, -3) if states else None
        ctx.steps = steps
        ctx.save_for_backward(theta, x if trained else None, earlier)
        ctx.set_materialize_grads(False)
        return x, earlier

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g: Tensor | None, g_earlier: Tensor | None) -> Any:
        if g is None and g_earlier is None:
            return None, None, None, None
        (theta, x, earlier), (system, fixed, transpose, _, count, _, columns) = ctx.saved_tensors, ctx.steps
        adjoint, adjoints = torch.zeros_like(x) if g is None else g, []
        adjoint = adjoint if columns is None else columns.gather(adjoint)
        for step in reversed(range(count)):
            if g_earlier is not None and step < count - 1:
                adjoint = adjoint + g_earlier.select(-3, step)
            adjoint = solve(system, theta, fixed, adjoint, not transpose)
            if x is not None or ctx.needs_input_grad[2]:
                adjoints.append(adjoint)
        dtheta = None
        if x is not None:
            left, right = adjoint, x if columns is None else columns.gather(x)
            if count > 1:
                left, right = torch.stack(adjoints[::-1], -3), torch.cat([earlier, right.unsqueeze(-3)], -3)
            dtheta = system.outer(*((right, -left) if transpose else (-left, right)), inner=2 + (count > 1))
        doffset = sum(adjoints[1:], adjoints[0]) if ctx.needs_input_grad[2] else None
        return dtheta, adjoint if columns is None else columns.restore(adjoint), doffset, None
