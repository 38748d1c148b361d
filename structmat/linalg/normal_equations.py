"""A least-squares problem as its solvers see it: the system AᵀA + P, which is never formed here."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from .._util.cache import cached
from ..builders.bands import toeplitz
from ..kernels import product
from ..kernels.prepared import Prepared
from ..operator.arithmetic import Matrix, entries
from ..pattern import Pattern
from ..pattern.structure import Structure
from .system import OVERFLOWED, System, Traits


class NormalEquations(System):
    """Its own pattern and θ are the penalty's, which is zero unless it `is_penalised`.

    `data` is A, of shape `(m, n)`, with one row of θ for each matrix or one for all.
    """

    def __init__(self, data: Matrix, penalty: System, is_penalised: bool) -> None:
        super().__init__(penalty.pattern, penalty.backend, penalty.theta, None, penalty.dtype)
        self.data, self.penalty, self.is_penalised, self.m = data, penalty, is_penalised, data[0].shape[0]
        self._structure, self._values = data[0]._structure, data[1].squeeze(0)
        self._prepared = Prepared(self._values)
        # However A is rounded, AᵀA stays semidefinite, so only the precision of the work counts.
        self.is_listable, self.eps = False, torch.finfo(self.theta.dtype).eps

    @property
    def work(self) -> int:
        each = 2 * min(self._structure.n_terms, 200 * (self._structure.n_params + self.m + self.n))
        return each + self.penalty.work

    @property
    def is_ridge(self) -> bool:
        """Whether the penalty is a multiple of the identity, by its pattern."""
        return self.pattern is cached(self.data[0], identity_on_columns)

    def which(self, matrix: int) -> str:
        name = "AᵀA + penalty" if self.is_penalised else "AᵀA"
        return f"{name}, for matrix {matrix} of the batch," if self.numbers else name

    def times(self, x: Tensor, transpose: bool = False) -> Tensor:
        """A·x or Aᵀ·x."""
        return self._prepared.product(self._structure, self.backend, self._values, x, -2, transpose)

    def _plus_penalty(self, y: Tensor, x: Tensor) -> Tensor:
        return self.penalty.apply(x).add_(y) if self.is_penalised else y

    def apply(self, x: Tensor, transpose: bool = False) -> Tensor:
        return self._plus_penalty(self.times(self.times(x), True), x)

    def residual(self, x: Tensor, f: Tensor, g: Tensor) -> Tensor:
        """Aᵀf − g − (AᵀA + P) x. It subtracts before it applies Aᵀ, so its errors are those of A and not of AᵀA."""
        return self._plus_penalty(self.times(self.times(x) - f, True), x).add_(g).neg_()

    @cached_property
    def _single(self) -> Prepared:
        return Prepared(self._values.float())

    def apply_roughly(self, x: Tensor) -> Tensor:
        """With A in single precision. The penalty's differences are still taken in θ's."""
        A = self._structure, self.backend, self._single.theta
        y = self._single.product(*A, self._single.product(*A, x.float(), -2, False), -2, True)
        return self.penalty.apply(x).add_(y)

    @cached_property
    def _magnitudes(self) -> tuple[Structure, Prepared]:
        """Projections and blurs are their own, and keep their layout."""
        structure = cached(self._structure, Structure.magnitudes)
        is_own = structure is self._structure and not (self._values.numel() and self._values.min() < 0)
        return structure, self._prepared if is_own else Prepared(self._values.abs())

    def times_magnitudes(self, x: Tensor, transpose: bool = False) -> Tensor:
        """|A|·x or |A|ᵀ·x, or a bound on it."""
        structure, prepared = self._magnitudes
        return prepared.product(structure, self.backend, prepared.theta, x, -2, transpose)

    def apply_magnitudes(self, x: Tensor, transpose: bool = False) -> Tensor:
        return self.times_magnitudes(self.times_magnitudes(x), True).add_(self.penalty.apply_magnitudes(x))

    @cached_property
    def diagonal(self) -> Tensor:
        """It only scales, so where terms share an entry, the sum of their squares will do."""
        structure, values = self._structure, self._values
        if not cached(structure, _has_only_signs) and not structure.terms.is_described:
            pattern, values = entries(self.data[0], values, self.backend)
            structure = pattern._structure
        ones = self.theta.new_ones(self.count, self.m, 1)
        squares = product(
            cached(structure, Structure.magnitudes), self.backend, values.square(), ones, -2, True
        )
        return squares.add_(self.penalty.diagonal)

    def dominance(self, by_columns: bool) -> Tensor:
        return self.theta.new_full((self.count, 1, 1), -1)

    @cached_property
    def traits(self) -> Traits:
        if self.anywhere(~self.sizes.isfinite()).any():
            raise ValueError(OVERFLOWED)
        return Traits(laplacian=False, regular=False, dominance=-1)


def identity_on_columns(pattern: Pattern) -> Pattern:
    return toeplitz(pattern.shape[1], [0])


def _has_only_signs(structure: Structure) -> bool:
    return structure.terms.has_only_signs()
