"""What the solvers of least squares share."""

from __future__ import annotations

import math
from abc import abstractmethod

import torch
from torch import Tensor

from ...normal_equations import NormalEquations
from ...solver import Info, Options, Solver
from ..krylov.iterative import expects_iterations, iteration_seconds

# Iterations in each pass, as a guess. A method that needs many more runs out of time, and a direct one takes over.
_ITERATIONS = 300
# A difference this far below its terms has lost too many digits.
_CANCELLED = 1e-5


def iterative_cost(system: NormalEquations, options: Options) -> float:
    if expects_iterations(options) or options.method == "iterative":
        return 0
    return 2 * _ITERATIONS * iteration_seconds(system, options)


class Augmented(Solver):
    """The inverse of the symmetric matrix [[I, A], [Aᵀ, −P]]. From f above g it gives f − A x above x.

    So (AᵀA + P) x = Aᵀf − g. The caller's own problem has g = 0, and only derivatives have another. Where x is not
    unique, it is the pseudo-inverse.
    """

    system: NormalEquations
    info = Info("direct")
    #: Whether x is known to be unique.
    is_unique = True
    #: Whether a second `minimise` takes little time beside making the solver.
    is_direct = True

    @abstractmethod
    def minimise(self, f: Tensor, g: Tensor, guess: Tensor | None, strict: bool) -> Tensor:
        """x."""

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        # Each column is scaled to 1, so that nothing underflows when it is squared.
        system, scale = self.system, self.system.largest(b)
        wanted = scale.isfinite() & (scale > 0)
        f, g = (part.contiguous() for part in torch.where(wanted, b / scale, 0).tensor_split([system.m], 1))
        x = self.minimise(f, g, None if guess is None else torch.where(wanted, guess / scale, 0), strict)
        if strict and math.isnan(self.info.residual):
            ratios = system.norm(system.residual(x, f, g)) / system.norm(system.times(f, True))
            self.info = Info(self.info.method, self.info.iterations, float(ratios.nan_to_num(0, 0).max()))
        r = f - system.times(x)
        if self.is_direct and system.is_penalised:
            r = self._mended(r, x, g)
        return torch.cat([r, x], 1).mul_(scale)  # NaN where b is not finite

    def _mended(self, r: Tensor, x: Tensor, g: Tensor) -> Tensor:
        """Under a small penalty r cancels, and derivatives divide it by that penalty. Aᵀr − P x = g restores it."""
        system, info = self.system, self.info
        if not (system.largest(r) < _CANCELLED * system.largest(system.times_magnitudes(x.abs()))).any():
            return r
        step = self.minimise(
            torch.zeros_like(r), g - system.times(r, True) + system.penalty.apply(x), None, False
        )
        self.info = info
        return r - system.times(step)
