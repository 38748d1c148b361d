"""The iterative solver, on any device: Krylov corrections in float64, until the answer can be vouched for.

A small residual does not make a small error: a region that hangs on by 1e-10 can be wholly wrong and leave a
residual of 1e-10. So the error is estimated too. A faithful preconditioner gives it from the residual. With any
other it is bounded through ‖W⁻¹‖, which follows from a dominant diagonal, or else from one trial solve.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from ...preconditioners import make_preconditioner
from ...singular import require_anchored, require_conditioned, require_regular, suspect_from
from ...solver import Info, Options, OutOfTime, Solver, Unsolved
from ...system import System
from .correction import Correction, Krylov

#: The default bounds on the relative residual, and on the estimated error relative to x's largest value.
DEFAULT_TOLERANCES = {torch.float32: (1e-6, 1e-6), torch.float64: (1e-10, 1e-8)}
# `auto` iterates only if factoring would take more than these seconds, and this many times as long.
_CHEAP, _HANDICAP = 1.0, 2
# After this many corrections in a row without progress, more iterations will not help.
_PATIENCE = 3
# A residual of this many rounding errors of W·x is as small as a direct solver's.
_ROUNDINGS = 16

#: From r and x: the factors by which each column misses what is required, and what is desired if rounding allows.
Measure = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def expects_iterations(options: Options) -> bool:
    return options.preconditioner != "auto" or (options.best_effort and options.maxiter is not None)


def cost(system: System, options: Options) -> float:
    """That of approximate Cholesky, which takes about the same on any Laplacian, with a handicap.

    Iterations bound the error only beside x's largest value. Factors also get its smallest values right, so they
    are worth a wait.
    """
    if expects_iterations(options):
        return 0
    if options.reused:
        return math.inf
    terms = min(system.pattern._structure.n_terms, 50 * system.n)
    return max(_CHEAP, _HANDICAP * 5e-7 * terms * (1 + options.columns))


def iteration_seconds(system: System, options: Options) -> float:
    """With the diagonal as the preconditioner."""
    return 5e-5 + options.columns * (4e-10 * system.work + 4e-9 * system.n)


def iteration_limit(system: System, options: Options, per_node: int = 10) -> tuple[int, bool]:
    """For each of the two passes; and whether it is what `options.seconds` allows, so that another method waits."""
    if options.maxiter is not None:
        return options.maxiter, False
    limited = max(200, options.seconds / iteration_seconds(system, options) / 2)
    return (int(limited), True) if limited <= 10_000 else (_usual_limit(system, per_node), False)


def _usual_limit(system: System, per_node: int = 10) -> int:
    return max(1000, min(per_node * system.size, 100_000))


def tolerances_for(rtol: float) -> tuple[float, float]:
    return rtol, min(100 * rtol, math.sqrt(rtol))


class Iterative(Solver):
    """It raises `failure` if `krylov` does not converge."""

    def __init__(
        self,
        system: System,
        options: Options,
        name: str,
        krylov: Krylov,
        failure: type[LinAlgError] = Unsolved,
    ) -> None:
        self.system, self.krylov, self.failure, self.info = system, krylov, failure, Info(name, 0, 0.0)
        self.lenient = (
            options.lenient or options.reused or (options.method == "auto" and options.rtol is None)
        )
        self.rtol_share, self.best_effort = options.rtol_share, options.best_effort
        # Single precision aims for what double reaches, since a gradient takes differences of x.
        self.aim, self.bound = (DEFAULT_TOLERANCES[d] for d in (system.theta.dtype, system.dtype.to_real()))
        if options.rtol is not None:
            self.aim = self.bound = tolerances_for(options.rtol)
        self.maxiter, self.is_hurried = iteration_limit(system, options)
        self.trial_maxiter = self.maxiter if self.is_hurried else max(self.maxiter, _usual_limit(system))
        self.rounding = _ROUNDINGS * torch.finfo(system.theta.dtype).eps
        self.preconditioner = make_preconditioner(system, options.preconditioner)
        if not (self.preconditioner.faithful or self.best_effort):
            require_anchored(system)
        self._amplifications: dict[bool, Tensor] = {}

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        # Each column is scaled to 1, so that tiny gradients do not underflow when they are squared.
        system = self.system
        target = system.free(b.clone(memory_format=torch.contiguous_format))
        scale = system.largest(target)
        wanted = scale.isfinite() & (scale > 0)
        target = torch.where(wanted, target / scale, 0)
        x = torch.zeros_like(target) if guess is None else system.free(torch.where(wanted, guess / scale, 0))
        size, sizes = self.rtol_share * system.norm(target).clamp(min=1), self._sizes(transpose)

        def measure(tolerances: tuple[float, float], r: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            allowed, left = tolerances[0] * size, system.norm(r)
            # A derivative's x can be 1e10 times its b, and rounding alone then leaves more than rtol.
            if (self.lenient or not strict) and not (left <= allowed).all():
                allowed += system.norm(self._rounding_errors(x, target, transpose))
            misses = left / allowed
            if self.best_effort or not (misses <= 1).all():
                return misses, torch.zeros_like(misses)
            if self.preconditioner.faithful:
                error = 2 * system.largest(self._precondition(transpose)(r))
            else:
                error = self._amplification(transpose) * system.largest(r / sizes)
            return misses, (error / (tolerances[1] * system.largest(x))).nan_to_num(0, 1e300)

        info, error = self._refine(target, transpose, x, functools.partial(measure, self.aim), self.maxiter)
        if self.best_effort and not isinstance(error, OutOfTime):
            error = None
        if error and self.bound != self.aim and not isinstance(error, OutOfTime):
            error = self._refine(target, transpose, x, functools.partial(measure, self.bound), 0)[1] and error
        if error:
            require_anchored(system, suspect=True)
            raise copy.copy(error)  # one that this frame holds would make a cycle, and keep the solver
        self.info = info
        return x * scale  # NaN where b is not finite

    def _precondition(self, transpose: bool) -> Callable[[Tensor], Tensor]:
        return (self.preconditioner.transposed if transpose else None) or self.preconditioner.apply

    def _sizes(self, transpose: bool) -> Tensor:
        return self.system.line_sizes(transpose and not self.system.traits.closely_symmetric)

    def _rounding_errors(self, x: Tensor, b: Tensor, transpose: bool) -> Tensor:
        return self.rounding * (self.system.apply_magnitudes(x.abs(), transpose) + b.abs())

    def _amplification(self, transpose: bool) -> Tensor:
        """About ‖W⁻¹ diag(sizes)‖∞, for each matrix."""
        system, traits = self.system, self.system.traits
        transpose = transpose and not traits.closely_symmetric
        if transpose in self._amplifications:
            return self._amplifications[transpose]
        dominance, sizes = system.dominance(transpose), self._sizes(transpose)
        if (dominance > 1e-4).all():
            return self._amplifications.setdefault(transpose, 1 / dominance)
        # A right-hand side with a part along every direction cannot be met until the weakest are resolved.
        # A Laplacian's inverse is positive, so there ones are the worst case, and a rough solve is a proof.
        trial, slack = (system.ones, 0.3) if traits.laplacian else (system.ones + system.noise(), 2e-5)
        amplification = 2 * system.largest(self._roughly(trial * sizes, transpose, slack)).clamp(min=1)
        # Noise has only a small part along any one direction.
        if amplification.max() * (1 if traits.laplacian else system.size**0.5) >= suspect_from(system) / 2:
            require_regular(system, self._roughly, exact=False)
        return self._amplifications.setdefault(transpose, amplification)

    def _roughly(self, b: Tensor, transpose: bool, slack: float = 1e-3) -> Tensor:
        """A trial solve. Its residual is that share of b, at each row's own scale."""
        system, sizes = self.system, self._sizes(transpose)
        scale = system.largest(b / sizes).clamp(min=1e-300)
        x = torch.zeros_like(b)

        def measure(r: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            return torch.zeros_like(scale), system.largest(r / sizes) / slack

        if error := self._refine(b / scale, transpose, x, measure, self.trial_maxiter)[1]:
            require_anchored(system, suspect=True)
            raise type(error)(
                f"The residual is small, but the error cannot be vouched for, since a trial solve failed. {error}"
            )
        return x * scale

    def _refine(
        self, b: Tensor, transpose: bool, x: Tensor, measure: Measure, budget: int
    ) -> tuple[Info, LinAlgError | None]:
        """Correct x in place. Returns how that went, and the error to raise if x is not good enough."""
        system, sizes = self.system, self._sizes(transpose)
        apply, largest = functools.partial(system.apply, transpose=transpose), system.largest
        used, stalls, size = 0, 0, system.norm(b).clamp(min=1e-300)
        best, polished = torch.full_like(size, torch.inf).expand(2, -1, -1, -1), torch.zeros_like(size).bool()
        while True:
            r = b - apply(x)
            left, (required, desired) = system.norm(r), measure(r, x)
            if used and (desired > 1).any():
                # Twice at the level of rounding, the second time on purpose, is as good as it gets.
                rounded = largest(r / sizes) <= largest(self._rounding_errors(x, b, transpose) / sizes)
                desired, polished = desired.masked_fill(rounded & polished, 0), polished | rounded
            both = torch.stack([required, desired]).nan_to_num(torch.inf, torch.inf)
            misses, info = both.amax(0), Info(self.info.method, used, float((left / size).max()))
            if (misses <= 1).all():
                self._require_bounded(x, b)
                return info, None
            stalls = 0 if ((both > 1) & (both < 0.999 * best)).any() else stalls + 1
            best = torch.minimum(best, both.masked_fill(both <= 1, torch.inf))
            if used >= budget or stalls >= _PATIENCE or misses.isinf().any():
                return info, self._error(info, used >= budget)
            r = torch.where((misses > 1) & (left > 0), r / left, 0)
            goal = (torch.where(required > 1, 0.5, 0.1 / 100**stalls) / misses).clamp(min=self.rounding / 4)
            precondition, stride = self._precondition(transpose), self.preconditioner.stride
            step, count = self.krylov(Correction(system, apply, precondition, r, goal, budget - used, stride))
            x.addcmul_(left, step)
            used += count

    def _require_bounded(self, x: Tensor, b: Tensor) -> None:
        """An x this large solves only the rounding errors of a singular matrix."""
        system, pivots = self.system, self.system.diagonal.abs()
        root = torch.where(system.anywhere(pivots == 0), system.sizes, pivots).sqrt()
        require_conditioned(
            system, (system.norm(x * root) / system.norm(b / root)).nan_to_num(0), self.failure
        )

    def _error(self, info: Info, exhausted: bool) -> LinAlgError:
        rtol = self.bound[0] * self.rtol_share
        doubt = ", but the error cannot be vouched for" if info.residual <= rtol else ""
        advice = "Raise maxiter or rtol" if exhausted else "It has stopped falling, so raise rtol"
        other = self.system.advise("Or use method='direct', which also tells whether the matrix is singular.")
        return (OutOfTime if exhausted and self.is_hurried else self.failure)(
            f"{info.method} did not converge: after {info.iterations} iterations the relative residual is "
            f"{info.residual:.2e}, and rtol is {rtol:g}{doubt}. {advice}. {other}"
        )
