"""An operator and a mask, as the real matrices in double precision that the primitives take."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._util.cache import cached
from .._util.torch_private import only_reverse_mode, plain_tensors
from ..kernels.prepared import GatherGradient
from ..operator import Operator
from ..operator.arithmetic import Matrix, broadcast_batches, homogeneous
from ..pattern import Pattern, algebra
from ..pattern.state import Metadata
from ..pattern.terms.degrees import WithDegrees
from . import derivatives
from .arguments import as_fixed, check_data
from .columns import Columns
from .derivatives import Task
from .inverse import Inverse
from .solver import Info, Options, Preconditioner
from .system import Spans, System

MakeInverse = Callable[[Pattern, str, torch.dtype, Options, Spans], Inverse]


def as_real(pattern: Pattern, theta: Tensor) -> Matrix:
    """A real matrix as it is, and a complex one in its real form."""
    if not theta.is_complex():
        return pattern, theta
    pattern, theta = homogeneous(pattern, theta)
    return cached(pattern, _real_form), torch.cat([theta.real, -theta.imag, theta.imag, theta.real], -1)


def flattened(values: Tensor, batch: tuple[int, ...]) -> Tensor:
    """With one row for each matrix of the batch."""
    return values.expand(*batch, -1).reshape(math.prod(batch), values.shape[-1])


class Equations:
    """θ is `(matrices, n_params)`, and the mask `(matrices, n)`. `batch` is how the caller has the matrices."""

    def __init__(self, W: Operator, fixed: Any, options: Options, make: MakeInverse = Inverse) -> None:
        self.W, self.given_mask, self.is_complex = W, as_fixed(fixed, W), W.dtype.is_complex
        self.batch, self.fixed = tuple(W.shape[:-2]), self.given_mask
        if (mask := self.given_mask) is not None:
            self.batch = broadcast_batches(self.batch, mask.shape[:-1])
            self.fixed = flattened(torch.cat([mask, mask], -1) if self.is_complex else mask, self.batch)
        self._made_for, (pattern, self._theta) = self._state(), self._derive()
        self.inverse = make(pattern, W.backend, W.dtype, options, _laplacian_spans(W, pattern))
        self._last: tuple[Any, Any] = None, None

    def _state(self) -> tuple[Any, ...]:
        given = self.W._theta
        return given.shape, given.dtype, given.device, given.requires_grad, torch.is_inference_mode_enabled()

    def _derive(self) -> tuple[Pattern, Tensor]:
        """With its history whatever the grad mode, since a factorisation may be used in another."""
        with torch.enable_grad():
            pattern, theta = as_real(*self.W._in_double())
            theta = flattened(theta, self.batch)
            return pattern, GatherGradient.apply(
                theta
            ) if theta.requires_grad and only_reverse_mode() else theta

    def matrices(self) -> tuple[Tensor, Tensor | None]:
        if (state := self._state()) != self._made_for:
            if state[:3] != self._made_for[:3]:  # kernels check no bounds
                raise RuntimeError("theta's data was replaced after it was factored. Factor it again.")
            self._made_for, self._theta = state, self._derive()[1]
        return self._theta, self.fixed

    def restore(self, values: Tensor) -> Tensor:
        """A real result with one row per matrix, in the caller's batch and precision."""
        return values.reshape((*self.batch, *values.shape[1:])).to(self.W.dtype.to_real())

    def prepare(self) -> None:
        theta, fixed = self.matrices()
        nothing = theta.new_zeros((len(theta), self.inverse.pattern.shape[0], 0))
        derivatives.solve(self.inverse, theta.detach(), fixed, nothing)

    def columns(self, b: Tensor, dim: int | None) -> Columns:
        """A loop of solves brings the same shapes each time."""
        check_data(b, "b", self._made_for[1], self._made_for[2])
        (known, columns), key = self._last, (b.shape, type(dim), dim)
        if known != key:
            masks = () if self.given_mask is None else self.given_mask.shape[:-1]
            columns = Columns(b, "b", dim, self.W, self._theta.dtype, fixed=masks)
            self._last = key, columns
        return columns

    def solve(self, b: Tensor, dim: int | None, x0: Tensor | None = None, steps: int = 1) -> Tensor:
        (theta, fixed), inverse, columns = self.matrices(), self.inverse, self.columns(b, dim)
        if not steps:
            return b.expand(columns.shape).clone()
        x0 = columns.guess(x0, b)
        if fixed is None:
            return derivatives.run(theta, b, None, Task(inverse, None, False, True, steps, x0, columns))
        data = columns.gather(b)
        known = torch.where(fixed[..., None], data, 0)
        pull = inverse.product(theta, -known, constants=True)
        task = Task(inverse, fixed, False, True, steps, x0)
        return columns.restore(known + derivatives.run(theta, data, pull, task))

    def info(self, b: Tensor, dim: int | None, x: Tensor) -> Info:
        """About the solve that just gave x."""
        solver = self.inverse.solver
        method, iterations, residual = Info("direct") if solver is None else solver.info
        info = Info(method, iterations, self._residual(b, dim, x) if math.isnan(residual) else residual)
        info.attempts = () if solver is None else solver.attempts
        return info

    def _residual(self, b: Tensor, dim: int | None, x: Tensor) -> float:
        if not x.numel():
            return 0.0
        inverse, columns = self.inverse, self.columns(b, dim)
        theta, fixed = self.matrices()
        theta, b, x = theta.detach(), columns.gather(b.detach()), columns.gather(x.detach())
        residual = b - inverse.product(theta, x, constants=True)
        if fixed is not None:
            b = b - inverse.product(theta, x * fixed[..., None], constants=True)
            residual, b = (t.masked_fill(fixed[..., None], 0) for t in (residual, b))
        scale = b.abs().amax(-2, keepdim=True)
        ratios = torch.func.debug_unwrap(
            ((residual / scale).norm(dim=-2) / (b / scale).norm(dim=-2)).nan_to_num(0)
        )
        with plain_tensors():
            return float(ratios.max())


