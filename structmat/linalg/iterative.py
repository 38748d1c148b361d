"""The iterative solver, on any device: Krylov corrections in float64, until the answer can be vouched for.

A small residual does not make a small error: a region that hangs on by 1e-10 can be wholly wrong and leave a
residual of 1e-10. So the error is estimated too. A faithful preconditioner gives it from the residual. With any
other it is bounded through ‖W⁻¹‖, which follows from a dominant diagonal, or else from one trial solve.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .bicgstab import bicgstab
from .cg import NotDefinite, conjugate_gradients
from .gmres import gmres
from .krylov import Correction, Method, norm
from .preconditioners import make_preconditioner
from .problem import Problem
from .singular import require_anchored, require_conditioned
from .solver import Info, Options, Solver, Unsolved

METHODS: dict[str, Method] = {"cg": conjugate_gradients, "bicgstab": bicgstab, "gmres": gmres}
#: The default bounds on the relative residual, and on the estimated error relative to x's largest value.
DEFAULT_TOLERANCES = {torch.float32: (1e-6, 1e-6), torch.float64: (1e-10, 1e-8)}
# After this many corrections in a row without progress, more iterations will not help.
_PATIENCE = 3
# A residual of this many rounding errors of W·x is as small as a direct solver's.
_ROUNDINGS = 16

#: From r and x: the factors by which each column misses what is required, and what is desired if rounding allows.
Measure = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def default_maxiter(n: int) -> int:
    return max(1000, min(10 * n, 100_000))


def _largest(x: Tensor) -> Tensor:
    return x.abs().amax(-2, keepdim=True)


class Iterative(Solver):
    def __init__(self, problem: Problem, options: Options) -> None:
        self.problem, self.method, self.lenient = problem, options.method, options.lenient
        self.rtol, self.accuracy = DEFAULT_TOLERANCES[problem.dtype]
        if options.rtol is not None:
            self.rtol, self.accuracy = options.rtol, min(100 * options.rtol, math.sqrt(options.rtol))
        self.maxiter = default_maxiter(problem.n) if options.maxiter is None else options.maxiter
        self.rounding = _ROUNDINGS * torch.finfo(problem.theta.dtype).eps
        self.preconditioner = make_preconditioner(problem, options.preconditioner)
        if not self.preconditioner.faithful:
            require_anchored(problem)
        self.obstacle = None
        if not problem.traits.symmetric:
            self.obstacle = "not symmetric"
        elif not problem.traits.positive_diagonal:
            self.obstacle = f"indefinite or singular: its diagonal holds {float(problem.diagonal.min()):g}"
        self._amplifications: dict[bool, Tensor] = {}

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        if self.method == "cg" and self.obstacle:
            raise NotDefinite(
                f"method='cg' needs a symmetric positive definite matrix, but this one is {self.obstacle}. Use "
                "method='direct', 'bicgstab' or 'gmres'."
            )
        if self.method != "iterative":
            return self._solve(self.method, b, transpose, guess, strict)
        with contextlib.suppress(Unsolved if self.obstacle else NotDefinite):
            return self._solve("bicgstab" if self.obstacle else "cg", b, transpose, guess, strict)
        return self._solve("gmres", b, transpose, guess, strict)

    def _solve(self, method: str, b: Tensor, transpose: bool, guess: Tensor | None, strict: bool) -> Tensor:
        # Each column is scaled to 1, so that tiny gradients do not underflow when they are squared.
        problem = self.problem
        target = problem.free(b.to(problem.theta.dtype, copy=True))
        scale = _largest(target)
        wanted = scale.isfinite() & (scale > 0)
        target = torch.where(wanted, target / scale, 0)
        guess = None if guess is None else problem.free(torch.where(wanted, guess / scale, 0))
        allowed, sizes = self.rtol * norm(target).clamp(min=1), self._sizes(transpose)

        def measure(r: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            # A derivative's x can be 1e10 times its b, and rounding alone then leaves more than rtol.
            excuse = 0 if strict and not self.lenient else norm(self._rounding_errors(x, target, transpose))
            misses = norm(r) / (allowed + excuse)
            if not (misses <= 1).all():
                return misses, torch.zeros_like(misses)
            if self.preconditioner.faithful:
                error = 2 * _largest(self.preconditioner.apply(r))
            else:
                error = self._amplification(method, transpose) * _largest(r / sizes)
            return misses, (error / (self.accuracy * _largest(x))).nan_to_num(0, 1e300)

        x, self.info = self._refine(method, target, transpose, guess, measure, self.maxiter)
        return (x * scale).to(b.dtype)  # NaN where b is not finite

    def _sizes(self, transpose: bool) -> Tensor:
        problem = self.problem
        return problem.column_sizes() if transpose and not problem.traits.symmetric else problem.sizes

    def _rounding_errors(self, x: Tensor, b: Tensor, transpose: bool) -> Tensor:
        return self.rounding * (self.problem.apply_magnitudes(x.abs(), transpose) + b.abs())

    def _amplification(self, method: str, transpose: bool) -> Tensor:
        """About ‖W⁻¹ diag(sizes)‖∞, for each matrix."""
        problem, traits = self.problem, self.problem.traits
        transpose = transpose and not traits.symmetric
        if transpose in self._amplifications:
            return self._amplifications[transpose]
        dominance, sizes = problem.dominance(transpose), self._sizes(transpose)
        if (dominance > 1e-4).all():
            return self._amplifications.setdefault(transpose, 1 / dominance)
        # A right-hand side with a part along every direction cannot be met until the weakest are resolved.
        # A Laplacian's inverse is positive, so there ones are the worst case, and a rough solve is a proof.
        trial, slack = (problem.ones, 0.3) if traits.laplacian else (problem.ones + problem.noise(), 1e-4)

        def measure(r: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            return torch.zeros_like(dominance), _largest(r / sizes) / slack

        budget = max(self.maxiter, 0 if self.lenient else default_maxiter(problem.n))
        try:
            x = self._refine(method, trial * sizes, transpose, None, measure, budget)[0]
        except Unsolved as error:
            raise type(error)(
                f"The residual is small, but the error cannot be vouched for, since a trial solve failed. {error}"
            ) from error
        return self._amplifications.setdefault(transpose, 2 * _largest(x).clamp(min=1))

    def _refine(
        self, method: str, b: Tensor, transpose: bool, x: Tensor | None, measure: Measure, budget: int
    ) -> tuple[Tensor, Info]:
        apply = functools.partial(self.problem.apply, transpose=transpose)
        x, sizes = torch.zeros_like(b) if x is None else x, self._sizes(transpose)
        used, stalls, size = 0, 0, norm(b).clamp(min=1e-300)
        best, polished = torch.full_like(size, torch.inf).expand(2, -1, -1, -1), torch.zeros_like(size).bool()
        while True:
            r = b - apply(x)
            left, (required, desired) = norm(r), measure(r, x)
            if used and (desired > 1).any():
                # Twice at the level of rounding, the second time on purpose, is as good as it gets.
                rounded = _largest(r / sizes) <= _largest(self._rounding_errors(x, b, transpose) / sizes)
                desired, polished = desired.masked_fill(rounded & polished, 0), polished | rounded
            both = torch.stack([required, desired]).nan_to_num(torch.inf, torch.inf)
            misses, info = both.amax(0), Info(method, used, float((left / size).max()))
            if (misses <= 1).all():
                self._require_bounded(x, b)
                return x, info
            stalls = 0 if ((both > 1) & (both < 0.999 * best)).any() else stalls + 1
            best = torch.minimum(best, both.masked_fill(both <= 1, torch.inf))
            if used >= budget or stalls >= _PATIENCE or misses.isinf().any():
                raise self._failure(info, used >= budget, bool((required <= 1).all()))
            r = torch.where((misses > 1) & (left > 0), r / left, 0)
            goal = (torch.where(required > 1, 0.5, 0.1 / 100**stalls) / misses).clamp(min=self.rounding / 4)
            precondition, stride, _ = self.preconditioner
            step, count = METHODS[method](Correction(apply, precondition, r, goal, budget - used, stride))
            x.addcmul_(left, step)
            used += count

    def _require_bounded(self, x: Tensor, b: Tensor) -> None:
        """An x this large solves only the rounding errors of a singular matrix."""
        pivots = self.problem.diagonal.abs()
        root = torch.where((pivots == 0).any(-2, keepdim=True), self.problem.sizes, pivots).sqrt()
        require_conditioned(self.problem, (norm(x * root) / norm(b / root)).nan_to_num(0), Unsolved)

    def _failure(self, info: Info, exhausted: bool, small_residual: bool) -> Unsolved:
        require_anchored(self.problem, suspect=True)
        doubt = ", but the error cannot be vouched for" if small_residual else ""
        advice = "Raise maxiter or rtol" if exhausted else "It has stopped falling, so raise rtol"
        return Unsolved(
            f"{info.method} did not converge: after {info.iterations} iterations the relative residual is "
            f"{info.residual:.2e}, and rtol is {self.rtol:g}{doubt}. {advice}, or use method='direct', which also "
            "tells whether the matrix is singular."
        )
