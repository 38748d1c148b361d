"""Conjugate gradients over all ranks, checked against the true residual.

Every decision is taken on reduced values, which are the same on all ranks. So they stop, or raise, together.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import LinAlgError

from . import preconditioners
from .components import Components
from .preconditioners import Preconditioner
from .problem import Problem, flat

_ONE_PROCESS = "Other matrices can be solved only in one process."
_ANCHOR = "Add to the diagonal with add_diagonal, or fix a node of each connected component with fixed=."


class Options(NamedTuple):
    """The caller's choices, checked."""

    rtol: float
    maxiter: int
    preconditioner: str | Preconditioner
    #: Whether the constants on each connected component are the null space.
    floating: bool


class Outcome(NamedTuple):
    x: Tensor
    iterations: int
    residual: float


class Solver:
    """Corrections are found in θ's dtype, while x and its residual are kept in float64."""

    def __init__(self, problem: Problem, options: Options) -> None:
        self.problem, self.options, self.components = problem, options, None
        self._require_symmetric()
        if problem.anywhere(problem.pivots < 0):
            raise _indefinite("its diagonal has a negative entry")
        grounded = np.zeros(0, dtype=np.int64)
        loose = problem.sums.abs() <= 1000 * problem.eps * problem.pivots * problem.ones
        if options.floating or problem.anywhere(problem.free(loose)):
            components = Components(problem, *problem.blocks)
            self._check_anchors(components)
            if options.floating:
                self.components, self.sizes = components, components.sums(problem.ones)
                labels, first = np.unique(components.labels, return_index=True)
                grounded = first[labels >= components.crossing]
        if not options.floating and problem.anywhere(problem.pivots == 0):
            raise _indefinite("its diagonal has a zero")
        choice = options.preconditioner
        self.precondition = (
            preconditioners.build(problem, choice, grounded) if isinstance(choice, str) else choice
        )

    def _require_symmetric(self) -> None:
        """By a random vector, on the matrix scaled to a unit diagonal, so that weak rows count too."""
        problem = self.problem
        generator = torch.Generator().manual_seed(problem.ranks.rank)
        noise = torch.randn(problem.ones.shape, generator=generator, device="cpu").to(problem.ones)
        root = problem.pivots.double().abs().rsqrt().nan_to_num(posinf=1) * problem.ones
        y, mirrored = (root * problem.apply(root * noise, transpose) for transpose in (False, True))
        gap, size = problem.largest(y - mirrored), problem.largest(y.abs() + noise.abs())
        if (gap > 256 * problem.eps * size).any():
            raise LinAlgError(
                "A sharded solve needs a symmetric positive definite matrix, but this one is not symmetric. Check "
                f"that the ranks' copies of theta are equal, as in theta[part.params]. {_ONE_PROCESS}"
            )

    def _check_anchors(self, components: Components) -> None:
        """A component whose rows all sum to zero, to rounding, has the constants in its null space."""
        problem, (inner, outer) = self.problem, self.problem.blocks
        magnitudes = abs(inner) @ np.ones(inner.shape[1]) + abs(outer) @ np.ones(outer.shape[1])
        if problem.precise.diagonal is not None:  # a self-loop cancels against it, but its rounding stays
            magnitudes = np.maximum(magnitudes, flat(problem.precise.diagonal.abs() * problem.ones))
        rounding = problem.eps * np.sqrt(1 + np.diff(inner.indptr) + np.diff(outer.indptr)) * magnitudes
        anchors = problem.sums.abs() > torch.from_numpy(rounding).to(problem.ones).view(problem.ones.shape)
        if self.options.floating:
            if problem.anywhere(anchors):
                raise ValueError(
                    "nullspace='constant' needs a Laplacian, whose rows sum to zero, but some of this matrix's do "
                    "not. Leave nullspace out."
                )
            return
        adrift = problem.free(components.sums(anchors.double()) == 0)
        if problem.anywhere(adrift):
            nodes = problem.rows.nodes.listed()[flat(adrift.any(0))]
            node = min(problem.ranks.collect(int(nodes.min(initial=problem.rows.whole_nodes))))
            raise LinAlgError(
                f"The matrix is singular: the connected component of node {node} has no fixed node, and its rows "
                f"sum to zero in {problem.dtype}, as a Laplacian's do. {_ANCHOR} Or pass nullspace='constant'."
            )

    def _project(self, x: Tensor) -> Tensor:
        """Remove the fixed nodes and the null space, in place."""
        if self.components is None:
            return self.problem.free(x)
        return x.sub_(self.components.sums(x) / self.sizes)

    def require_balanced(self, b: Tensor) -> None:
        if self.components is None:
            return
        excess, size = self.components.sums(b.double()), self.components.sums(b.double().abs())
        if self.problem.anywhere(excess.abs() > 64 * self.problem.eps * size):
            raise ValueError(
                "With nullspace='constant', b must sum to zero on each connected component, but on one it sums to "
                f"±{float(self.problem.largest(excess).max()):.3g}. Subtract each component's mean over all ranks."
            )

    def solve(self, b: Tensor, guess: Tensor | None = None) -> Outcome:
        """x is 0 at the fixed nodes, where b is ignored, and NaN in the columns where b is not finite."""
        problem, (rtol, maxiter, *_) = self.problem, self.options
        # Each column is scaled to 1, so that tiny gradients do not underflow when they are squared.
        target = self._project(b.to(torch.float64, memory_format=torch.contiguous_format, copy=True))
        scale = problem.largest(target)
        live = scale.isfinite() & (scale > 0)
        target = torch.where(live, target / scale, 0)
        x = torch.zeros_like(target) if guess is None else self._project(torch.where(live, guess / scale, 0))
        size, used, stalls, best = problem.norm(target).clamp(min=1), 0, 0, torch.inf
        while True:
            r = self._project(target - problem.apply(x))
            length = problem.norm(r)
            error = (length / size).nan_to_num(torch.inf, torch.inf)
            worst, unfinished = float(error.max()), error > rtol
            if worst <= rtol:
                self._require_bounded(x, target)
                return Outcome(problem.free(x * scale).to(b.dtype), used, worst)
            stalls, best = (0, worst) if worst < 0.999 * best else (stalls + 1, best)
            if used >= maxiter or stalls == 3 or worst == torch.inf:
                advice = (
                    "Raise maxiter or rtol" if used >= maxiter else "It has stopped falling, so raise rtol"
                )
                raise LinAlgError(
                    f"cg did not converge: after {used} iterations the relative residual is {worst:.2e}, and rtol "
                    f"is {rtol:g}. {advice}, or check whether the matrix is singular."
                )
            r = torch.where(unfinished, r / length, 0).to(b.dtype)
            goal = (rtol / 2 / error).clamp(4 * problem.eps, 0.5).to(b.dtype)
            step, count = self._correction(r, goal, maxiter - used)
            x, used = self._project(x.addcmul_(length, step.double())), used + count

    def _correction(self, r: Tensor, goal: Tensor, budget: int) -> tuple[Tensor, int]:
        """Flexible CG, which also takes a preconditioner that is not quite a fixed linear map.

        An iteration has one halo exchange and two reductions.
        """
        problem = self.problem
        x, p = torch.zeros_like(r), self._project(self.precondition(r))
        rz, rr = problem.dots((r, p), (r, r))
        active = rr > goal.square()
        for iteration in range(1, budget + 1):
            q = problem.apply(p)
            (curvature,) = problem.dots((p, q))
            bent, step = active & (curvature <= 0), _ratio(rz, curvature, active)
            x.addcmul_(step, p)
            z = self._project(self.precondition(self._project(r.addcmul_(step, q, value=-1))))
            rz, rr, zq = problem.dots((r, z), (r, r), (z, q))
            active = active & (rr > goal.square())
            going, indefinite = torch.stack([active.any(), bent.any()]).tolist()
            if indefinite:
                raise _indefinite(f"iteration {iteration} met a direction p with pᵀWp ≤ 0")
            if not going:
                return x, iteration
            p = z.addcmul_(_ratio(zq, curvature, active), p, value=-1)
        return x, budget

    def _require_bounded(self, x: Tensor, b: Tensor) -> None:
        """An x this large solves only the rounding errors of a singular matrix."""
        problem = self.problem
        pivots = problem.pivots.masked_fill(problem.pivots == 0, 1)
        out, into = problem.dots((x * pivots, x), (b / pivots, b))
        growth = float((out / into).nan_to_num(0).max().sqrt())
        if growth >= min(1e14, 1 / problem.eps):
            raise LinAlgError(
                f"The matrix is singular to the precision of {problem.dtype}: x is {growth:.1e} times as large as "
                f"b. {_ANCHOR}"
            )


def _ratio(a: Tensor, b: Tensor, active: Tensor) -> Tensor:
    return (a / b * active).nan_to_num(0, 0, 0)


def _indefinite(sign: str) -> LinAlgError:
    return LinAlgError(
        f"A sharded solve needs a positive definite matrix, but this one is indefinite or singular: {sign}. "
        f"{_ONE_PROCESS}"
    )
