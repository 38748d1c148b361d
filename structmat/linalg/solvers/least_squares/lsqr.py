"""Without a penalty: LSQR (Paige and Saunders, 1982), which works on A itself and stays in its row space.

A's least non-zero singular value cannot be estimated as an inverse's norm can. So by default it goes on until x
solves a problem that is within rounding of the one given, which is all that a dense method promises.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ...normal_equations import NormalEquations
from ...solver import Info, Method, Options, OutOfTime, Unsolved
from ..krylov.iterative import iteration_limit, tolerances_for
from .augmented import Augmented, iterative_cost

# The default tolerance, in rounding errors. The true residuals may be `_DRIFT` times that, beside the recurrences'.
_ROUNDINGS, _DRIFT = 8, 1000
_STRIDE = 8
# Beyond this power of ten, either way, the norm of AᵀA·x overflows or vanishes.
_MOST_DIGITS = 70

Product = Callable[[Tensor], Tensor]


class LSQR(Augmented):
    is_unique = is_direct = False

    def __init__(self, system: NormalEquations, options: Options) -> None:
        self.system, self.options, self.info = system, options, Info("lsqr", 0, 0.0)
        self.maxiter, self.is_hurried = iteration_limit(system, options, 100)
        self.rounding = _ROUNDINGS * system.eps
        probe = system.times(system.noise())
        powers = system.largest(probe).log10().nan_to_num(0, neginf=0).flatten()
        if abs(power := float(powers[powers.abs().argmax()])) > _MOST_DIGITS:
            raise Unsolved(
                f"lsqr needs A's largest entries to lie between 1e-{_MOST_DIGITS} and 1e{_MOST_DIGITS}, but they are "
                f"about 1e{power:.0f}. Scale A, or use method='direct'."
            )
        probe = system.times(probe, True)
        probe = (probe / system.largest(probe)).nan_to_num(0)
        #: About ‖A‖, by the power method.
        self.size = (system.norm(system.times(probe)) / system.norm(probe)).nan_to_num(0)

    def minimise(self, f: Tensor, g: Tensor, guess: Tensor | None, strict: bool) -> Tensor:
        """A guess's part in A's null space would stay in x, so only an unchecked solve starts from one."""
        if not strict and g.any():
            f = f - self._pseudo_inverse(g, True)
        if guess is None or not self.options.best_effort:
            return self._pseudo_inverse(f, False)
        x = guess + self._pseudo_inverse(f - self.system.times(guess), False)
        self.info = Info("lsqr", self.info.iterations)
        return x

    def _pseudo_inverse(self, b: Tensor, transpose: bool) -> Tensor:
        system, norm, rtol = self.system, self.system.norm, self.options.rtol
        forward, adjoint = (functools.partial(system.times, transpose=t) for t in (transpose, not transpose))
        given = torch.finfo(system.dtype).eps if rtol is None else rtol
        tolerance = max(given, self.rounding)
        x, used, is_done = self._iterate(forward, adjoint, b, tolerance, self.maxiter)
        if rtol is None and is_done and tolerance > self.rounding:
            # θ is in single precision. Go on to double's, unless that only fits the rounding errors of θ.
            step, more, _ = self._iterate(
                forward, adjoint, b - forward(x), self.rounding, self.maxiter - used, b
            )
            x, used = x + step * (norm(forward(step)) > tolerance * self.size * norm(step)), used + more
        left = norm(adjoint(b - forward(x)))
        self.info = Info("lsqr", used, float((left / norm(adjoint(b))).nan_to_num(0, 0).max()))
        allowed = max(2 * tolerance, _DRIFT * self.rounding) * self.size * (norm(b) + self.size * norm(x))
        if (is_done and (left <= allowed).all()) or (self.options.best_effort and not self.is_hurried):
            return x
        raise (OutOfTime if self.is_hurried else Unsolved)(
            f"lsqr did not converge: after {used} iterations ‖Aᵀ(b − A x)‖ / ‖Aᵀb‖ is {self.info.residual:.2e}, and "
            "the error cannot be vouched for. Raise maxiter or rtol, add a penalty, or use method='direct'."
        )

    def _iterate(
        self,
        forward: Product,
        adjoint: Product,
        b: Tensor,
        tolerance: float,
        budget: int,
        whole: Tensor | None = None,
    ) -> tuple[Tensor, int, bool]:
        """x, the iterations, and whether all columns have finished. b may be what is left of a `whole`.

        A column stops changing in the very iteration in which it finishes. Later ones would divide rounding errors
        by singular values that are rounding errors too.
        """
        norm, rtol = self.system.norm, self.options.rtol

        def unit(y: Tensor) -> tuple[Tensor, Tensor]:
            length = norm(y)
            return y.mul_(length.reciprocal().nan_to_num_(0, 0)), length

        u, left = unit(b.clone())
        v, alpha = unit(adjoint(u))
        x, w, pivot = torch.zeros_like(v), v.clone(), alpha
        start, first = left if whole is None else norm(whole), alpha * left

        def has_reached(level: float) -> Tensor:
            """Whether r is that small beside b, or Aᵀr beside ‖A‖ ‖r‖."""
            return (left <= level * start) | (pivot.abs() <= level * self.size)

        floor = tolerance if rtol is None else self.rounding
        active, earlier, compared, iteration = ~has_reached(floor), x.clone(), 0, 0
        while iteration < budget and (iteration % _STRIDE or active.any()):
            iteration += 1
            u, beta = unit(forward(v).addcmul_(alpha, u, value=-1))
            v, alpha = unit(adjoint(u).addcmul_(beta, v, value=-1))
            radius = torch.hypot(pivot, beta)
            cosine, sine = pivot / radius, beta / radius
            x.addcmul_(torch.where(active, cosine * left / radius, 0), w)
            w = torch.addcmul(v, torch.where(active, sine * alpha / radius, 0), w, value=-1)
            pivot, left = -cosine * alpha, sine * left
            active &= ~has_reached(floor)
            if rtol is not None and iteration % _STRIDE == 0 and 4 * iteration >= 5 * compared:
                # The error is estimated by how far x has moved in the last fifth of the iterations.
                largest = self.system.largest
                is_still = largest(x - earlier) <= tolerances_for(rtol)[1] / 10 * largest(x)
                active &= ~(is_still & has_reached(rtol) & (pivot.abs() * left <= rtol * first))
                earlier, compared = x.clone(), iteration
        return x, iteration, not active.any()


METHOD = Method("lsqr", "iterative", lambda system, options: not system.is_penalised, iterative_cost, LSQR)
