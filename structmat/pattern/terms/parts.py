"""The terms of a sum or a block matrix, as its parts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._util.arrays import Array
from ..structure import Structure
from .listed import Listed
from .runs import Runs, concatenate
from .storage import PARAM, Explicit, RowReader, Storage, require_terms

#: From this many terms on, a part repays a plan of its own.
LARGE_PART = 1 << 18


class Part(NamedTuple):
    """A structure, with its first row, column and parameter in a larger one."""

    structure: Structure
    row: int
    col: int
    param: int

    def moved(self, terms: Any) -> Any:
        return terms.shifted(*self[1:]) if any(self[1:]) else terms


def has_own_layout(s: Structure) -> bool:
    """Whether it is large, and either described or a wide stencil."""
    if s.n_terms < LARGE_PART or not s.n_params:
        return False
    if s.terms.is_described:
        return True
    runs = s.terms
    return (
        isinstance(runs, Runs)
        and s.n_terms >= 64 * max(s.shape)
        and runs.is_diagonal
        and not runs.step[PARAM].any()
    )


def assembled(parts: Sequence[Part]) -> Storage:
    """The parts' terms together. They stay apart if one would lose its layout, and are otherwise joined."""
    flat: list[Part] = []
    for part in parts:
        terms = part.structure.terms
        inner = terms.parts if isinstance(terms, Joined) else ()
        flat += [Part(s, part.row + i, part.col + j, part.param + k) for s, i, j, k in inner] or [part]
    return SeparateParts(flat) if any(has_own_layout(part.structure) for part in parts) else Joined(flat)


class Joined(Storage):
    """Parts that are joined when first needed, so the partial sums of `a + b + c + ...` take no memory."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, self._joined = tuple(parts), list[Explicit]()
        self._counts = sum(p.structure.n_terms for p in parts), any(p.structure.has_constants for p in parts)
        stored = [p.structure.terms for p in parts if not p.structure.terms.is_described]
        _require_room([terms if terms.on_device else terms.explicit() for terms in stored])

    @property
    def n_terms(self) -> int:
        return self._counts[0]

    @property
    def has_constants(self) -> bool:
        return self._counts[1]

    def explicit(self) -> Explicit:
        parts = self.parts  # another thread may drop them
        if not self._joined:
            self._joined, self.parts = [_join(parts)], ()
        return self._joined[0]

    def as_runs(self) -> Runs | None:
        in_runs = all(part.structure.terms.as_runs() for part in self.parts)
        return self.explicit().as_runs() if in_runs else None

    def transposed(self) -> Storage:
        return self.explicit().transposed()


class SeparateParts(Joined):
    """Parts that stay apart, each in its own layout."""

    is_described = True

    def state(self) -> dict[str, Any]:
        return {"parts": [(part.state(), *place) for part, *place in self.parts]}

    def transposed(self) -> SeparateParts:
        return SeparateParts([Part(s.transposed(), col, row, param) for s, row, col, param in self.parts])

    def largest_coefficient(self) -> float:
        return max(part.structure.terms.largest_coefficient() for part in self.parts)

    def explicit(self) -> Explicit:
        return _join(self.parts)

    def pieces(self) -> Iterator[Explicit]:
        for part in self.parts:
            yield from map(part.moved, part.structure.terms.pieces())

    def row_counts(self, n_rows: int) -> Array:
        counts = np.zeros(n_rows, np.int64)
        for s, row, *_ in self.parts:
            counts[row : row + s.shape[0]] += s.terms.row_counts(s.shape[0])
        return counts

    def row_reader(self) -> RowReader:
        readers = [part.structure.terms.row_reader() for part in self.parts]

        def read(wanted: Array) -> Listed:
            found = []
            for part, reader in zip(self.parts, readers, strict=True):
                low, high = np.searchsorted(wanted, [part.row, part.row + part.structure.shape[0]])
                found.append(part.moved(reader(wanted[low:high] - part.row)))
            return Listed.joined(found)

        return read

    def counts_before(self, rows: Array, cols: Array) -> Array:
        counts = np.zeros((len(rows), len(cols)))
        for s, row, col, _ in self.parts:
            counts += s.terms.counts_before(
                (rows - row).clip(0, s.shape[0]), (cols - col).clip(0, s.shape[1])
            )
        return counts

    def with_constants_on(self, param: int) -> SeparateParts:
        return SeparateParts(
            [
                Part(s.without_constants(param - k) if s.has_constants else s, i, j, k)
                for s, i, j, k in self.parts
            ]
        )

    def magnitudes(self) -> SeparateParts:
        parts = tuple(part._replace(structure=part.structure.magnitudes()) for part in self.parts)
        return self if parts == self.parts else SeparateParts(parts)


def _join(parts: Sequence[Part]) -> Explicit:
    terms: list[Explicit] = []
    for count, part in enumerate(parts, 1):
        terms.append(part.structure.terms.explicit())
        if count.bit_count() == 1 or count == len(parts):  # at each doubling, as each part alone may fit
            _require_room(terms)
    return concatenate([part.moved(own) for part, own in zip(parts, terms, strict=True)])


def _require_room(parts: Sequence[Storage]) -> None:
    """One listed part makes the others be listed too."""
    runs = [part for part in parts if isinstance(part, Runs)]
    if len(runs) == len(parts):
        require_terms(sum(len(part.length) for part in runs), "Joining these runs", 160)
    else:
        require_terms(sum(part.n_terms for part in parts), "Joining these patterns")
