"""Nested dissection: `grid_cuts` or `graph_cuts`, then `ordering` and `fronts`, and then `cholesky` or `lu`."""

from __future__ import annotations

import contextlib
import functools
import importlib.util

import numpy as np
import torch

from ...._util.arrays import Array
from ...._util.cache import cached
from ...._util.memory import memory_size
from ....kernels import resolve
from ....pattern import Pattern
from ...entries import indices_of
from ...singular import require_anchored
from ...solver import Factored, Method, Options, OutOfTime, Unsolved
from ...system import System
from ..direct import Estimate, in_pieces, require_room
from ..fill import graph_fill, grid_fill, grid_of
from ..forms import form_of
from .cholesky import Cholesky, NotDefinite
from .fronts import Plan
from .lu import LU
from .ordering import Tree

# On a CPU, fewer nodes than this in a batch are not worth a plan.
DISSECT_FROM = 2000
# A pattern is ordered once, and that time is spread over this many factorisations.
_USES = 4
# On an accelerator, `auto` does not factor a graph that would take a CPU more seconds than this.
_MOST_SECONDS = 10
# On an accelerator, a batch of so few nodes takes the time of its launches, so its root takes in the top levels.
_FEW_NODES, _WIDE_ROOT = 1 << 16, 400
# The levels of a tree are walked by recursion.
_DEEPEST = 200


@functools.cache
def has_metis() -> bool:
    return importlib.util.find_spec("pymetis") is not None


def _applies(system: System, options: Options) -> bool:
    on_cpu = system.device.type == "cpu"
    if options.must_pivot or not system.is_listable:
        return False
    if on_cpu and system.count * system.n < DISSECT_FROM:
        return False
    if grid_of(system) is not None:
        return True
    if not has_metis():
        return False
    if on_cpu:
        return not cached(form_of(system).pattern, _has_hubs)
    return options.method != "auto" or options.reused or rough_estimate(system).seconds <= _MOST_SECONDS


def _has_hubs(pattern: Pattern) -> bool:
    """Around them no cut is small, and minimum degree does better."""
    rows, cols, _ = indices_of(pattern)
    most = max(np.bincount(index).max(initial=0) for index in (rows, cols))
    return bool(most > max(100, 20 * len(rows) / pattern.shape[0]))


def _cost(system: System, options: Options) -> float:
    cost = rough_estimate(system).cost(options)
    if grid_of(system) is not None:
        return cost
    nodes = form_of(system).n
    return cost + (2e-3 + 5e-6 * nodes + 3e-7 * system.entries.nnz * (nodes / system.n) ** 2) / _USES


def _make(system: System, options: Options) -> Factored:
    if system.device.type == "cpu" or grid_of(system) is None:
        resolve("numba", "cpu")
    if system.traits.may_be_definite:
        with contextlib.suppress(NotDefinite):
            return _factor(Cholesky, system, options)
        require_anchored(system)
    return _factor(LU, system, options)


METHOD = Method("direct", "direct", _applies, _cost, _make, stays_on_device=True)


def _factor(kind: type[Cholesky | LU], system: System, options: Options) -> Factored:
    """What cannot fit is refused before its tables are made."""
    device, pattern, is_grid = system.device, form_of(system).pattern, grid_of(system) is not None
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else memory_size()
    rough = rough_estimate(system)
    if is_grid:
        require_room(2 * rough.entries, memory, options)
    else:
        tree, *sizes = cached(pattern, _cut_graph)
        pivots, rings = (size.astype(float) for size in sizes)
        fronts = pivots + rings
        counted = _estimate(system, kind.whole, 2 * pivots @ fronts**2, pivots @ fronts, fronts.max() ** 2)
        require_room(8 * counted.entries + counted.workspace, memory, options)
        if tree.depths.max() > _DEEPEST:
            raise Unsolved("The graph has no balanced cuts.")
        if counted.seconds > 2 * options.seconds:
            raise OutOfTime(
                f"The graph has no small cuts: its factors would have {counted.entries:.1e} values."
            )
    is_small = device.type != "cpu" and system.count * system.n <= _FEW_NODES
    plan = cached(pattern, _plan, is_grid, device, _WIDE_ROOT if is_small else 0)
    estimate = _estimate(system, kind.whole, plan.flops, plan.n_values, plan.largest)
    if is_grid and estimate.seconds > 1 + 100 * rough.seconds:
        raise Unsolved("The entries do not follow the grid.")
    kept = 8 * (estimate.entries + 2 * system.entries.nnz)
    return in_pieces(functools.partial(kind, plan=plan), system, options, estimate, kept, memory)


def _cut_graph(pattern: Pattern) -> tuple[Tree, Array, Array]:
    from .graph_cuts import cut_graph

    return cut_graph(pattern)


def _plan(pattern: Pattern, is_grid: bool, device: torch.device, root: int) -> Plan:
    return Plan(pattern, None if is_grid else cached(pattern, _cut_graph)[0], device, root)


def _estimate(system: System, whole: bool, flops: float, entries: float, front: float) -> Estimate:
    triangles = 2 if whole else 1
    workspace = 24 * front + 4 * entries * (system.device.type == "cpu")  # a CPU keeps a whole wave's updates
    estimate = Estimate(triangles * (flops / 5e10 + 1.5e-8 * entries), triangles * entries, workspace)
    return estimate.in_dtype_of(system)


def rough_estimate(system: System) -> Estimate:
    """Before any time goes into an ordering."""
    whole = not system.traits.may_be_definite
    if grid := grid_of(system):
        return _estimate(system, whole, *grid_fill(grid))
    pattern = form_of(system).pattern
    entries = graph_fill(pattern)
    return _estimate(system, whole, entries**2 / pattern.shape[0], entries, 0)
