"""A pattern's numbers without its names: what kernels, plans and fingerprints are made from."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.compiler import is_dynamo_compiling

from .._util.arrays import group_starts, sort_order
from .._util.cache import Owner, cached
from .._util.checks import check_range
from .resident import Resident
from .storage import (
    COL,
    CONSTANT,
    PARAM,
    ROW,
    Deferred,
    Listed,
    Placed,
    Runs,
    Store,
    diagonal_union,
    same_terms,
)

FINGERPRINT_VERSION = 1

# Entries are counted one by one for a message only up to this many terms.
_QUICK_TERMS = 1 << 16


class Structure(Owner):
    """A shape, a parameter count and terms that are known to lie within them.

    Kernels check no bounds. Whoever makes a structure from outside data calls `validate`.
    `distinct` promises that no two terms share an entry.
    """

    #: For a transpose: the structure whose plans it uses.
    mirror: Structure | None = None
    #: For the nodes of an unmasked grid: its shape and its periodic axes. A hint for finding stencils.
    image: tuple[tuple[int, ...], tuple[bool, ...]] | None = None

    def __init__(
        self,
        shape: tuple[int, int],
        n_params: int,
        terms: Store | Deferred | Resident,
        distinct: bool = False,
    ) -> None:
        self._shape, self._n_params = (int(shape[0]), int(shape[1])), int(n_params)
        self.terms, self.distinct, self.n_terms = terms, distinct, terms.n_terms
        self.has_constants = terms.has_constants
        self._open_cache(*self._shape, self._n_params)

    @property
    def shape(self) -> tuple[int, int]:
        """Compiled code reads sizes from the handle, so that one graph can serve many."""
        if is_dynamo_compiling():
            return self._cache.handle.shape[2], self._cache.handle.shape[3]
        return self._shape

    @property
    def n_params(self) -> int:
        return self._cache.handle.shape[4] if is_dynamo_compiling() else self._n_params

    @property
    def store(self) -> Store:
        if isinstance(terms := self.terms, Placed):
            self.terms = terms = terms.joined()  # and the parts may go
        return terms.joined() if isinstance(terms, Deferred | Resident) else terms

    def _equals(self, other: Any) -> bool:
        if not isinstance(other, Structure):
            return False
        if (self._shape, self._n_params, self.n_terms) != (other._shape, other._n_params, other.n_terms):
            return False
        if not all(isinstance(s.terms, Listed | Runs | Placed) for s in (self, other)):
            return self is other  # they would have to be listed
        return self is other or (self.distinct == other.distinct and same_terms(self.store, other.store))

    def validate(self) -> Structure:
        store = self.store
        if isinstance(store, Runs):
            reach = store.step * store.length.astype(np.float64)
            moving_constant = store.step[PARAM][store.params == CONSTANT].any()
            if (store.length < 1).any() or (reach < 0).any() or (reach > 2**62).any() or moving_constant:
                raise ValueError("A run has an impossible length or step. Build the pattern again.")
            corners = [store.start, store.last]
        else:
            corners = [(store.rows, store.cols, store.params)]  # type: ignore[list-item]
        for rows, cols, params in corners:
            check_range(rows, "rows", self.shape[0])
            check_range(cols, "cols", self.shape[1])
            check_range(params, "params", self.n_params, start=CONSTANT, hint="n_params")
        if not np.isfinite(store.coefs).all():
            raise ValueError("Coefficients must be finite, but one is infinite or NaN. Use smaller factors.")
        return self

    @property
    def nnz(self) -> int:
        return self.n_terms if self.distinct else cached(self, _count_entries)

    def describe_size(self) -> str:
        """`nnz=…`, or `terms=…` where counting the entries would mean walking very many terms."""
        quick = self.distinct or self.n_terms <= _QUICK_TERMS or cached(self, _count_runs) is not None
        return f"nnz={self.nnz}" if quick else f"terms={self.n_terms}"

    def merged_blocks(self) -> Iterator[Listed]:
        """The terms sorted by row, column and parameter, with equal ones added, in bounded pieces."""
        for block in self.store.row_blocks():
            block = block.take(sort_order(block.rows, block.cols))
            if not group_starts(block.rows, block.cols).all():
                # Sorting by coefficient too makes the rounding of a sum independent of term order.
                block = block.take(sort_order(block.rows, block.cols, block.params, block.coefs))
                starts = group_starts(block.rows, block.cols, block.params)
                sums = np.bincount(np.cumsum(starts) - 1, block.coefs)
                block = Listed(block.rows[starts], block.cols[starts], block.params[starts], sums)
            yield block

    @property
    def fingerprint(self) -> bytes:
        """SHA-256 of the sizes and the merged terms. Checkpoints hold it, so it must never change."""
        return cached(self, _fingerprint)


def _fingerprint(s: Structure) -> bytes:
    digest = hashlib.sha256(np.array([*s.shape, s.n_params], dtype="<i8").tobytes())
    for block in s.merged_blocks():
        coefs = (block.coefs + 0.0).view(np.int64)  # adding 0.0 turns -0.0 into 0.0
        digest.update(np.stack([block.rows, block.cols, block.params, coefs], 1, dtype="<i8").data)
    return digest.digest()


def _count_entries(s: Structure) -> int:
    if isinstance(s.terms, Resident):
        return s.terms.numbered(s.shape[1])[0].n_terms
    if (count := cached(s, _count_runs)) is not None:
        return count
    return sum(int(group_starts(block.rows, block.cols).sum()) for block in s.merged_blocks())


def _count_runs(s: Structure) -> int | None:
    """The distinct entries, if they follow from the runs' ends."""
    if (
        isinstance(s.terms, Resident)
        or (isinstance(s.terms, Deferred) and not s.terms.in_runs)
        or not isinstance(runs := s.store, Runs)
    ):
        return None
    return diagonal_union(runs)[0].n_terms if runs.is_diagonal else _count_along_rows(runs)


def _count_along_rows(runs: Runs) -> int | None:
    """The distinct entries, if most terms are in runs along rows or on single entries, as in a triangle."""
    along = (runs.step[ROW] == 0) & (runs.step[COL] <= 1)
    rest = runs.take(~along)
    if rest.n_terms > 1 << 20:
        return None
    points, lines = rest.listed(), runs.take(along)
    rows, cols = np.append(lines.start[ROW], points.rows), np.append(lines.start[COL], points.cols)
    length = np.append(lines.last[COL] - lines.start[COL] + 1, np.ones_like(points.rows))
    # Shearing turns rows into diagonals.
    return diagonal_union(Runs.of((cols, cols + rows, 0), (1, 1, 0), length))[0].n_terms
