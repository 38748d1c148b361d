"""Factors by nested dissection, as batched dense algebra on any device: what Cholesky and LU share.

A front [[A, B], [C, D]] hands the *update* D − C A⁻¹ B to its parent. With A⁻¹ = R Sᵀ it keeps two blocks,
`right` = [R, −A⁻¹ B] and `left` = [S, −(C A⁻¹)ᵀ]. So each sweep of a solve is one product per group: up the tree
with leftᵀ, and down with right. On a CPU, kernels take the small fronts and the substitution.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._util.memory import empty
from ....operator.arithmetic import scale_rows
from ...entries import take
from ...solver import Factored
from ...system import System
from ..forms import form_of
from .fronts import Plan
from .groups import Group

# From this many pivots on, BLAS can share a front out among threads.
_SHARED_FROM = 128


class Blocks(dict[Group, Tensor]):
    """Each group's `(matrices, count, pivots, size)`, in one allocation, which is large enough for huge pages."""

    def __init__(self, plan: Plan, like: Tensor) -> None:
        self.count, self.flat = len(like), empty((len(like) * plan.n_values,), like)

    def __missing__(self, group: Group) -> Tensor:
        own = self.flat.narrow(0, self.count * group.first_value, self.count * group.n_values)
        return self.setdefault(group, own.view(self.count, group.count, group.pivots, group.size))


class _InverseFronts(NamedTuple):
    """The inverse on a group's fronts, as the blocks [[corner, across], [below, ring]]. The pivots come first."""

    corner: Tensor
    across: Tensor
    below: Tensor
    ring: Tensor


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu"


