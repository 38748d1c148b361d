"""An operator and a mask, as the real system that the primitives take."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._util.cache import cached
from .._util.torch_private import plain_tensors
from ..kernels import product
from ..operator import Operator
from ..operator.arithmetic import broadcast_batches, homogeneous
from ..pattern import Pattern, algebra
from . import derivatives
from .arguments import Columns, as_fixed, check_data
from .derivatives import Steps, solve_steps
from .solver import Info, Options
from .system import System
from .tracing import precise


class Equations:
    def __init__(self, W: Operator, fixed: Any, options: Options) -> None:
        self.W, self.fixed, self.is_complex = W, as_fixed(fixed, W), W.dtype.is_complex
        pattern = W.pattern
        if self.is_complex:
            pattern = cached(homogeneous(pattern, W.theta)[0], _real_form)
        self.system = System(pattern, W.backend, options)
        self._last: tuple[Any, Any] = None, None

    def matrices(self) -> tuple[Tensor, Tensor | None]:
        """The system's θ and mask. They are derived on each use, under that use's grad mode."""
        theta, fixed = self.W._values(), self.fixed
        if self.is_complex:
            theta = homogeneous(self.W.pattern, theta)[1]
            theta = torch.cat([theta.real, -theta.imag, theta.imag, theta.real], -1)
            fixed = None if fixed is None else torch.cat([fixed, fixed], -1)
        if fixed is None or fixed.shape[:-1] == theta.shape[:-1]:
            return theta, fixed
        batch = broadcast_batches(theta.shape[:-1], fixed.shape[:-1])
        return theta.expand(*batch, -1), fixed.expand(*batch, -1)

    def prepare(self) -> None:
        theta, fixed = self.matrices()
        nothing = theta.new_zeros((*theta.shape[:-1], self.system.pattern.shape[0], 0))
        derivatives.solve(self.system, theta.detach(), fixed, nothing)

    def columns(self, b: Tensor, dim: int | None) -> Columns:
        """A loop of solves brings the same shapes each time."""
        check_data(b, "b", self.W)
        (known, columns), key = self._last, (b.shape, self.W._theta.shape, type(dim), dim)
        if known != key:
            self._last = key, (columns := Columns(b, "b", dim, self.W, self.fixed))
        return columns

    def solve(self, b: Tensor, dim: int | None, x0: Tensor | None = None, steps: int = 1) -> Tensor:
        columns, system, (theta, fixed) = self.columns(b, dim), self.system, self.matrices()
        if not steps:
            return b.expand(columns.shape).clone()
        if x0 is not None:
            check_data(x0, "x0", self.W)
            if x0.shape not in (b.shape, columns.shape):
                raise ValueError(
                    f"x0 has shape {tuple(x0.shape)} but the solution has {tuple(columns.shape)}. Pass one guess a "
                    "right-hand side."
                )
            x0 = as_real(columns.gather(x0.detach()))
        if fixed is None and not self.is_complex:
            return solve_steps(theta, b, None, Steps(system, None, False, True, steps, x0, columns))
        data, job = as_real(columns.gather(b)), Steps(system, fixed, False, True, steps, x0)
        if fixed is None:
            return columns.restore(from_real(solve_steps(theta, data, None, job), b.dtype))
        known = torch.where(fixed[..., None], data, 0)
        pull = product(system.pattern._structure, system.backend, theta, -known, -2)
        return columns.restore(from_real(known + solve_steps(theta, data, pull, job), b.dtype))

    def info(self, b: Tensor, dim: int | None, x: Tensor) -> Info:
        """About the solve that just gave x. An iterative method knows its residual, and another's is found."""
        system, columns = self.system, self.columns(b, dim)
        if system.made is None or not x.numel():
            return Info("direct")
        if system.made.info.method not in ("direct", "triangular"):
            return system.made.info
        theta, fixed = self.matrices()
        theta, b, x = (precise(t.detach()) for t in (theta, *(as_real(columns.gather(t)) for t in (b, x))))
        structure = system.pattern._structure
        residual = b - product(structure, system.backend, theta, x, -2)
        if fixed is not None:
            b = b - product(structure, system.backend, theta, x * fixed[..., None], -2)
            residual, b = (t.masked_fill(fixed[..., None], 0) for t in (residual, b))
        scale = b.abs().amax(-2, keepdim=True)
        ratios = torch.func.debug_unwrap(
            ((residual / scale).norm(dim=-2) / (b / scale).norm(dim=-2)).nan_to_num(0)
        )
        with plain_tensors():
            return system.made.info._replace(residual=float(ratios.max()))

    def on_columns(
        self, function: Callable[[Tensor], Tensor], columns: Columns
    ) -> Callable[[Tensor], Tensor]:
        """A caller's preconditioner, which takes the solution's shape and dtype, as one that solvers can use."""
        dtype, shape, batch, count = self.W.dtype, columns.shape, columns.batch, columns.count

        def once(r: Tensor) -> Tensor:
            padded = torch.nn.functional.pad(r, (0, count - r.shape[-1])).reshape(*batch, -1, count)
            given = columns.restore(from_real(padded, dtype).to(dtype, copy=True))
            with torch.no_grad():
                z = function(given)
            if not isinstance(z, Tensor) or (z.shape, z.device) != (shape, r.device):
                got = f"{tuple(z.shape)} on {z.device}" if isinstance(z, Tensor) else f"a {type(z).__name__}"
                raise ValueError(
                    f"The preconditioner must return a tensor like the residual, {tuple(shape)} on {r.device}, "
                    f"but returned {got}. Convert its result."
                )
            z = as_real(columns.gather(z.detach().to(dtype)))
            return z.reshape(len(r), -1, count)[..., : r.shape[-1]].to(r.dtype)

        def precondition(r: Tensor) -> Tensor:
            """A trial solve has fewer columns than b, and under `vmap` there are more."""
            blocks = r.split(math.prod(batch))
            return torch.cat(
                [torch.cat([once(part) for part in rows.split(count, -1)], -1) for rows in blocks]
            )

        return precondition


def _real_form(pattern: Pattern) -> Pattern:
    """[[Re, −Im], [Im, Re]], which is symmetric positive definite if W is Hermitian positive definite."""
    n = pattern.shape[0]
    parts = [(pattern._structure, row, col) for row in (0, n) for col in (0, n)]
    return Pattern._of(algebra.assemble((2 * n, 2 * n), parts, disjoint=True))


def as_real(data: Tensor) -> Tensor:
    return torch.cat([data.real, data.imag], -2) if data.is_complex() else data


def from_real(data: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.complex(*data.tensor_split(2, -2)) if dtype.is_complex else data
