"""Which solver runs. This is the one place that knows the rule of `method="auto"`.

Solvers are imported where they are made, because they load SciPy and Numba.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from .._util.cache import cached
from .._util.memory import memory_size, require_memory
from ..kernels import resolve
from ..pattern import Pattern
from ..pattern.structure import Structure
from ..pattern.terms import COL, ROW, require_terms
from . import costs
from .combined import OUT_OF_MEMORY, ByWidth, Fallback, Pieces
from .problem import Problem
from .solver import Factored, Options, Solver, Unsolved
from .tracing import NEEDS_VALUES

METHODS = ("auto", "triangular", "direct", "iterative", "cg", "bicgstab", "gmres")

# SuperLU is given no more than this many entries of a factor, unless the caller insists on it.
MAX_FACTOR_ENTRIES = 10**8
# On a CPU, fewer nodes than this in a batch are factored sooner by SuperLU.
DISSECT_FROM = 2000
# At these sizes its sparser factor also repays its making, in a loop of solves with several right-hand sides.
_SPARSER_PAYS = range(2000, 8000)
# A triangle with at least this share of n² entries is solved as a dense one.
DENSE_SHARE = 1 / 8


def make_solver(problem: Problem, options: Options, columns: int = 1) -> Solver:
    """For about `columns` right-hand sides a matrix."""
    method, side = options.method, triangle(problem.pattern)
    if problem.device.type == "meta" and (
        side or options.nullspace or method not in ("auto", "direct") or not _is_grid(problem)
    ):
        raise NotImplementedError(NEEDS_VALUES)
    if options.nullspace:
        from .nullspace import Floating

        return Floating(problem, options, functools.partial(make_solver, columns=columns))
    if side and method in ("auto", "triangular"):
        resolve("numba", "cpu")
        from .triangular import DenseTriangle, SparseTriangle

        dense = problem.pattern.nnz >= DENSE_SHARE * problem.n**2
        return (DenseTriangle if dense else SparseTriangle)(problem, side == "upper")
    if method == "auto":
        return _auto(problem, options, columns)
    # The real form of a complex triangle has 2×2 blocks on its diagonal, so it is factored.
    if method in ("direct", "triangular"):
        return _direct(problem, options.reused, insist=True)
    return _iterative(problem, options)


def _auto(problem: Problem, options: Options, columns: int) -> Solver:
    """The method that should be sooner done, and the other if it fails. The batch's size plays no part."""
    options = options._replace(method="iterative", lenient=options.lenient or options.rtol is None)
    direct = functools.partial(_direct, problem, options.reused, insist=False)
    iterative = functools.partial(_iterative, problem, options)
    if options.preconditioner != "auto":
        return Fallback(iterative, direct)
    on_card = _is_grid(problem) and problem.device.type != "cpu"
    if not (options.reused or on_card):
        seconds = factor_cost(problem).total(columns)
        if seconds > costs.iterative_seconds(problem.pattern, columns):
            # Iterations get the time that a factorisation would take, so at worst that time is doubled.
            allowance = max(200, seconds / costs.iteration_seconds(problem.pattern, columns) / 2)
            if options.maxiter is not None or allowance > 10_000:
                return Fallback(iterative, direct)
            brief = functools.partial(_iterative, problem, options._replace(maxiter=int(allowance)))
            return Fallback(brief, direct, iterative)
    with contextlib.suppress(Unsolved, *OUT_OF_MEMORY):
        return direct()
    return iterative()


def _iterative(problem: Problem, options: Options) -> Solver:
    from .iterative import Iterative

    return Iterative(problem, options)


class _Way(NamedTuple):
    """A direct solver, with what it keeps for each matrix and what there is, in bytes."""

    make: Callable[[Problem], Factored]
    cost: costs.Cost
    kept: float
    memory: int


