"""Cholesky factors of matrices on a grid, by nested dissection, as batched dense algebra on any device.

A front [[A, B], [Bᵀ, C]] with A = L Lᵀ hands C − Bᵀ A⁻¹ B to its parent, and keeps [L⁻ᵀ, −A⁻¹ B]. So each sweep
of a solve is one product per group. On a CPU, kernels take the small fronts and the substitution.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ...._util.cache import cached
from ...._util.memory import empty
from ....operator.arithmetic import scale_rows
from ...entries import mirror_places, take
from ...singular import require_anchored, require_regular
from ...solver import Factored, Unsolved
from ...system import System
from ..direct import refined
from .fronts import Group, Plan, group_values

# On a CPU, BLAS is faster than our kernel for a front with more pivots than this.
KERNEL_PIVOTS = 256
_PANEL = 256


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu"


class Dissection(Factored):
    """For symmetric matrices. It raises `Unsolved` if one is not positive definite."""

    def __init__(self, system: System) -> None:
        self.system, self.plan = system, cached(system.pattern, Plan, system.device)
        self.has_kernels = has_kernels(system.device)
        values, plan = system.symmetric_values, self.plan
        self.blocks = {g: empty((system.count, g.count, g.pivots, g.size), values) for g in plan.groups}
        # The diagonal of L. Until then it holds the 1 of the padding's and the fixed nodes' rows.
        self.roots = 1 - self._to_slots(system.ones)[..., 0]
        for part in self._parts():
            self._eliminate(plan.groups[0], part)
        if not (values.is_meta or (self.roots > 0).all()):
            require_anchored(system)
            raise Unsolved("Nested dissection needs a positive definite matrix.")
        require_regular(system, self.solve)
        system.forget()

    def _parts(self) -> list[slice]:
        """The matrices, as many at a time as make a group of a good size."""
        step = max(1, group_values(self.system.device) // self.plan.largest)
        return [slice(first, first + step) for first in range(0, self.system.count, step)]

    def _eliminate(self, group: Group, part: slice) -> Tensor:
        """Factor a group and all below it. Returns its Schur complements, of which the upper triangles count."""
        updates, own = [self._eliminate(child, part) for child in group.children], group.pivots
        values, roots = self.system.symmetric_values[part], self.roots[part, group.own_slots]
        block = self.blocks[group][part]
        if self.has_kernels:
            from . import frontal

            if (
                own <= (KERNEL_PIVOTS if len(values) * group.count > 1 else KERNEL_PIVOTS // 2)
                and group.is_narrow
            ):
                return frontal.eliminate(group, updates, values, roots, block)
        fronts = empty((len(values), group.count, group.size, group.size), values).zero_()
        flat = fronts.flatten(1)
        if self.has_kernels:
            frontal.extend(fronts, group, updates)
        else:
            for child, update in zip(group.children, updates, strict=True):
                flat.scatter_add_(1, _in_parent(child, group, len(flat)), update.flatten(1))
        updates.clear()
        flat.scatter_add_(1, group.spots.long().expand(len(flat), -1), take(values, group.places))
        fronts = fronts.flatten(0, 1)
        fronts.diagonal(0, 1, 2)[:, :own] += roots.reshape(-1, own)

        lower, failed = torch.linalg.cholesky_ex(fronts[:, :own, :own].mT)
        roots.copy_((lower.diagonal(0, 1, 2) * (failed == 0)[:, None]).reshape(roots.shape))
        identity = torch.eye(own, dtype=values.dtype, device=values.device)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
        coupling = inverse @ fronts[:, :own, own:]
        block[..., :own] = inverse.mT.unflatten(0, block.shape[:2])
        block[..., own:] = (inverse.mT @ coupling).neg_().unflatten(0, block.shape[:2])
        update = empty((len(fronts), group.ring, group.ring), values)
        if self.has_kernels:  # they read only the upper triangle, so panels can leave most of the rest out
            for first in range(0, group.ring, _PANEL):
                rows, rest = slice(first, first + _PANEL), slice(first, None)
                for front, y, out in zip(fronts[:, own:, own:], coupling, update, strict=True):
                    torch.addmm(front[rows, rest], y[:, rows].T, y[:, rest], alpha=-1, out=out[rows, rest])
        else:
            torch.baddbmm(fronts[:, own:, own:], coupling.mT, coupling, alpha=-1, out=update)
        return update.unflatten(0, block.shape[:2])

    def _to_slots(self, x: Tensor) -> Tensor:
        work = x.new_zeros(len(x), self.plan.n_slots, x.shape[-1])
        return work.index_copy_(1, self.plan.slots, x)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        if self.system.traits.closely_symmetric:
            return self._substitute(b)
        return refined(self.system, self._substitute, b, transpose)

    @cached_property
    def _sweeps(self) -> Callable[[Tensor, bool], Tensor]:
        from .sweeps import Sweeps

        return Sweeps(self.plan, self.blocks)

    def sample(self, noise: Tensor) -> Tensor:
        return self._substitute(noise, False)

    def _substitute(self, b: Tensor, both_ways: bool = True) -> Tensor:
        """L⁻ᵀ L⁻¹ b, or only L⁻ᵀ b."""
        if self.system.fixed is not None:
            b = self.system.free(b.clone())
        if self.has_kernels:
            return self._sweeps(b, both_ways)
        work = self._to_slots(b)
        for group in reversed(self.plan.groups) if both_ways else ():
            own = work[:, group.own_slots]
            change = self.blocks[group].mT @ own.unflatten(1, (group.count, -1))
            own.zero_()
            work.index_add_(1, group.slots.flatten(), change.flatten(1, 2))
        for group in self.plan.groups:
            known = work.index_select(1, group.slots.flatten()).unflatten(1, group.slots.shape)
            work[:, group.own_slots] = (self.blocks[group] @ known).flatten(1, 2)
        return work.index_select(1, self.plan.slots)

    def slogdet(self) -> tuple[Tensor, Tensor]:
        logs = 2 * self.roots.log().sum(-1)
        return torch.ones_like(logs), logs

    def inverse_entries(self) -> Tensor:
        mirrors = mirror_places(self.system.pattern, self.system.device)
        result = self.roots.new_zeros(self.system.count, len(mirrors) + 1)
        for part in self._parts():
            self._invert(
                self.plan.groups[0], part, result.new_empty(len(result[part]), 1, 0, 0), result[part]
            )
        # A fixed node's row is one of the identity, so only its diagonal entry must be cleared.
        system, values = self.system, result[:, :-1]
        if system.fixed is None:
            return values
        return scale_rows(system.entries, values, system.ones[..., 0], True, system.backend)[1]

    def _invert(self, group: Group, part: slice, ring: Tensor, result: Tensor) -> None:
        """From the inverse on a group's rings, that at the entries of the group and of all below it."""
        block, own = self.blocks[group][part], group.pivots
        across = block[..., own:] @ ring
        rows = torch.cat([torch.cat([block[..., :own], across], -1) @ block.mT, across], -1)
        found = take(rows.flatten(1), group.spots - group.spots // group.size**2 * (group.ring * group.size))
        mirrors = mirror_places(self.system.pattern, self.system.device)
        for places in (group.places, mirrors.index_select(0, group.places)):
            result.scatter_(1, places.long().expand_as(found), found)
        if group.children:
            fronts = empty((*rows.shape[:2], group.size, group.size), rows)
            fronts[:, :, :own], fronts[:, :, own:, :own], fronts[:, :, own:, own:] = rows, across.mT, ring
            for child in group.children:
                self._invert(child, part, self._restrict(fronts, child, group), result)

    def _restrict(self, fronts: Tensor, child: Group, group: Group) -> Tensor:
        if self.has_kernels:
            from .frontal import restrict

            return restrict(fronts, child)
        rings = fronts.flatten(1).gather(1, _in_parent(child, group, len(fronts)))
        return rings.unflatten(1, (child.count, child.ring, child.ring))


def _in_parent(child: Group, group: Group, matrices: int) -> Tensor:
    """Where each value of the child's ring × ring blocks lies in the group's flattened fronts."""
    rows = torch.add(child.above, child.parents, alpha=group.size)
    return torch.add(child.above[:, None], rows[..., None], alpha=group.size).view(1, -1).expand(matrices, -1)
