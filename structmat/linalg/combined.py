"""Solvers made of others: one method after another, and a batch in pieces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .problem import Problem
from .solver import Factored, Solver, Unsolved

OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)


class Fallback(Solver):
    """Each solver in turn, until one succeeds. Later solves start with that one."""

    def __init__(self, *makers: Callable[[], Solver]) -> None:
        self.makers, self.place = makers, 0
        self.current: Solver | None = None

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        failures = []
        for place in range(self.place, len(self.makers)):
            try:
                solver = self.current if place == self.place and self.current else self.makers[place]()
                x = solver.solve(b, transpose, guess, strict)
            except (Unsolved, *OUT_OF_MEMORY) as error:
                failures.append(error.with_traceback(None))
                continue
            self.place, self.current, self.info = place, solver, solver.info
            return x
        raise next((error for error in reversed(failures) if isinstance(error, Unsolved)), failures[0])


class ByWidth(Factored):
    """One factorisation, and for several right-hand sides at a time another, which is made when first needed."""

    def __init__(self, first: Factored, make_second: Callable[[], Factored]) -> None:
        self.first, self.second = first, functools.cache(make_second)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        return (self.first if b.shape[-1] == 1 else self.second()).solve(b, transpose)

    def solve_columns(self, b: Tensor, count: int, transpose: bool) -> Tensor:
        return (self.first if count == 1 else self.second()).solve_columns(b, count, transpose)

    def slogdet(self) -> tuple[Tensor, Tensor]:
        return self.first.slogdet()

    def inverse_entries(self) -> Tensor:
        return self.first.inverse_entries()

    def inverse_diagonal(self) -> Tensor:
        return self.first.inverse_diagonal()

    def colour(self, noise: Tensor) -> Tensor:
        return self.first.colour(noise)


class Pieces(Factored):
    """`size` matrices at a time. The first `kept` pieces keep their factors, and the rest factor on each use."""

    def __init__(self, problem: Problem, make: Callable[[Problem], Factored], size: int, kept: int) -> None:
        self.problem, self.make = problem, make
        self.parts = [slice(first, first + size) for first in range(0, problem.count, size)]
        self.kept = [make(problem.part(part)) for part in self.parts[: max(0, kept)]]

    def _each(self, use: Callable[[Factored, slice], Any]) -> Tensor:
        results = []
        for number, part in enumerate(self.parts):
            solver = self.kept[number] if number < len(self.kept) else self.make(self.problem.part(part))
            self.obstacle = self.obstacle or solver.obstacle
            results.append(use(solver, part))
            del solver
        return torch.cat(results)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        return self._each(lambda solver, part: solver.solve(b[part], transpose))

    def slogdet(self) -> tuple[Tensor, Tensor]:
        both = self._each(lambda solver, _: torch.stack(solver.slogdet(), 1))
        return both[:, 0], both[:, 1]

    def inverse_entries(self) -> Tensor:
        return self._each(lambda solver, _: solver.inverse_entries())

    def inverse_diagonal(self) -> Tensor:
        return self._each(lambda solver, _: solver.inverse_diagonal())

    def colour(self, noise: Tensor) -> Tensor:
        return self._each(lambda solver, part: solver.colour(noise[part]))
