"""With a penalty: conjugate gradients on AᵀA + P, through its products."""

from __future__ import annotations

import torch
from torch import Tensor

from ...normal_equations import NormalEquations
from ...preconditioners import jacobi
from ...solver import Method, Options, Preconditioner
from ..krylov.cg import conjugate_gradients
from ..krylov.iterative import Iterative
from .augmented import Augmented, iterative_cost


def _preconditioner(system: NormalEquations) -> Preconditioner:
    """The diagonal, where it varies widely. It would spread the one eigenvalue that a ridge has where A is blind."""
    low, high = system.diagonal.aminmax(dim=1)
    is_even = (system.is_ridge and system.m < system.n) or (high <= 4 * low).all()
    return Preconditioner(torch.clone) if is_even else jacobi.make(system)


class NormalCG(Augmented):
    def __init__(self, system: NormalEquations, options: Options) -> None:
        self.system = system
        options = options._replace(
            preconditioner=lambda _: _preconditioner(system), lenient=options.rtol is None
        )
        self.inner = Iterative(system, options, "cg", conjugate_gradients)

    def minimise(self, f: Tensor, g: Tensor, guess: Tensor | None, strict: bool) -> Tensor:
        x = self.inner.solve(self.system.times(f, True).sub_(g), False, guess, strict)
        self.info = self.inner.info
        return x


METHOD = Method("cg", "iterative", lambda system, options: system.is_penalised, iterative_cost, NormalCG)
