"""Nested dissection, for positive definite matrices on a grid: `ordering`, then `fronts`, then `cholesky`."""

from __future__ import annotations

import math

import torch

from ...._util.cache import cached
from ...._util.memory import memory_size
from ....kernels import resolve
from ....pattern import Pattern
from ...solver import Factored, Method, Options, Unsolved
from ...system import System
from ..direct import Estimate, in_pieces, require_room
from .cholesky import Dissection
from .fronts import Plan

# On a CPU, fewer nodes than this in a batch are not worth a plan.
DISSECT_FROM = 2000


def is_grid(system: System) -> bool:
    grid = system.pattern._metadata.grid
    return grid is not None and grid.n_nodes == system.n and system.is_listable and not system.theta.is_mps


def _applies(system: System, options: Options) -> bool:
    large = system.device.type != "cpu" or system.count * system.n >= DISSECT_FROM
    return large and is_grid(system) and system.traits.symmetric and system.traits.positive_diagonal


def _cost(system: System, options: Options) -> float:
    return grid_estimate(system.pattern).cost(options)


def _make(system: System, options: Options) -> Factored:
    on_cuda, rough = system.device.type == "cuda", grid_estimate(system.pattern)
    memory = torch.cuda.get_device_properties(system.device).total_memory if on_cuda else memory_size()
    require_room(2 * rough.entries, memory, options)
    if system.device.type == "cpu":
        resolve("numba", "cpu")
    plan = cached(system.pattern, Plan, system.device)
    estimate = _estimate(plan.flops, plan.n_values, plan.largest)
    if estimate.seconds > 1 + 100 * rough.seconds:
        raise Unsolved("The entries do not follow the grid.")
    kept = 8 * (plan.n_values + 2 * system.pattern.nnz)
    return in_pieces(Dissection, system, options, estimate, kept, memory)


METHOD = Method("direct", "direct", _applies, _cost, _make, stays_on_device=True)


def _estimate(flops: float, entries: float, front: float) -> Estimate:
    return Estimate(flops / 5e10 + 1.5e-8 * entries, entries, 24 * front)


def grid_estimate(pattern: Pattern) -> Estimate:
    """From the grid's shape, before any time goes into a plan."""
    grid = pattern._metadata.grid
    assert grid is not None
    _, second, *rest = sorted([*grid.shape, 1], reverse=True)
    reach = max((abs(step) for offset in grid.offsets for step in offset), default=1)
    thickness = math.prod(rest) * grid.n_nodes / math.prod(grid.shape)
    thickness = max(1, thickness) * reach * (1.6 if any(grid.periodic) else 1)
    entries = grid.n_nodes * thickness * reach * (10 + 4 * math.log2(max(1, second / thickness)))
    return _estimate(15 * grid.n_nodes * second * thickness**2 * reach, entries, (second * thickness) ** 2)