def callers_preconditioner(
    function: Callable[[Tensor], Tensor], columns: Columns, system: System
) -> Preconditioner:
    """From a function that takes the solution's shape and dtype."""

    def once(r: Tensor) -> Tensor:
        given = columns.restore(torch.nn.functional.pad(r, (0, columns.count - r.shape[-1]))).clone()
        with torch.no_grad():
            z = function(given)
        if not isinstance(z, Tensor) or (z.shape, z.device) != (columns.shape, r.device):
            got = f"{tuple(z.shape)} on {z.device}" if isinstance(z, Tensor) else f"a {type(z).__name__}"
            raise ValueError(
                f"The preconditioner must return a tensor like the residual, {tuple(columns.shape)} on "
                f"{r.device}, but returned {got}. Convert its result."
            )
        return columns.gather(z.detach().to(given.dtype))[..., : r.shape[-1]]

    def precondition(r: Tensor) -> Tensor:
        """A trial solve has fewer columns than b, and under `vmap` there are more."""
        blocks = (rows.split(columns.count, -1) for rows in r.split(columns.matrices))
        return system.free(torch.cat([torch.cat([once(part) for part in parts], -1) for parts in blocks]))

    return Preconditioner(precondition)


def _laplacian_spans(W: Operator, pattern: Pattern) -> Spans:
    """Where the θ of `pattern`, which solvers see, has the weights and the degrees of W's Laplacians."""
    terms, copies = W.pattern._structure.terms, 4 if W.dtype.is_complex else 1
    if not isinstance(terms, WithDegrees):
        return ()
    spans = []
    for copy in range(copies):
        first = copy * pattern.n_params // copies
        for piece in terms.slices:
            if piece.weights is not None:
                spans.append(slice(first, first + piece.n_values))
            first += piece.n_values
    return spans


def _real_form(pattern: Pattern) -> Pattern:
    """[[Re, −Im], [Im, Re]], which is symmetric positive definite if W is Hermitian positive definite.

    Direct methods take W out of it again, and find W's grid as its sides.
    """
    m, n = pattern.shape
    parts = [(pattern._structure, row, col) for row in (0, m) for col in (0, n)]
    halves = Metadata(sides=(pattern._metadata.grid,) * 2)
    return Pattern._of(algebra.assemble((2 * m, 2 * n), parts, disjoint=True), halves)
