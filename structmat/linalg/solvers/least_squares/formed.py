"""For a sparse A of full rank: factor AᵀA + P by a direct method, and refine x with the residual of A itself.

Each step gains the digits that the factors have left, so x ends as accurate as if AᵀA had never been formed. A wide
A without a penalty takes A Aᵀ in its place.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.linalg import LinAlgError

from ...._util.cache import cached
from ...._util.memory import memory_size
from ....operator import Operator
from ....pattern import Pattern
from ...normal_equations import NormalEquations
from ...solver import OUT_OF_MEMORY, Info, Method, Options, Unsolved
from ...system import System
from ..auto import factor_seconds, make_factors
from .augmented import Augmented, iterative_cost

# Without a penalty, an AᵀA within this factor of singular is left to the methods that can find the rank.
_MARGIN = 1000
# The seconds for each pair of terms that meet in AᵀA, with a share of planning the product. Unless A is made of
# diagonals the pairs are listed, which takes longer, and so many bytes each.
_PAIR_SECONDS, _LISTED_SECONDS, _LISTED_BYTES = 3e-8, 1e-7, 300


def _is_wide(system: NormalEquations) -> bool:
    return system.m < system.n and not system.is_penalised


def _tall(system: NormalEquations) -> Pattern:
    return system.data[0].T if _is_wide(system) else system.data[0]


def _pairs(pattern: Pattern) -> float:
    return float(np.square(pattern._structure.terms.row_counts(pattern.shape[0]), dtype=float).sum())


def _is_banded(pattern: Pattern) -> bool:
    runs = pattern._structure.terms.explicit().as_runs()
    return runs is not None and runs.is_diagonal


def _formed(system: NormalEquations) -> System:
    A = Operator(_tall(system), system.data[1], backend=system.backend)
    matrix = A.T @ A
    if system.is_penalised:
        matrix = Operator(system.pattern, system.theta, backend=system.backend) + matrix
    pattern, theta = matrix._matrix()
    formed = System(pattern, system.backend, theta, None, theta.dtype)
    formed.limit /= 1 if system.is_penalised else _MARGIN
    return formed


def _cost(system: NormalEquations, options: Options) -> float:
    """The factors are estimated only if forming the matrix is quick enough for that to matter."""
    pairs = cached(_tall(system), _pairs)
    forming, iterating = (
        _PAIR_SECONDS * pairs,
        iterative_cost(system, Options("auto", columns=options.columns)),
    )
    if forming <= iterating and not cached(_tall(system), _is_banded):
        forming = _LISTED_SECONDS * pairs if 8 * _LISTED_BYTES * pairs < memory_size() else math.inf
    try:
        return 2 * forming if forming > iterating else 2e-3 + forming + factor_seconds(_formed(system))
    except OUT_OF_MEMORY:
        return math.inf


class Formed(Augmented):
    def __init__(self, system: NormalEquations, options: Options) -> None:
        self.system, self.is_unique = system, not _is_wide(system)
        try:
            self.inner = make_factors(_formed(system))
        except LinAlgError as error:
            if system.is_penalised:
                # The SVD can still tell so small a ridge from none. It cannot for a penalty of another kind.
                kind = Unsolved if system.is_ridge else type(error)
                raise kind(f"lstsq could not factor AᵀA + penalty. {error}") from None
            raise Unsolved("AᵀA is singular or nearly so, so A may not have full rank.") from None
        if self.inner.obstacle:
            raise Unsolved(
                "lstsq needs AᵀA + penalty to be positive definite, but it is indefinite. Use a positive semidefinite "
                "penalty."
            )

    def minimise(self, f: Tensor, g: Tensor, guess: Tensor | None, strict: bool) -> Tensor:
        system, self.info = self.system, Info("direct")
        if self.is_unique:
            return self._refined(
                torch.zeros_like(g), lambda x: self.inner.solve(system.residual(x, f, g), False)
            )

        def correct(y: Tensor) -> Tensor:
            return self.inner.solve(system.times(g - system.times(y, True)), False)

        target = f if strict else f - self._refined(torch.zeros_like(f), correct)
        return self._refined(
            torch.zeros_like(g),
            lambda x: system.times(self.inner.solve(target - system.times(x), False), True),
        )

    def _refined(self, x: Tensor, correction: Callable[[Tensor], Tensor]) -> Tensor:
        """Until a step is rounding, or no longer shrinks."""
        largest, before = self.system.largest, math.inf
        while True:
            x.add_(step := correction(x))
            change = float((largest(step) / largest(x)).nan_to_num(0).max())
            if not self.system.eps**0.6 < change < before / 2:
                return x
            before = change


METHOD = Method("direct", "direct", lambda system, options: True, _cost, Formed)
