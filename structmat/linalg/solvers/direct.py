"""What the direct methods share: their estimates, fitting a batch into memory, and refinement."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._util.memory import require_memory
from ..solver import Factored, Options
from ..system import System

# One factorisation is given no more than this many entries of a factor, unless the caller insists on it.
MAX_FACTOR_ENTRIES = 10**8
#: A residual this small, beside the magnitudes that it is the sum of, is rounding.
ROUNDING = 1e-14


class Estimate(NamedTuple):
    """Of factoring one matrix, from its pattern alone."""

    seconds: float
    entries: float  # of the factor, in reals
    workspace: float  # in bytes, while it is made

    def in_dtype_of(self, system: System) -> Estimate:
        """From that of a real matrix."""
        return (
            Estimate(3 * self.seconds, 2 * self.entries, 2 * self.workspace)
            if system.dtype.is_complex
            else self
        )

    def cost(self, options: Options) -> float:
        """With the solves of a forward and a backward pass."""
        return self.seconds + 2e-9 * self.entries * (1 + options.columns / 4)


def require_room(size: float, memory: int, options: Options) -> None:
    """Factors may take half of the memory, or all of it if the caller insists on them."""
    room = memory // 2 if options.method == "auto" else memory
    require_memory(size, "The factors of this matrix", "Use solve with method='iterative'.", room)


def in_pieces(
    make: Callable[[System], Factored],
    system: System,
    options: Options,
    estimate: Estimate,
    kept: float,
    memory: int,
) -> Factored:
    """Factor as many matrices at a time as fit in `memory` bytes, if the factors of each keep `kept`."""
    each = kept + estimate.workspace
    require_room(each, memory, options)
    size = max(1, int(min(memory / 2 / each, 10 * MAX_FACTOR_ENTRIES / max(1, estimate.entries))))
    if size >= system.count:
        factors = make(system)
    else:
        size = max(1, size // 2)
        factors = Pieces(system, make, size, int((memory / 2 - size * each) / (size * kept)))
    factors.nbytes = kept
    return factors


class Pieces(Factored):
    """`size` matrices at a time. The first `kept` pieces keep their factors, and the rest factor on each use."""

    def __init__(self, system: System, make: Callable[[System], Factored], size: int, kept: int) -> None:
        self.system, self.make = system, make
        self.parts = [slice(first, first + size) for first in range(0, system.count, size)]
        self.kept = [make(system.part(part)) for part in self.parts[: max(0, kept)]]
        system.forget()

    def _each(self, use: Callable[[Factored, slice], Any]) -> Tensor:
        results = []
        for number, part in enumerate(self.parts):
            solver = self.kept[number] if number < len(self.kept) else self.make(self.system.part(part))
            self.obstacle = self.obstacle or solver.obstacle
            results.append(use(solver, part))
            del solver
        return torch.cat(results)

    def solve(self, b: Tensor, transpose: bool, guess: Tensor | None = None, strict: bool = False) -> Tensor:
        return self._each(lambda solver, part: solver.solve(b[part], transpose))

    def slogdet(self) -> tuple[Tensor, Tensor]:
        both = self._each(lambda solver, _: torch.stack(solver.slogdet(), 1))
        return both[:, 0], both[:, 1].real

    def inverse_entries(self) -> Tensor:
        return self._each(lambda solver, _: solver.inverse_entries())

    def sample(self, noise: Tensor) -> Tensor:
        return self._each(lambda solver, part: solver.sample(noise[part]))


def obstacle_of(system: System) -> str:
    """For matrices that were found not to be symmetric positive definite."""
    return "symmetric but not positive definite" if system.traits.symmetric else "not symmetric"


def residual_of(system: System, x: Tensor, b: Tensor, transpose: bool, scale: Tensor) -> tuple[Tensor, float]:
    """b − W x, and its largest share of `scale`."""
    r = system.free(b - system.apply(x, transpose))
    return r, float((r.abs() / scale.clamp(min=1e-290)).nan_to_num(0, 0).max())


def refined(
    system: System, substitute: Callable[[Tensor, bool], Tensor], b: Tensor, transpose: bool
) -> tuple[Tensor, bool]:
    """x for the matrix as given, from the factors of one that is near it.

    Also whether each equation is met at its own scale. It gives up when a step gains less than two digits.
    """
    x, before = substitute(b, transpose), math.inf
    while True:
        r, error = residual_of(system, x, b, transpose, system.apply_magnitudes(x.abs(), transpose) + b.abs())
        if not ROUNDING < error <= before / 100:
            return x, error <= ROUNDING
        x, before = x.add_(substitute(r, transpose)), error
