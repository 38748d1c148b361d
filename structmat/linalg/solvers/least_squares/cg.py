"""With a penalty: conjugate gradients on AᵀA + P, through its products."""

from __future__ import annotations

import torch
from torch import Tensor

from ...normal_equations import NormalEquations
from ...solver import Method, Options, Preconditioner
from ..krylov.cg import conjugate_gradients
from ..krylov.iterative import Iterative
from .augmented import Augmented, iterative_cost
from .preconditioning import preconditioner_for


class NormalCG(Augmented):
    def __init__(self, system: NormalEquations, options: Options) -> None:
        # After a fixed few steps x depends on the preconditioner, which then must not change from call to call.
        chosen = Preconditioner(torch.clone) if options.best_effort else preconditioner_for(system)
        options = options._replace(preconditioner=lambda _: chosen, lenient=options.rtol is None)
        self.system, self.inner = system, Iterative(system, options, "cg", conjugate_gradients)

    def minimise(self, f: Tensor, g: Tensor, guess: Tensor | None, strict: bool) -> Tensor:
        x = self.inner.solve(self.system.times(f, True).sub_(g), False, guess, strict)
        self.info = self.inner.info
        return x


METHOD = Method("cg", "iterative", lambda system, options: system.is_penalised, iterative_cost, NormalCG)
