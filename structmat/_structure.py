"""A pattern's numbers without its names: what kernels, plans and fingerprints are made from."""

from __future__ import annotations

import hashlib
import itertools
import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ._arrays import group_starts, sort_order
from ._caching import Owner
from ._checks import check_range
from ._storage import COL, CONSTANT, PARAM, ROW, Listed, Runs, Store, diagonal_union

FINGERPRINT_VERSION = 1

_keys = itertools.count(2)
_alive: weakref.WeakValueDictionary[int, Structure] = weakref.WeakValueDictionary()


class Structure(Owner):
    """A shape, a parameter count and terms that are known to lie within them.

    Kernels check no bounds. Whoever makes a structure from outside data calls `validate`.
    `distinct` promises that no two terms share an entry.
    """

    def __init__(self, shape: tuple[int, int], n_params: int, store: Store, distinct: bool = False) -> None:
        self.shape = (int(shape[0]), int(shape[1]))
        self.n_params = int(n_params)
        self.store = store
        self.distinct = distinct
        self.n_terms = store.n_terms
        self.has_constants = bool((store.params == CONSTANT).any())
        self.plans: dict[Any, Any] = {}
        self.key = next(_keys)
        _alive[self.key] = self
        self._enrol()

    @staticmethod
    def find(key: int) -> Structure:
        """The structure that a compiled graph knows by number."""
        try:
            return _alive[key]
        except KeyError:
            raise RuntimeError(
                "A compiled graph uses a pattern that no longer exists in this process. Keep a reference "
                "to the pattern until backward has run, and use torch.export to move a model elsewhere."
            ) from None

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

    @cached_property
    def nnz(self) -> int:
        if self.distinct:
            return self.n_terms
        if isinstance(self.store, Runs):
            runs = self.store
            if runs.is_diagonal:
                return diagonal_union(runs)[0].n_terms
            if (count := _count_along_rows(runs)) is not None:
                return count
        return sum(int(group_starts(block.rows, block.cols).sum()) for block in self.merged_blocks())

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

    @cached_property
    def fingerprint(self) -> bytes:
        """SHA-256 of the sizes and the merged terms. Checkpoints hold it, so it must never change."""
        digest = hashlib.sha256(np.array([*self.shape, self.n_params], dtype="<i8").tobytes())
        for block in self.merged_blocks():
            coefs = (block.coefs + 0.0).view(np.int64)  # adding 0.0 turns -0.0 into 0.0
            digest.update(np.stack([block.rows, block.cols, block.params, coefs], 1, dtype="<i8").data)
        return digest.digest()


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