class Dissection(Factored):
    """It factors these `values` of the system. A failure shows in `diagonal`, which the subclass checks."""

    #: Whether both triangles of a front count. If not, `left` is `right`, and stands for its conjugate.
    whole: bool
    #: On a CPU, BLAS is faster than our kernel for fronts with more pivots than this.
    kernel_pivots: int

    def __init__(self, system: System, plan: Plan, values: Tensor) -> None:
        self.system, self.plan, self.form = system, plan, form_of(system)
        self.has_kernels, values = has_kernels(system.device), self.form.values(values)
        values = F.pad(values, (0, 1)) if self.whole or plan.has_gaps else values.contiguous()
        self.right = Blocks(plan, values)
        self.left = Blocks(plan, values) if self.whole else self.right
        #: One pivot per slot. Until it is found, 1 for the padding and the fixed nodes, and else 0.
        self.diagonal = values.new_ones(system.count, plan.n_slots)
        self.diagonal.index_copy_(1, plan.slots, (1 - system.ones[:, : self.form.n, 0]).to(values.dtype))
        for part in self._parts():
            if self.has_kernels:
                self._eliminate_in_waves(part, values[part])
            else:
                self._eliminate(plan.groups[0], part, values[part])

    @abstractmethod
    def _factor(self, fronts: Tensor, own: int, diagonal: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """Fill in the last three from a batch of fronts with `own` pivots, and return their updates."""

    def _parts(self) -> list[slice]:
        return [
            slice(first, first + self.plan.batch) for first in range(0, self.system.count, self.plan.batch)
        ]

    def _eliminate_in_waves(self, part: slice, values: Tensor) -> None:
        from .cpu.frontal import Updates

        updates = Updates(self.plan.schedule, self.whole)
        results = self.diagonal[part], self.left.flat, self.right.flat, self.system.count, part.start
        for number, wave in enumerate(self.plan.schedule.waves(self.kernel_pivots)):
            # With few fronts, the kernel would leave threads idle.
            is_few = 2 * len(values) * len(wave.jobs) <= max(2, torch.get_num_threads())
            is_alone = number and is_few and wave.pivots > min(_SHARED_FROM, self.kernel_pivots // 2)
            if wave.small and not is_alone:
                updates.eliminate(wave, values, *results)
            for group in wave.large + wave.small if is_alone else wave.large:
                fronts = empty((len(values), group.count, group.size, group.size), values)
                updates.extend(fronts, group)
                updates.keep(group, self._finish(fronts, group, part, values))
                del fronts

    def _eliminate(self, group: Group, part: slice, values: Tensor) -> Tensor:
        """Factor a group and all below it. Returns its updates."""
        updates = [self._eliminate(child, part, values) for child in group.children]
        fronts = values.new_zeros(len(values), group.count, group.size, group.size)
        for child in group.children:
            fronts.flatten(1).scatter_add_(
                1, _in_parent(child, group, len(values)), updates.pop(0).flatten(1)
            )
        return self._finish(fronts, group, part, values)

    def _finish(self, fronts: Tensor, group: Group, part: slice, values: Tensor) -> Tensor:
        """Add the entries to fronts that have their children's updates, and factor them. Returns their own."""
        flat, own, diagonal = fronts.flatten(1), group.pivots, self.diagonal[part, group.own_slots]
        left, right = self.left[group][part], self.right[group][part]
        flat.scatter_add_(1, group.spots.long().expand(len(flat), -1), take(values, group.places))
        if self.whole:
            flat.scatter_add_(1, _mirrored_spots(group).expand(len(flat), -1), take(values, group.mirrors))
        fronts, diagonal = fronts.flatten(0, 1), diagonal.unflatten(1, (group.count, own))
        fronts.diagonal(0, 1, 2)[:, :own] += diagonal.flatten(0, 1)
        update = self._factor(fronts, own, diagonal, left.flatten(0, 1), right.flatten(0, 1))
        return update.unflatten(0, right.shape[:2])

    @cached_property
    def _sweeps(self) -> Callable[[Tensor, bool, bool], Tensor]:
        from .cpu.sweeps import Sweeps

        return Sweeps(self.plan, self.left.flat, self.right.flat, self.system.count)

    def substitute(self, b: Tensor, transpose: bool = False, both_ways: bool = True) -> Tensor:
        """The two sweeps, or only the one down the tree."""
        if self.system.fixed is not None:
            b = self.system.free(b.clone())
        sweeps = self._sweeps if self.has_kernels else self._plain_sweeps
        return self.form.through(sweeps, b, transpose and self.whole, both_ways)

    def _plain_sweeps(self, b: Tensor, transpose: bool, both_ways: bool) -> Tensor:
        """The first set of slots has b and then x, and the second what lies between the sweeps."""
        plan, (up, down) = self.plan, (self.right, self.left) if transpose else (self.left, self.right)
        work = b.new_zeros(len(b), 2 * plan.n_slots, b.shape[-1])
        ends, between = work.chunk(2, 1)
        (ends if both_ways else between).index_copy_(1, plan.slots, b)

        def own(x: Tensor, group: Group) -> Tensor:
            return x[:, group.own_slots].unflatten(1, (group.count, -1))

        for group in reversed(plan.groups) if both_ways else ():
            block = up[group].mT if self.whole else up[group].mH
            if group.ring:
                work.index_add_(1, plan.staged_slots[group], (block @ own(ends, group)).flatten(1, 2))
            else:
                torch.matmul(block, own(ends, group), out=own(between, group))
        for group in plan.groups:
            if group.ring:
                known = work.index_select(1, plan.staged_slots[group]).unflatten(1, group.slots.shape)
            torch.matmul(down[group], known if group.ring else own(between, group), out=own(ends, group))
        return ends.index_select(1, plan.slots)

    def inverse_entries(self) -> Tensor:
        system = self.system
        result = self.diagonal.new_zeros(system.count, self.plan.n_entries + 1)
        for part, group, (corner, across, below, _) in self._inverse_fronts():
            spots = group.spots - group.spots // group.size**2 * (group.ring * group.size)
            upper = take(torch.cat([corner, across], -1).flatten(1), spots)
            lower = (
                take(torch.cat([corner.mT, below.mT], -1).flatten(1), spots) if self.whole else upper.conj()
            )
            for places, found in ((group.places, lower), (group.mirrors, upper)):
                result[part].scatter_(1, places.long().expand_as(found), found)
        values = self.form.real_values(result[:, :-1].conj())
        if system.fixed is None:
            return values
        # A fixed node's row is one of the identity, so only its diagonal entry must be cleared.
        return scale_rows(system.entries, values, system.ones[..., 0], True, system.backend)[1]

    def inverse_diagonal(self) -> Tensor:
        result = torch.empty_like(self.diagonal)
        for part, group, inverse in self._inverse_fronts():
            result[part, group.own_slots] = inverse.corner.diagonal(0, 2, 3).flatten(1)
        return take(result, self.plan.slots).real.repeat(1, self.form.copies) * self.system.ones[..., 0]

    def _inverse_fronts(self) -> Iterator[tuple[slice, Group, _InverseFronts]]:
        for part in self._parts():
            nothing = self.diagonal.new_empty(len(self.diagonal[part]), 1, 0, 0)
            yield from self._invert(self.plan.groups[0], part, nothing)

    def _invert(
        self, group: Group, part: slice, ring: Tensor
    ) -> Iterator[tuple[slice, Group, _InverseFronts]]:
        """From the inverse on a group's rings, the inverse on its fronts and on all below it."""
        left, right, own = self.left[group][part], self.right[group][part], group.pivots
        left = left.mT if self.whole else left.mH
        across, corner = right[..., own:] @ ring, right[..., :own] @ left[..., :own, :]
        corner.flatten(0, 1).baddbmm_(across.flatten(0, 1), left[..., own:, :].flatten(0, 1))
        inverse = _InverseFronts(corner, across, ring @ left[..., own:, :] if self.whole else across.mH, ring)
        yield part, group, inverse
        if not group.children:
            return
        if self.has_kernels:
            from .cpu.frontal import restrict

            blocks = [block.contiguous().resolve_conj() for block in inverse]
            for child in group.children:
                yield from self._invert(child, part, restrict(blocks, child))
            return
        fronts = torch.cat([torch.cat(inverse[:2], -1), torch.cat(inverse[2:], -1)], -2).flatten(1)
        for child in group.children:
            rings = fronts.gather(1, _in_parent(child, group, len(fronts)))
            yield from self._invert(child, part, rings.unflatten(1, (child.count, child.ring, child.ring)))


def _in_parent(child: Group, group: Group, matrices: int) -> Tensor:
    """Where each value of the child's ring × ring blocks lies in the group's flattened fronts."""
    rows = torch.add(child.above, child.parents, alpha=group.size)
    return torch.add(child.above[:, None], rows[..., None], alpha=group.size).view(1, -1).expand(matrices, -1)


def _mirrored_spots(group: Group) -> Tensor:
    spots, size = group.spots.long(), group.size
    return torch.add(spots, spots % size - spots // size % size, alpha=size - 1)