def _direct(problem: Problem, reused: bool, insist: bool) -> Factored:
    """Factors that take up to half of the memory, or all of it if the caller insists."""
    if _is_grid(problem) and (problem.device.type != "cpu" or problem.count * problem.n >= DISSECT_FROM):
        with contextlib.suppress(Unsolved):
            factors = _in_pieces(problem, _dissection(problem, insist), insist)
            if reused and problem.device.type == "cpu" and problem.count * problem.n in _SPARSER_PAYS:
                return ByWidth(factors, functools.partial(_superlu, problem, True))
            return factors
    return _superlu(problem, insist)


def _superlu(problem: Problem, insist: bool) -> Factored:
    resolve("numba", "cpu")
    from .direct import Direct

    require_terms(problem.pattern._structure.n_terms, "Factoring this matrix", 200)
    cost = costs.superlu_cost(problem.pattern)
    if not insist and cost.entries > MAX_FACTOR_ENTRIES:
        raise MemoryError(f"A factor with {cost.entries:.1e} entries is too large. Use method='iterative'.")
    kept = 12 * cost.entries + 100 * problem.pattern.nnz
    return _in_pieces(
        problem, _Way(Direct, cost._replace(workspace=0) if insist else cost, kept, memory_size()), insist
    )


def _dissection(problem: Problem, insist: bool) -> _Way:
    from .dissection import Dissection
    from .fronts import Plan

    on_cuda = problem.device.type == "cuda"
    memory = torch.cuda.get_device_properties(problem.device).total_memory if on_cuda else memory_size()
    rough = costs.grid_cost(problem.pattern)
    _require_room(2 * rough.entries, memory, insist)
    if problem.device.type == "cpu":
        resolve("numba", "cpu")
    if not (problem.traits.symmetric and problem.traits.positive_diagonal):
        raise Unsolved("Nested dissection needs a symmetric matrix with a positive diagonal.")
    plan = cached(problem.pattern, Plan, problem.device)
    cost = costs.dissection_cost(plan.flops, plan.n_values, plan.largest)
    if cost.seconds > 1 + 100 * rough.seconds:
        raise Unsolved("The entries do not follow the grid.")
    return _Way(Dissection, cost, 8 * (plan.n_values + 2 * problem.pattern.nnz), memory)


def _in_pieces(problem: Problem, way: _Way, insist: bool) -> Factored:
    """As many matrices at a time as fit."""
    each = way.kept + way.cost.workspace
    _require_room(each, way.memory, insist)
    size = max(1, int(min(way.memory / 2 / each, 10 * MAX_FACTOR_ENTRIES / max(1, way.cost.entries))))
    if size >= problem.count:
        return way.make(problem)
    size = max(1, size // 2)
    return Pieces(problem, way.make, size, int((way.memory / 2 - size * each) / (size * way.kept)))


def _require_room(size: float, memory: int, insist: bool) -> None:
    advice = "Use solve with method='iterative'."
    require_memory(size, "The factors of this matrix", advice, memory if insist else memory // 2)


def _is_grid(problem: Problem) -> bool:
    grid = problem.pattern._notes.grid
    return grid is not None and grid.n_nodes == problem.n and problem.is_listable and not problem.given.is_mps


def factor_cost(problem: Problem) -> costs.Cost:
    """Of one matrix. It is infinite if even the entries do not fit."""
    if _is_grid(problem):
        return costs.grid_cost(problem.pattern)
    if 200 * problem.pattern._structure.n_terms > memory_size():
        return costs.Cost(np.inf, np.inf, np.inf)
    return costs.superlu_cost(problem.pattern)


def triangle(pattern: Pattern) -> str:
    """`"lower"`, `"upper"`, or `""` for a pattern with entries on both sides of the diagonal."""
    return cached(pattern._structure, _triangle)


def _triangle(structure: Structure) -> str:
    terms = structure.terms.explicit()
    offsets = np.concatenate([end[COL] - end[ROW] for end in (terms.first, terms.last)])
    return "lower" if (offsets <= 0).all() else "upper" if (offsets >= 0).all() else ""
