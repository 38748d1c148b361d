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
        return torch.cat([f - system.times(x), x], 1).mul_(scale)  # NaN where b is not finite
