"""The iterative solver, on any device: Krylov corrections, each checked against the true residual."""

from __future__ import annotations

import contextlib
import functools

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from ..kernels import product
from ..operator.arithmetic import diagonal
from .assembly import Assembly
from .bicgstab import bicgstab
from .cg import NotDefinite, conjugate_gradients
from .gmres import gmres
from .krylov import Correction, Method, norm
from .problem import Options, Problem, Solver, precise
from .singular import ADVICE, require_anchored

METHODS: dict[str, Method] = {"cg": conjugate_gradients, "bicgstab": bicgstab, "gmres": gmres}
DEFAULT_RTOL = {torch.float32: 1e-6, torch.float64: 1e-10}
# After this many corrections in a row without progress, more iterations will not help.
_PATIENCE = 3


class Iterative(Solver):
    """Corrections are found in θ's dtype. x and its residual are kept in float64, so float32 refines."""

    def __init__(self, problem: Problem, options: Options) -> None:
        self.problem, self.method = problem, options.method
        theta = problem.theta.clone()  # a fused optimiser changes it unseen by autograd
        self.thetas = {theta.dtype: theta, precise(theta).dtype: precise(theta)}
        self.eps = torch.finfo(theta.dtype).eps
        self.rtol = options.rtol or DEFAULT_RTOL[theta.dtype]
        self.maxiter = max(1000, min(10 * problem.n, 100_000)) if options.maxiter is None else options.maxiter
        self.fixed = None if problem.fixed is None else problem.fixed[..., None]
        pivots = diagonal(problem.pattern, theta, problem.backend)[..., None]
        if self.fixed is not None:
            pivots = pivots.masked_fill(self.fixed, 1)
        self.jacobi = torch.where((pivots == 0).any(-2, keepdim=True), 1, 1 / pivots)
        if self._has_zero_sums(pivots):
            require_anchored(Assembly(problem))
        self.obstacle = None
        if self.method in ("cg", "iterative"):
            if not self._is_symmetric():
                self.obstacle = "not symmetric"
            elif (pivots <= 0).any():
                self.obstacle = f"indefinite or singular: its diagonal holds {float(pivots.min()):g}"

    def _free(self, x: Tensor) -> Tensor:
        return x if self.fixed is None else x.masked_fill_(self.fixed, 0)

    def _apply(self, x: Tensor, transpose: bool) -> Tensor:
        """x is zero at the fixed nodes."""
        problem = self.problem
        return self._free(
            product(problem.pattern._structure, problem.backend, self.thetas[x.dtype], x, -2, transpose)
        )

    def _has_zero_sums(self, pivots: Tensor) -> bool:
        """A loose test on the device, which spares most matrices the exact one on the CPU."""
        ones = self._free(torch.ones_like(pivots))
        sums = torch.minimum(self._apply(ones, False).abs(), self._apply(ones, True).abs())
        return bool(self._free(sums <= 1000 * self.eps * pivots.abs()).any())

    def _is_symmetric(self) -> bool:
        noise = torch.randn(self.problem.n, 1, generator=torch.Generator().manual_seed(0), device="cpu")
        root = precise(self.jacobi.abs().sqrt())
        probe = self._free(root * noise.to(root))
        y, mirrored = root * self._apply(probe, False), root * self._apply(probe, True)
        return bool((norm(y - mirrored) <= 64 * self.eps * (norm(y) + norm(probe / root))).all())

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None) -> Tensor:
        if self.method == "cg" and self.obstacle:
            raise NotDefinite(
                f"method='cg' needs a symmetric positive definite matrix, but this one is {self.obstacle}. Use "
                "method='direct', 'bicgstab' or 'gmres'."
            )
        if self.method != "iterative":
            return self._refine(self.method, b, transpose, guess)
        with contextlib.suppress(LinAlgError if self.obstacle else NotDefinite):
            return self._refine("bicgstab" if self.obstacle else "cg", b, transpose, guess)
        return self._refine("gmres", b, transpose, guess)

    def _refine(self, method: str, b: Tensor, transpose: bool, guess: Tensor | None) -> Tensor:
        # Each column is scaled to 1, so that tiny gradients do not underflow when they are squared.
        target = self._free(precise(b).clone())
        scale = target.abs().amax(-2, keepdim=True)
        wanted = scale.isfinite() & (scale > 0)
        target = torch.where(wanted, target / scale, 0)
        size = norm(target).clamp(min=1)
        x = torch.zeros_like(target) if guess is None else self._free(torch.where(wanted, guess / scale, 0))
        apply = functools.partial(self._apply, transpose=transpose)
        used, stalls, best = 0, 0, torch.full_like(size, torch.inf)
        while True:
            r = target - apply(x)
            left = norm(r)
            error = (left / size).nan_to_num(torch.inf, torch.inf)
            unfinished = error > self.rtol
            if not unfinished.any():
                self._require_bounded(x, target)
                return (x * scale).to(b.dtype)  # NaN where b is not finite
            stalls = 0 if (unfinished & (error < 0.999 * best)).any() else stalls + 1
            best = torch.minimum(best, error)
            if used >= self.maxiter or stalls >= _PATIENCE or error.isinf().any():
                raise self._failure(method, float(error.max()), used)
            r = torch.where(unfinished, r / left, 0).to(b.dtype)
            goal = (0.5 * self.rtol / error).clamp(min=4 * self.eps, max=0.5).to(b.dtype)
            step, count = METHODS[method](Correction(apply, self.jacobi, r, goal, self.maxiter - used))
            x.addcmul_(left, step.to(x.dtype))
            used += count

    def _require_bounded(self, x: Tensor, b: Tensor) -> None:
        """An x this large solves only the rounding errors of a singular matrix."""
        root = self.jacobi.abs().sqrt()
        growth = (norm(x / root) / norm(b * root)).nan_to_num(0)
        if growth.max() >= self.problem.condition_limit:
            raise LinAlgError(
                f"{self.problem.which(int(growth.amax((1, 2)).argmax()))} is singular to the precision of "
                f"{self.problem.theta.dtype}: x is {float(growth.max()):.1e} times as large as b. {ADVICE}"
            )

    def _failure(self, method: str, error: float, used: int) -> LinAlgError:
        advice = "Raise maxiter or rtol" if used >= self.maxiter else "It has stopped falling, so raise rtol"
        return LinAlgError(
            f"{method} did not converge: after {used} iterations the relative residual is {error:.2e}, and "
            f"rtol is {self.rtol:g}. {advice}, or use method='direct', which also tells whether the matrix is "
            "singular."
        )
