"""With a penalty: conjugate gradients on AᵀA + P, through its products."""

from __future__ import annotations

import torch
from torch import Tensor

from ...normal_equations import NormalEquations
from ...singular import ADVICE
from ...solver import Method, Options, Preconditioner
from ..krylov.cg import NotDefinite, conjugate_gradients
from ..krylov.correction import Krylov
from ..krylov.iterative import Iterative
from ..krylov.mixed import MixedCG
from .augmented import Augmented, iterative_cost
from .preconditioning import preconditioner_for

# From this many values in A on, a product waits for memory, and so is quicker in single precision.
MIXED_FROM = 1 << 19


class NormalCG(Augmented):
    is_direct = False

    def __init__(self, system: NormalEquations, options: Options) -> None:
        # After a fixed few steps x depends on the preconditioner, which then must not change from call to call.
        chosen = Preconditioner(torch.clone) if options.best_effort else preconditioner_for(system)
        options = options._replace(preconditioner=lambda _: chosen, lenient=options.rtol is None)
        is_mixed = (
            system.data[0].n_params >= MIXED_FROM and system.theta.itemsize == 8 and not options.best_effort
        )
        krylov: Krylov = MixedCG(system.apply_roughly) if is_mixed else conjugate_gradients
        self.system, self.inner = system, Iterative(system, options, "cg", krylov)

    def minimise(self, f: Tensor, g: Tensor, guess: Tensor | None, strict: bool) -> Tensor:
        try:
            x = self.inner.solve(self.system.times(f, True).sub_(g), False, guess, strict)
        except NotDefinite:
            raise NotDefinite(
                "lstsq needs AᵀA + penalty to be positive definite, but it is indefinite or singular. Use a positive "
                f"semidefinite penalty. {ADVICE}"
            ) from None
        self.info = self.inner.info
        return x


METHOD = Method("cg", "iterative", lambda system, options: system.is_penalised, iterative_cost, NormalCG)
