"""What `tie`, `scale`, `freeze` and `tie_orbits` make: each parameter of the source is a multiple of a new one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ..structure import Structure
from .listed import Listed
from .mapped import Mapped, substitute
from .runs import Runs
from .storage import CONSTANT, PARAM, Explicit, RowReader, Storage, are_ones, ones, require_finite

_MIN_RUN_LENGTH = 64


def renumbered(s: Structure, params: Array, scales: Array | None, n_params: int) -> Structure:
    """Parameter `k` becomes `params[k]`, or a constant, and its terms are multiplied by `scales[k]`.

    The result remembers `s`, unless its terms can be rewritten in the memory that they take now.
    """
    if s.has_degrees:  # no layout runs that map, and its source has entries that the terms may lack
        s = Structure(s.shape, s.n_params, s.terms.explicit())
    terms = Renumbered(s, params, ones(len(params)) if scales is None or are_ones(scales) else scales)
    terms = terms.in_one_map(exactly=True)
    if not math.isfinite(terms.largest_coefficient()):
        for piece in terms.pieces():
            require_finite(piece.coefs)
    remembers = s.terms.is_described or _runs_along_theta(s.terms.explicit())
    return Structure(s.shape, n_params, terms if remembers else terms.explicit(), s.distinct)


def _runs_along_theta(terms: Storage) -> bool:
    runs = terms.as_runs()
    return runs is not None and bool(runs.step[PARAM].any())


def renumbered_together(
    parts: Sequence[Structure], assemble: Callable[[Sequence[Structure]], Structure]
) -> Structure | None:
    """If some parts are renumbered runs: one map, in front of the assembled sources."""
    maps = [
        s.terms if isinstance(s.terms, Renumbered) and s.terms.source.terms.as_runs() else None for s in parts
    ]
    if not any(maps):
        return None
    params, scales, first = [], [], 0
    for part, own in zip(parts, maps, strict=True):
        numbers = own.params if own else np.arange(part.n_params)
        params.append(np.where(numbers == CONSTANT, CONSTANT, numbers + first))
        scales.append(own.scales if own else ones(part.n_params))
        first += part.n_params
    source = assemble([own.source if own else part for part, own in zip(parts, maps, strict=True)])
    return renumbered(source, np.concatenate(params), np.concatenate(scales), first)


@dataclass(frozen=True, eq=False)
class Renumbered(Mapped):
    """The source's parameter `k` is `scales[k] * θ[params[k]]`."""

    params: Array
    scales: Array

    @property
    def n_terms(self) -> int:
        return self.source.n_terms

    @property
    def has_constants(self) -> bool:
        return self.source.has_constants or bool(self.params.min(initial=0) < 0)

    def state(self) -> dict[str, Any]:
        scales = None if are_ones(self.scales) else self.scales
        return {"renumbered": (self.source.state(), self.params, scales)}

    def map(self) -> Listed:
        places = np.arange(len(self.params))
        return Listed(places, places, self.params, self.scales)

    def derived(self, source: Structure, n_params: int) -> Structure:
        has_few_terms = 8 * source.n_terms < source.n_params  # mapping all of θ for them would not pay
        if _runs_along_theta(self.source.terms) and (has_few_terms or not _runs_along_theta(source.terms)):
            # `normalize` orders its θ by how the terms are spelt out, and a derived pattern's are listed as ours are.
            return Structure(source.shape, n_params, self._applied(source.terms.listed()), source.distinct)
        return renumbered(source, self.params, self.scales, n_params)

    def in_one_map(self, exactly: bool = False) -> Renumbered:
        """With the source's own map taken in. `exactly` leaves that out if it would round a coefficient otherwise."""
        if not isinstance(self.source.terms, Renumbered):
            return self
        first = self.source.terms
        trained = first.params != CONSTANT
        params, scales = np.full_like(first.params, CONSTANT), np.ones(len(trained))
        params[trained], scales[trained] = (
            self.params[first.params[trained]],
            self.scales[first.params[trained]],
        )
        rounds = ((np.abs(scales) != 1) & (np.abs(first.scales) != 1)).any()
        if exactly and rounds and not first.source.terms.has_only_signs():
            return self
        with np.errstate(over="ignore"):
            scales *= first.scales
        return Renumbered(first.source, params, ones(len(scales)) if are_ones(scales) else scales).in_one_map(
            exactly
        )

    def _applied(self, terms: Explicit) -> Any:
        """For terms of the source with one parameter per item."""
        if not len(self.params):
            return terms
        trained = terms.params != CONSTANT
        if not are_ones(self.scales):
            with np.errstate(over="ignore"):
                terms = terms.times(np.where(trained, self.scales[terms.params], 1))
        return terms.with_params(np.where(trained, self.params[terms.params], CONSTANT))

    def explicit(self) -> Explicit:
        return self._applied(self.source.terms.explicit().by_param())

    def find_runs(self) -> Runs | None:
        """Tying by direction, say, or freezing a few parameters, leaves a grid in few runs."""
        if (runs := self.source.terms.as_runs()) is None:
            return None
        for step in (1, 0):
            breaks = (np.diff(self.params) != step * (self.params[1:] != CONSTANT)) | (
                np.diff(self.scales) != 0
            )
            if _MIN_RUN_LENGTH * np.count_nonzero(breaks) < len(self.params):
                return substitute(runs, Runs.down_diagonals(self.map(), step)).as_runs()
        return None

    def pieces(self) -> Iterator[Explicit]:
        for piece in self.source.terms.pieces():
            yield from map(self._applied, piece.chunks() if _runs_along_theta(piece) else [piece])

    def row_blocks(self, n_rows: int) -> Iterator[Listed]:
        return map(self._applied, self.source.terms.row_blocks(n_rows))

    def row_reader(self) -> RowReader:
        read = self.source.terms.row_reader()
        return lambda wanted: self._applied(read(wanted))

    def row_counts(self, n_rows: int) -> Array:
        return self.source.terms.row_counts(n_rows)

    def largest_coefficient(self) -> float:
        return self.source.terms.largest_coefficient() * float(np.abs(self.scales).max(initial=1))

    def has_only_signs(self) -> bool:
        return bool((np.abs(self.scales) == 1).all()) and self.source.terms.has_only_signs()

    def magnitudes(self) -> Renumbered:
        source = self.source.magnitudes()
        if (self.scales >= 0).all():
            return self if source is self.source else self.with_source(source)
        return Renumbered(source, self.params, np.abs(self.scales))

    def with_constants_on(self, param: int) -> Renumbered:
        params = np.where(self.params == CONSTANT, param, self.params)
        if not self.source.has_constants:
            return replace(self, params=params)
        return Renumbered(
            self.source.without_constants(), np.append(params, param), np.append(self.scales, 1)
        )
