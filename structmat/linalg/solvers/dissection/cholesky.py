"""Cholesky on a dissection's fronts: with A = L Lᴴ, a front keeps the one block [L⁻ᴴ, −A⁻¹ B]."""

from __future__ import annotations

import torch
from torch import Tensor

from ...._util.memory import empty
from ...singular import require_regular
from ...solver import Unsolved
from ...system import System
from ..direct import refined
from .factors import Dissection
from .fronts import Plan

_PANEL = 256


class NotDefinite(Unsolved):
    """A pivot was not positive."""


class Cholesky(Dissection):
    """For symmetric matrices. `diagonal` is that of L."""

    whole = False

    def __init__(self, system: System, plan: Plan) -> None:
        self.kernel_pivots = 0 if system.dtype.is_complex else 1024
        super().__init__(system, plan, system.symmetric_values)
        if not (self.diagonal.is_meta or (self.diagonal.real > 0).all()):
            raise NotDefinite
        require_regular(system, self.solve)
        system.forget()

    def _factor(self, fronts: Tensor, own: int, diagonal: Tensor, left: Tensor, right: Tensor) -> Tensor:
        lower, failed = torch.linalg.cholesky_ex(fronts[:, :own, :own].mH)
        diagonal.copy_((lower.diagonal(0, 1, 2) * (failed == 0)[:, None]).view(diagonal.shape))
        identity = torch.eye(own, dtype=fronts.dtype, device=fronts.device)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
        coupling = inverse @ fronts[:, :own, own:]
        right[..., :own], right[..., own:] = inverse.mH, (inverse.mH @ coupling).neg_()
        rest = fronts[:, own:, own:]
        update = empty(rest.shape, fronts)
        if not self.has_kernels or rest.shape[-1] <= _PANEL:
            return torch.baddbmm(rest, coupling.mH, coupling, alpha=-1, out=update)
        for first in range(0, rest.shape[-1], _PANEL):  # kernels read only the upper triangle
            rows, cols = slice(first, first + _PANEL), slice(first, None)
            for front, y, out in zip(rest, coupling, update, strict=True):
                torch.addmm(front[rows, cols], y[:, rows].mH, y[:, cols], alpha=-1, out=out[rows, cols])
        return update

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        if self.system.traits.closely_symmetric:
            return self.substitute(b)
        x, is_met = refined(self.system, self.substitute, b, transpose)
        if not is_met:  # where refinement is slow, the two matrices' determinants differ too
            raise Unsolved("The matrix is symmetric only to rounding, and the difference decides x.")
        return x

    def sample(self, noise: Tensor) -> Tensor:
        return self.substitute(noise, both_ways=False)

    def slogdet(self) -> tuple[Tensor, Tensor]:
        logs = 2 * self.form.copies * self.diagonal.real.log().sum(-1)
        return torch.ones_like(logs), logs
