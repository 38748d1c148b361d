"""Choosing from the table: the cheapest row that applies, and the next if it fails."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

from torch import Tensor

from ..solver import (
    OUT_OF_MEMORY,
    Attempt,
    Factored,
    FamilyFailed,
    Method,
    Options,
    OutOfTime,
    Solver,
    Unsolved,
)
from ..system import System
from ..tracing import NEEDS_VALUES
from . import METHODS
from .free_nodes import on_free_nodes
from .nullspace import NullspaceSolver


def method_names() -> tuple[str, ...]:
    """What `method=` may be."""
    return tuple(dict.fromkeys(["auto", *(row.family for row in METHODS), *(row.name for row in METHODS)]))


def make_solver(system: System, options: Options) -> Solver:
    if system.device.type == "meta" and options.nullspace:
        raise NotImplementedError(NEEDS_VALUES)
    make = functools.partial(on_free_nodes, make=AutoSolver)
    return NullspaceSolver(system, options, make) if options.nullspace else make(system, options)


def make_factors(system: System, nullspace: str | None = None, must_pivot: bool = False) -> Factored:
    factors = make_solver(system, Options("direct", nullspace=nullspace, must_pivot=must_pivot)).factors
    assert factors is not None
    return factors


def factor_seconds(system: System) -> float:
    """The estimated time of `make_factors` for one matrix."""
    options = Options("direct")
    return min(row.cost(system, options) for row in _selected(options) if row.applies(system, options))


def _selected(options: Options, table: list[Method] | None = None) -> list[Method]:
    return [row for row in table or METHODS if options.method in ("auto", row.family, row.name)]


class AutoSolver(Solver):
    """The rows that `options.method` selects, in turn, until one succeeds. Later solves start with that one."""

    row: Method
    current: Solver

    def __init__(self, system: System, options: Options, table: list[Method] | None = None) -> None:
        self.system, self.options = system, options
        rows = _selected(options, table)
        if system.device.type == "meta":
            rows = [row for row in rows if row.stays_on_device and row.applies(system, options)]
            if not rows:
                raise NotImplementedError(NEEDS_VALUES)
        #: The rows that are left, each with whether it has run out of time.
        self.rows = dict.fromkeys(rows, False)
        self._move_on(None)

    @property
    def factors(self) -> Factored | None:
        return self.current.factors

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        try:
            x = self.current.solve(b, transpose, guess, strict)
        except (Unsolved, *OUT_OF_MEMORY) as error:
            return self._move_on(error.with_traceback(None), b, transpose, guess, strict)
        self.info = self.current.info
        return x

    def _move_on(self, error: Exception | None, *problem: Any) -> Any:
        """Make the next solver, and solve the problem, if any. If all fail, nothing has changed."""
        rows, row, failures = self.rows, None if error is None else self.row, {}
        attempts = self.attempts
        while True:
            if row is not None and error is not None:
                rows, failures[row.family] = _after(rows, row, error), error
                attempts += (Attempt(row.name, str(error) or type(error).__name__),)
            row, seconds = self._cheapest(rows)
            if row is None and not failures:
                row = next(iter(rows))
            elif row is None:
                errors = list(failures.values())
                error = next((error for error in reversed(errors) if isinstance(error, Unsolved)), errors[0])
                raise copy.copy(error)  # one that this frame holds would make a cycle, and keep the system
            try:
                solver = row.make(self.system, self.options._replace(seconds=seconds))
                x = solver.solve(*problem) if problem else None
            except (Unsolved, *OUT_OF_MEMORY) as failure:
                error = failure.with_traceback(None)
            else:
                self.rows, self.row, self.current, self.info = rows, row, solver, solver.info
                self.attempts = attempts
                return x

    def _cheapest(self, rows: dict[Method, bool]) -> tuple[Method | None, float]:
        """The row to try, and its time limit: the cost of the cheapest row of another family.

        So a method whose estimate was wrong at worst doubles the time. The batch's size plays no part.
        """
        system, options, costs = self.system, self.options, {}
        for row, was_slow in rows.items():
            if row.applies(system, options):
                costs[row] = math.inf if was_slow else row.cost(system, options)
                if costs[row] == 0 or (row.stays_on_device and system.device.type != "cpu"):
                    return row, math.inf
        ranked = sorted(costs, key=lambda row: (costs[row], rows[row]))
        rivals = [costs[row] for row in ranked if row.family != ranked[0].family]
        return next(iter(ranked), None), min(rivals, default=math.inf)


def _after(rows: dict[Method, bool], failed: Method, error: Exception) -> dict[Method, bool]:
    """The rows that are left after a failure."""
    if isinstance(error, OutOfTime):
        return {row: was_slow or row.family == failed.family for row, was_slow in rows.items()}
    if isinstance(error, (FamilyFailed, *OUT_OF_MEMORY)):
        return {row: was_slow for row, was_slow in rows.items() if row.family != failed.family}
    return {row: was_slow for row, was_slow in rows.items() if row is not failed}
