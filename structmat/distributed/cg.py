"""Conjugate gradients over all ranks, checked against the true residual.

Every decision is taken on reduced values, which are the same on all ranks. So they stop, or raise, together.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from . import preconditioners
from .preconditioners import Preconditioner
from .problem import EPS, Problem
from .singular import ANCHOR, NullSpace, indefinite, require_symmetric

# The estimated error, relative to x's largest value, may be this many times rtol.
_SLACK = 10
# After this many corrections in a row without progress, more iterations will not help.
_PATIENCE = 3


class Options(NamedTuple):
    """The caller's choices, checked."""

    rtol: float
    #: Whether the caller chose rtol. The default gives way where rounding alone leaves a larger residual.
    chosen: bool
    maxiter: int
    preconditioner: str | Preconditioner
    #: Whether components without an anchor are allowed, and get the solution with mean zero.
    floating: bool
    #: The precision of the caller's dtype.
    eps: float


class Outcome(NamedTuple):
    x: Tensor
    iterations: int
    residual: float


class Solver:
    def __init__(self, problem: Problem, options: Options) -> None:
        self.problem, self.options = problem, options
        require_symmetric(problem)
        self.null = NullSpace(problem, options.floating)
        self.precondition, self.estimate = preconditioners.build(
            problem, options.preconditioner, self.null.grounded
        )

    def solve(self, b: Tensor, guess: Tensor | None, first: bool) -> Outcome:
        """x is 0 at the fixed nodes, where b is ignored, and NaN in the columns where b is not finite.

        A region that hangs on by weak edges can be all wrong and leave a tiny residual. So the estimated error
        must be small too, or else as small as rounding lets it be. `first` is false for a derivative's solve.
        """
        problem, project, options = self.problem, self.null.project, self.options
        if first:
            self.null.require_balanced(b)
        # Each column is scaled to 1, so that tiny gradients do not underflow when they are squared.
        target = project(b.clone(memory_format=torch.contiguous_format))
        scale = problem.largest(target)
        live = scale.isfinite() & (scale > 0)
        target = torch.where(live, target / scale, 0)
        x = torch.zeros_like(target) if guess is None else project(torch.where(live, guess / scale, 0))
        size, best, settled = problem.norm(target).clamp(min=1), torch.full_like(scale, torch.inf), ~live
        used = stalls = 0
        while True:
            r = project(target - problem.apply(x))
            length, peak = problem.norm(r), problem.largest(x)
            residual = (length / size).nan_to_num(torch.inf, torch.inf)
            error = problem.largest(project(self.estimate(r))) / peak
            miss = torch.maximum(residual, error.nan_to_num(0).clamp(max=1) / _SLACK) / options.rtol
            stuck = (miss > 1) & (miss > 0.9 * best)
            if stuck.any():
                lenient = not (first and options.chosen) and self.null.is_known
                rounded = problem.largest(r / problem.pivots) <= 64 * EPS * peak
                settled |= stuck & rounded & ((residual <= options.rtol) | lenient)
            unfinished, worst = (miss > 1) & ~settled, float(residual.max())
            if not unfinished.any():
                self._require_bounded(x, target)
                return Outcome(problem.free(x * scale), used, worst)
            stalls, best = 0 if (unfinished & ~stuck).any() else stalls + 1, torch.minimum(best, miss)
            if used >= options.maxiter or stalls > _PATIENCE or worst == torch.inf:
                raise self._failure(used, worst)
            goal = (0.3 / 1000**stalls / miss).clamp(min=4 * EPS)
            step, count = self._correction(
                torch.where(unfinished, r / length, 0), goal, options.maxiter - used
            )
            x, used = project(x.addcmul_(length, step)), used + count

    def _failure(self, used: int, residual: float) -> LinAlgError:
        rtol, advice = self.options.rtol, "Raise maxiter or rtol"
        doubt = ", but weakly attached nodes are still far off" if residual <= rtol else ""
        return LinAlgError(
            f"cg did not converge: after {used} iterations the relative residual is {residual:.2e}, and rtol is "
            f"{rtol:g}{doubt}. {advice if used >= self.options.maxiter else 'It has stopped falling, so raise rtol'}"
            ", or check whether the matrix is singular."
        )

    def _correction(self, r: Tensor, goal: Tensor, budget: int) -> tuple[Tensor, int]:
        """Flexible CG, which also takes a preconditioner that is not quite a fixed linear map.

        An iteration has one halo exchange and two reductions.
        """
        problem, project = self.problem, self.null.project
        x, p = torch.zeros_like(r), project(self.precondition(r))
        rz, rr = problem.dots((r, p), (r, r))
        active = rr > goal.square()
        for iteration in range(1, budget + 1):
            q = problem.apply(p)
            (curvature,) = problem.dots((p, q))
            bent, step = active & (curvature <= 0), _ratio(rz, curvature, active)
            x.addcmul_(step, p)
            z = project(self.precondition(project(r.addcmul_(step, q, value=-1))))
            rz, rr, zq = problem.dots((r, z), (r, r), (z, q))
            active = active & (rr > goal.square())
            going, failed = torch.stack([active.any(), bent.any()]).tolist()
            if failed:
                raise indefinite(f"iteration {iteration} met a direction p with pᵀWp ≤ 0")
            if not going:
                return x, iteration
            p = z.addcmul_(_ratio(zq, curvature, active), p, value=-1)
        return x, budget

    def _require_bounded(self, x: Tensor, b: Tensor) -> None:
        """An x this large solves only the rounding errors of a singular matrix."""
        problem = self.problem
        out, into = problem.dots((x * problem.pivots, x), (b / problem.pivots, b))
        growth = float((out / into).nan_to_num(0).max().sqrt())
        if growth >= (1e14 if self.null.is_known else min(1e14, 1 / problem.eps)):
            raise LinAlgError(
                f"The matrix is singular to the precision of its values: x is {growth:.1e} times as large as b. "
                f"{ANCHOR}"
            )


def _ratio(a: Tensor, b: Tensor, active: Tensor) -> Tensor:
    return (a / b * active).nan_to_num(0, 0, 0)
