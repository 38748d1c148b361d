"""LU on a dissection's fronts, which keep [A⁻¹, −A⁻¹ B] and [I, −(C A⁻¹)ᵀ].

Rows are exchanged only among a front's own pivots, which keeps the plan fixed but does not ensure stability. So a
trial solve tests the factors, and each solve is refined and checked.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...singular import require_anchored, require_regular
from ...solver import Unsolved
from ...system import System
from ..direct import ROUNDING, obstacle_of, refined, residual_of
from .factors import Dissection
from .fronts import Plan

# Where the diagonal dominates by this much, nothing grows and a solve needs no check.
_SAFE_DOMINANCE = 1e-3
# A small pivot magnifies rounding once in a solve, and twice in the inverse's entries. So where a solve misses an
# equation by this share, they may be wrong by 1e-8.
_FOR_ENTRIES = 1e-12


class LU(Dissection):
    """For matrices that are not positive definite. `diagonal` is that of U, negated where rows were exchanged."""

    whole, kernel_pivots = True, 128

    def __init__(self, system: System, plan: Plan) -> None:
        super().__init__(system, plan, system.values)
        self.obstacle = obstacle_of(system)
        if not (self.diagonal.isfinite() & (self.diagonal != 0)).all():
            require_anchored(system, suspect=True)
            raise Unsolved("Nested dissection met a zero pivot, and could not exchange its row.")
        require_regular(system, self.substitute, is_stable=False)

    def _factor(self, fronts: Tensor, own: int, diagonal: Tensor, left: Tensor, right: Tensor) -> Tensor:
        # Rows are scaled by powers of two, so that their units do not decide the pivots.
        scales = fronts[:, :own].abs().amax(-1, keepdim=True).log2_().round_().neg_().exp2_()
        rows = fronts[:, :own] * scales
        factors, exchanges = _lu_factor(rows[..., :own])
        pivots = factors.diagonal(0, 1, 2) / scales[..., 0]
        stayed = exchanges == torch.arange(1, own + 1, device=fronts.device)
        diagonal.copy_(torch.where(stayed, pivots, -pivots).view(diagonal.shape))
        targets = torch.cat([scales[..., 0].diag_embed(), -rows[..., own:]], -1)
        right.copy_(torch.linalg.lu_solve(factors, exchanges, targets))
        left[..., :own] = torch.eye(own, dtype=fronts.dtype, device=fronts.device)
        left[..., own:] = (fronts[:, own:, :own] @ right[..., :own]).neg_().mT
        return torch.baddbmm(fronts[:, own:, own:], fronts[:, own:, :own], right[..., own:]).contiguous()

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        system = self.system
        if system.traits.dominance >= _SAFE_DOMINANCE:
            return self.substitute(b, transpose)
        x, is_met = refined(system, self.substitute, b, transpose)
        if not is_met:  # then beside x's largest value, which is all that exchanging any rows would ensure
            scale = system.line_sizes(transpose) * system.largest(x) + b.abs()
            if (error := residual_of(system, x, b, transpose, scale)[1]) > ROUNDING:
                raise Unsolved(
                    f"Refining the LU of a nested dissection left the relative residual {error:.1e}."
                )
        return x

    def inverse_entries(self) -> Tensor:
        """They cannot be refined, so a trial solve must meet every equation without that."""
        system = self.system
        if system.traits.dominance < _SAFE_DOMINANCE:
            x = self.substitute(b := system.noise() * system.sizes.sqrt())
            error = residual_of(system, x, b, False, system.apply_magnitudes(x.abs()) + b.abs())[1]
            if error > _FOR_ENTRIES:
                raise Unsolved(f"The LU of a nested dissection left the relative residual {error:.1e}.")
        return super().inverse_entries()

    def sample(self, noise: Tensor) -> Tensor:
        """Its `obstacle` is the caller's to report."""
        return torch.full_like(noise, torch.nan)

    def slogdet(self) -> tuple[Tensor, Tensor]:
        signs = self.diagonal.sgn().prod(-1).sgn()
        return signs, self.form.copies * self.diagonal.abs().log().sum(-1)


def _lu_factor(matrices: Tensor) -> tuple[Tensor, Tensor]:
    if not matrices.is_cpu:
        return torch.linalg.lu_factor_ex(matrices)[:2]
    # With MKL, torch's batched LU fails once `set_num_threads` has been called.
    factors, exchanges, _ = zip(*map(torch.linalg.lu_factor_ex, matrices), strict=True)
    return torch.stack(factors), torch.stack(exchanges)
