"""The two ways to store terms: one by one, or as runs with constant steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._util.arrays import Array, group_starts, offsets_of, ragged_range, sort_order
from .._util.memory import require_memory

ROW, COL, PARAM = 0, 1, 2
CONSTANT = -1
_CHUNK = 1 << 18
_ONE = np.ones(1).tobytes()


def ones(count: int) -> Array:
    """Unit coefficients that take no memory."""
    return np.ndarray((count,), np.float64, _ONE, 0, (0,))


def are_ones(coefs: Array) -> bool:
    return bool(((coefs[:1] if coefs.strides == (0,) else coefs) == 1).all())


def require_terms(count: float, what: str, each: int = 64) -> None:
    """Refuse to list terms that cannot fit, at `each` bytes a term at the peak of the work."""
    require_memory(each * count, f"{what}, with {count:,.0f} terms,", "Use a smaller pattern or fewer parts.")


@dataclass(frozen=True, eq=False)
class Listed:
    """Term `i` is `(rows[i], cols[i], params[i], coefs[i])`. The arrays are never written to."""

    rows: Array
    cols: Array
    params: Array
    coefs: Array

    @property
    def n_terms(self) -> int:
        return len(self.rows)

    @property
    def has_constants(self) -> bool:
        return bool(self.params.min(initial=0) < 0)

    def listed(self) -> Listed:
        return self

    def take(self, which: Any) -> Listed:
        rows = self.rows[which]
        return Listed(
            rows,
            self.cols[which],
            self.params[which],
            ones(len(rows)) if are_ones(self.coefs) else self.coefs[which],
        )

    def transposed(self) -> Listed:
        return Listed(self.cols, self.rows, self.params, self.coefs)

    def times(self, factors: Array | float) -> Listed:
        return replace(self, coefs=self.coefs * factors)

    def with_params(self, params: Array) -> Listed:
        return replace(self, params=params)

    def shifted(self, row: int, col: int, param: int) -> Listed:
        params = np.where(self.params == CONSTANT, CONSTANT, self.params + param)
        return Listed(self.rows + row, self.cols + col, params, self.coefs)

    def chunks(self) -> Iterator[Listed]:
        """The terms in bounded pieces."""
        for start in range(0, self.n_terms, _CHUNK):
            yield self.take(slice(start, start + _CHUNK))

    def row_blocks(self) -> Iterator[Listed]:
        """The terms of ascending ranges of whole rows."""
        order = sort_order(self.rows)
        rows = self.rows[order]
        start = 0
        while start < len(rows):
            stop = int(np.searchsorted(rows, rows[min(start + _CHUNK, len(rows)) - 1], side="right"))
            yield self.take(order[start:stop])
            start = stop


@dataclass(frozen=True, eq=False)
class Runs:
    """Run `i` has the terms `start[:, i] + k * step[:, i]` for `k < length[i]`, all with `coefs[i]`.

    `start` and `step` are `(3, runs)`, indexed by `ROW`, `COL` and `PARAM`. No step is negative, no run
    is empty, and a constant run has parameter step 0.
    """

    start: Array
    step: Array
    length: Array
    coefs: Array

    @staticmethod
    def of(start: Sequence[Any], step: Sequence[Any], length: Any, coefs: Any = 1.0) -> Runs:
        """Runs from arrays and scalars that broadcast together. Empty runs are dropped."""
        *fields, weights = (a.ravel() for a in np.broadcast_arrays(*start, *step, length, coefs))
        table = np.array(fields, dtype=np.int64)
        return Runs(table[:3], table[3:6], table[6], weights.astype(np.float64)).take(table[6] > 0)

    @property
    def n_terms(self) -> int:
        estimate = self.length.sum(dtype=np.float64)
        return int(self.length.sum()) if estimate < 2**62 else int(estimate)

    @property
    def params(self) -> Array:
        """Each run's first parameter."""
        return self.start[PARAM]

    @property
    def has_constants(self) -> bool:
        return bool(self.params.min(initial=0) < 0)

    @property
    def last(self) -> Array:
        return self.start + (self.length - 1) * self.step

    @property
    def is_diagonal(self) -> bool:
        """Whether every run walks down a diagonal, on one parameter or on consecutive ones."""
        return bool((self.step[:PARAM] == 1).all() and (self.step[PARAM] <= 1).all())

    def listed(self) -> Listed:
        require_terms(self.n_terms, "Listing this pattern")
        if len(self.length) == 1:
            k = np.arange(self.length[0])
            rows, cols, params = self.start + k * self.step
            return Listed(
                rows, cols, params, ones(len(k)) if self.coefs[0] == 1 else self.coefs.repeat(len(k))
            )
        run, k = ragged_range(self.length)
        rows, cols, params = (self.start[axis][run] + k * self.step[axis][run] for axis in range(3))
        return Listed(rows, cols, params, ones(len(run)) if (self.coefs == 1).all() else self.coefs[run])

    def take(self, which: Any) -> Runs:
        return Runs(self.start[:, which], self.step[:, which], self.length[which], self.coefs[which])

    def with_axes(self, *axes: int) -> Runs:
        return replace(self, start=self.start[list(axes)], step=self.step[list(axes)])

    def transposed(self) -> Runs:
        return self.with_axes(COL, ROW, PARAM)

    def times(self, factors: Array | float) -> Runs:
        return replace(self, coefs=self.coefs * factors)

    def with_params(self, params: Array) -> Runs:
        return replace(self, start=np.stack([self.start[ROW], self.start[COL], params]))

    def shifted(self, row: int, col: int, param: int) -> Runs:
        params = np.where(self.params == CONSTANT, CONSTANT, self.params + param)
        return replace(self, start=np.stack([self.start[ROW] + row, self.start[COL] + col, params]))

    def clipped(self, axis: int, low: Array | int, high: Array | int) -> Runs:
        """The terms whose index on `axis` lies in `[low, high)`."""
        start, step = self.start[axis], self.step[axis]
        safe = np.maximum(step, 1)
        first = np.where(step > 0, np.maximum(-((start - low) // safe), 0), 0)
        inside = (start >= low) & (start < high)
        stop = np.where(step > 0, np.minimum(-((start - high) // safe), self.length), inside * self.length)
        return Runs(self.start + first * self.step, self.step, stop - first, self.coefs).take(stop > first)

    def cut(self, axis: int, size: int) -> Runs:
        """The same terms, with no run crossing a multiple of `size` on `axis`."""
        first = self.start[axis] // size
        run, k = ragged_range(self.last[axis] // size - first + 1)
        low = (first[run] + k) * size
        return self.take(run).clipped(axis, low, low + size)

    def chunks(self) -> Iterator[Listed]:
        return self.row_blocks()

    def row_blocks(self) -> Iterator[Listed]:
        if not len(self.length):
            return
        low, high = int(self.start[ROW].min()), int(self.last[ROW].max()) + 1
        if self.n_terms <= _CHUNK or high - low == 1:
            yield self.listed()
        else:
            yield from self.clipped(ROW, low, (low + high) // 2).row_blocks()
            yield from self.clipped(ROW, (low + high) // 2, high).row_blocks()


Store = Listed | Runs


class Deferred(ABC):
    """Terms that are made only when something needs them as a `Store`."""

    n_terms: int
    has_constants: bool

    @property
    def in_runs(self) -> bool:
        """Whether they are known to be runs that are cheap to make."""
        return False

    @abstractmethod
    def make(self) -> Store: ...

    def joined(self) -> Store:
        return self._store

    @cached_property
    def _store(self) -> Store:
        return self.make()


@dataclass(frozen=True, eq=False)
class Placed(Deferred):
    """Stores, each with its first row, column and parameter, that are joined only when first needed.

    So the partial sums of `a + b + c + ...` take no memory of their own.
    """

    parts: tuple[tuple[Store, int, int, int], ...]
    n_terms: int
    has_constants: bool

    @staticmethod
    def require_room(stores: Sequence[Store]) -> None:
        runs = [len(store.length) for store in stores if isinstance(store, Runs)]
        if len(runs) == len(stores):
            require_terms(sum(runs), "Joining these runs", 160)
        else:
            require_terms(sum(store.n_terms for store in stores), "Joining these patterns")

    @property
    def in_runs(self) -> bool:
        return all(isinstance(store, Runs) for store, *_ in self.parts)

    def make(self) -> Store:
        return concatenate([store.shifted(*place) if any(place) else store for store, *place in self.parts])


def same_terms(a: Store, b: Store) -> bool:
    """Whether they are stored alike, in the same order."""
    pairs = zip(vars(a).values(), vars(b).values(), strict=True)
    return type(a) is type(b) and all(p is q or np.array_equal(p, q) for p, q in pairs)


def concatenate(stores: Sequence[Store]) -> Store:
    """All the terms, as runs if every part is runs."""
    runs = [store for store in stores if isinstance(store, Runs)]
    if len(runs) == len(stores):
        runs = runs or [Runs.of((0, 0, 0), (1, 1, 1), 0)]
        fields = ([getattr(r, name) for r in runs] for name in ("start", "step", "length", "coefs"))
        return Runs(*(np.concatenate(field, axis=-1) for field in fields))
    parts = [store.listed() for store in stores]
    rows, cols, params = (np.concatenate([getattr(p, f) for p in parts]) for f in ("rows", "cols", "params"))
    unit = all(are_ones(p.coefs) for p in parts)
    return Listed(rows, cols, params, ones(len(rows)) if unit else np.concatenate([p.coefs for p in parts]))


def row_counts(store: Store, n_rows: int) -> Array:
    """The terms in each row."""
    if isinstance(store, Listed):
        return np.bincount(store.rows, minlength=n_rows)
    along, down = store.take(store.step[ROW] == 0), store.take(store.step[ROW] == 1)
    edges = np.bincount(down.start[ROW], minlength=n_rows + 1) - np.bincount(
        down.start[ROW] + down.length, minlength=n_rows + 1
    )
    counts = edges.cumsum()[:-1] + np.bincount(along.start[ROW], along.length, n_rows).astype(np.int64)
    return counts + np.bincount(store.take(store.step[ROW] > 1).listed().rows, minlength=n_rows)


def mirrored(terms: Listed) -> Listed:
    """The terms, followed by the mirror image of those off the diagonal."""
    return concatenate([terms, terms.take(terms.rows != terms.cols).transposed()]).listed()


def diagonal_runs(terms: Listed, param_step: int) -> Runs:
    """Join neighbouring terms that continue one another down a diagonal."""
    k = np.arange(terms.n_terms)
    breaks = group_starts(terms.rows - k, terms.cols - k, terms.params - param_step * k, terms.coefs)
    first = np.flatnonzero(breaks)
    heads = terms.take(first)
    length = np.diff(first, append=terms.n_terms)
    return Runs.of((heads.rows, heads.cols, heads.params), (1, 1, param_step), length, heads.coefs)


def diagonal_union(runs: Runs) -> tuple[Runs, Array]:
    """The distinct entries of diagonal runs, numbered consecutively, and each run's first entry number."""
    count = len(runs.length)
    offset = np.tile(runs.start[COL] - runs.start[ROW], 2)
    edge = np.concatenate([runs.start[ROW], runs.start[ROW] + runs.length])
    order = sort_order(offset, edge)  # stable, so a run that starts where another ends joins it
    opens = order < count
    depth = np.cumsum(np.where(opens, 1, -1))
    begins = opens & (depth == 1)
    rows = edge[order[begins]]
    length = edge[order[depth == 0]] - rows
    numbers = offsets_of(length)[:-1]
    owner = np.empty(count, dtype=np.int64)
    owner[order[opens]] = (np.cumsum(begins) - 1)[opens]
    union = Runs.of((rows, rows + offset[order[begins]], numbers), (1, 1, 1), length)
    return union, numbers[owner] + runs.start[ROW] - rows[owner]
