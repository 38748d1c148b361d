"""Laplacians, and their sums and multiples, on the θ of the weights that they were made from.

The source has the negated weights and the degrees as parameters, so its layout is that of the weights. The map
sums the degrees. A degree that was a parameter would be rounded, and its error would act as a leak at every node.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..structure import Structure
from .mapped import Mapped, substitute
from .runs import Runs, concatenate
from .storage import CONSTANT, Explicit


class ThetaSlice(NamedTuple):
    """The next `size` parameters of θ, and what the source gets for them.

    That is the parameters themselves, or with `weights` their negatives and then that structure's row sums.
    If the weights had constants, their last parameter stands for those, and is θ's parameter `unit` or else 1.
    """

    size: int
    weights: Structure | None = None
    unit: int = CONSTANT
    is_passed_on: bool = True

    @property
    def has_unit(self) -> bool:
        return self.weights is not None and self.weights.n_params > self.size

    @property
    def n_values(self) -> int:
        if self.weights is None:
            return self.size * self.is_passed_on
        return self.weights.n_params + self.weights.shape[0]


@dataclass(frozen=True, eq=False)
class WithDegrees(Mapped):
    slices: tuple[ThetaSlice, ...]
    has_degrees = True

    @staticmethod
    def slices_of(parts: Sequence[Structure | int]) -> tuple[ThetaSlice, ...]:
        """For these structures' θ, one after another. A number stands for so many plain parameters."""
        found: list[ThetaSlice] = []
        for part in parts:
            first = sum(piece.size for piece in found)
            if isinstance(part, Structure) and isinstance(part.terms, WithDegrees):
                found += [s._replace(unit=s.unit + first * (s.unit != CONSTANT)) for s in part.terms.slices]
                continue
            size = part if isinstance(part, int) else part.n_params
            follows_plain = found and found[-1] == ThetaSlice(found[-1].size)
            found.append(ThetaSlice(size + (found.pop().size if follows_plain else 0)))
        return tuple(found)

    def structure(self) -> Structure:
        return Structure(self.source.shape, sum(piece.size for piece in self.slices), self)

    @cached_property
    def n_terms(self) -> int:
        return self.explicit().n_terms

    @property
    def has_constants(self) -> bool:
        return self.source.has_constants or any(s.has_unit and s.unit == CONSTANT for s in self.slices)

    def state(self) -> dict[str, Any]:
        slices = [(size, weights and weights.state(), *rest) for size, weights, *rest in self.slices]
        return {"degrees": (self.source.state(), slices)}

    def derived(self, source: Structure, n_params: int) -> Structure:
        return self.with_source(source).structure()

    def map(self) -> Explicit:
        parts: list[Explicit] = []
        place = first = 0
        for piece in self.slices:
            size, weights, unit, is_passed_on = piece
            parts.append(Runs.of((place, 0, first), (1, 0, 1), size * is_passed_on, -1.0 if weights else 1.0))
            if weights is not None:
                terms = weights.terms.explicit().shifted(place + weights.n_params, 0, 0)
                parts.append(terms.with_params(np.where(terms.params == size, unit, terms.params + first)))
                parts.append(Runs.of((place + size, 0, unit), (1, 0, 0), piece.has_unit, -1.0))
            place, first = place + piece.n_values, first + size
        return concatenate(parts)

    def explicit(self) -> Explicit:
        return substitute(self.source.terms.explicit(), self.map())

    def with_constants_on(self, param: int) -> WithDegrees:
        slices = [s._replace(unit=param) if s.has_unit and s.unit == CONSTANT else s for s in self.slices]
        passes = self.source.has_constants
        source = self.source.without_constants() if passes else self.source
        skipped = ThetaSlice(param - sum(s.size for s in slices), is_passed_on=False)
        return WithDegrees(source, (*slices, *[skipped][: skipped.size], ThetaSlice(1, is_passed_on=passes)))
