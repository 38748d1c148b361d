"""A loop of small solves with one factorisation, in which Python would take longer than the substitution.

Everything but the substitution is settled on the first solve. θ's gradient is gathered once for all of them, as
for a prepared operator's products.
"""

from __future__ import annotations

import cmath
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._util.modes import are_plain, in_memory, outside_graphs
from .._util.torch_private import backward_pass_id, only_reverse_mode, will_run
from ..kernels.calls import Call
from ..kernels.prepared import WAITING, Collect, Owed
from . import derivatives
from .equations import Equations

# Beyond this many values in b, the general way costs no more.
_LARGEST = 1 << 16


def _kind(theta: Tensor, b: Tensor, dim: Any) -> tuple[Any, ...]:
    return b.shape, b.dtype, b.layout, type(dim), dim, theta.shape, theta.requires_grad


class Shortcut:
    """For one real matrix with factors on the CPU, no fixed node, and right-hand sides of one shape."""

    def __init__(self, equations: Equations, b: Tensor, dim: int | None) -> None:
        self.system, self.W, self.columns = equations.system, equations.W, equations.columns(b, dim)
        theta = equations.matrices()[0]
        self.kind, self.solver = _kind(theta, b, dim), self.system.solver(theta, None)
        self.call = Call(
            self.system.pattern._structure, self.system.backend, -self.columns.inner, False, True
        )
        with torch.enable_grad():
            self.negated = Collect.apply(-theta)  # so that its gradient is the contraction itself
        self.collector = self.negated.grad_fn

    @staticmethod
    def of(equations: Equations, b: Tensor, dim: int | None) -> Shortcut | None:
        """After a solve of b in the general way."""
        solver, theta, columns = equations.system.made, equations.W._theta, equations.columns(b, dim)
        if not (only_reverse_mode() and are_plain(theta, b)) or torch.is_inference_mode_enabled():
            return None
        simple = theta.dim() == 1 and theta.is_cpu and equations.fixed is None and not equations.is_complex
        small = (columns.is_plain or columns.is_view) and 0 < b.numel() <= _LARGEST
        factored = solver is not None and solver.info.method in ("direct", "triangular")
        plain = equations.system.options.nullspace is None
        return Shortcut(equations, b, dim) if simple and small and factored and plain else None

    def solve(self, b: Any, dim: Any) -> Tensor | None:
        """`None` if this call must go the general way."""
        if not (are_plain(b) and b.is_cpu and only_reverse_mode()) or b.is_nested:
            return None
        if _kind(self.W._theta, b, dim) != self.kind:
            return None
        x = self.solver.solve_columns(in_memory(b), self.columns.count, False)
        if not cmath.isfinite(x.sum().item()):
            return None
        if torch.is_grad_enabled() and (self.collector is not None or b.requires_grad):
            return _Attach.apply(self.negated, b, (self, x))
        return x


class _Attach(Function):
    """Gives a solution its place in the graph."""

    @staticmethod
    def forward(ctx: Any, negated: Tensor, b: Tensor, solved: tuple[Shortcut, Tensor]) -> Tensor:
        ctx.shortcut, x = solved
        if ctx.shortcut.collector is not None:
            ctx.save_for_backward(x)
        return x

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, g: Tensor) -> Any:
        shortcut, saved = ctx.shortcut, ctx.saved_tensors
        system, columns, collector = shortcut.system, shortcut.columns, shortcut.collector
        if torch.is_grad_enabled() or not (only_reverse_mode() and are_plain(g)):
            adjoint = derivatives.solve(system, -shortcut.negated, None, columns.gather(g), True)
            gradient = system.outer(adjoint, columns.gather(saved[0])) if saved else None
            return gradient, columns.restore(adjoint), None
        adjoint = shortcut.solver.solve_columns(in_memory(g), columns.count, True)
        if saved and will_run(collector):
            owed = collector.owed.get(backward_pass_id()) or collector.owed.setdefault(
                backward_pass_id(), Owed()
            )
            owed.add(shortcut.call, 0, adjoint, saved[0], WAITING)
        return None, adjoint, None
