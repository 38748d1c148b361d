"""Terms stored as runs with constant steps: grids, bands and triangles are a few of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._util.arrays import (
    Array,
    group_starts,
    number_groups,
    offsets_of,
    ragged_range,
    sort_order,
    within_ranges,
)
from .listed import Listed, weights_before
from .storage import CHUNK, COL, CONSTANT, PARAM, ROW, Explicit, RowReader, are_ones, ones, require_terms


@dataclass(frozen=True, eq=False)
class Runs(Explicit):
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
        runs = Runs(table[:3], table[3:6], table[6], weights.astype(np.float64))
        return runs if (table[6] > 0).all() else runs.take(table[6] > 0)

    @staticmethod
    def joined(parts: Sequence[Runs]) -> Runs:
        parts = parts or [Runs.of((0, 0, 0), (1, 1, 1), 0)]
        return Runs(
            *(np.concatenate(field, -1) for field in zip(*(vars(p).values() for p in parts), strict=True))
        )

    @staticmethod
    def down_diagonals(terms: Listed, param_step: int) -> Runs:
        """Neighbouring terms that continue one another down a diagonal, joined. Constants stay constants."""
        k = np.arange(terms.n_terms)
        step = param_step * (terms.params != CONSTANT)
        first = np.flatnonzero(
            group_starts(terms.rows - k, terms.cols - k, terms.params - step * k, step, terms.coefs)
        )
        heads = terms.take(first)
        return Runs.of(heads.first, (1, 1, step[first]), np.diff(first, append=terms.n_terms), heads.coefs)

    @property
    def n_terms(self) -> int:
        estimate = self.length.sum(dtype=np.float64)
        return int(self.length.sum()) if estimate < 2**62 else int(estimate)

    @property
    def params(self) -> Array:  # type: ignore[override]
        return self.start[PARAM]

    @property
    def first(self) -> Array:
        return self.start

    @property
    def last(self) -> Array:
        return self.start + (self.length - 1) * self.step

    @property
    def is_diagonal(self) -> bool:
        """Whether every run walks down a diagonal, on one parameter or on consecutive ones."""
        return bool((self.step[:PARAM] == 1).all() and (self.step[PARAM] <= 1).all())

    def validate(self, shape: tuple[int, int], n_params: int) -> None:
        reach = self.step * self.length.astype(np.float64)
        moving_constant = self.step[PARAM][self.params == CONSTANT].any()
        if (self.length < 1).any() or (reach < 0).any() or (reach > 2**62).any() or moving_constant:
            raise ValueError("A run has an impossible length or step. Build the pattern again.")
        super().validate(shape, n_params)

    def as_runs(self) -> Runs:
        return self

    def listed(self) -> Listed:
        require_terms(self.n_terms, "Listing this pattern")
        if len(self.length) == 1:
            k = np.arange(self.length[0])
            rows, cols, params = self.start + k * self.step
            return Listed(
                rows, cols, params, ones(len(k)) if self.coefs[0] == 1 else self.coefs.repeat(len(k))
            )
        run = np.repeat(np.arange(len(self.length)), self.length)
        before, places = offsets_of(self.length)[:-1], np.arange(len(run))
        rows, cols, params = (
            (start - before * step)[run] + places * (step[:1] if (step == step[:1]).all() else step[run])
            for start, step in zip(self.start, self.step, strict=True)
        )
        return Listed(rows, cols, params, ones(len(run)) if (self.coefs == 1).all() else self.coefs[run])

    def _terms(self, run: Array, k: Array) -> Listed:
        """Term `k[i]` of run `run[i]`."""
        rows, cols, params = (self.start[axis][run] + k * self.step[axis][run] for axis in range(3))
        return Listed(rows, cols, params, ones(len(run)) if (self.coefs == 1).all() else self.coefs[run])

    def take(self, which: Any) -> Runs:
        return Runs(self.start[:, which], self.step[:, which], self.length[which], self.coefs[which])

    def with_params(self, params: Array) -> Runs:
        return replace(self, start=np.stack([self.start[ROW], self.start[COL], params]))

    def with_axes(self, rows: int, cols: int, params: int) -> Runs:
        return replace(self, start=self.start[[rows, cols, params]], step=self.step[[rows, cols, params]])

    def shifted(self, row: int, col: int, param: int) -> Runs:
        params = np.where(self.params == CONSTANT, CONSTANT, self.params + param)
        return replace(self, start=np.stack([self.start[ROW] + row, self.start[COL] + col, params]))

    def clipped(self, axis: int, low: Array | int, high: Array | int) -> Runs:
        start, step = self.start[axis], self.step[axis]
        safe = np.maximum(step, 1)
        first = np.where(step > 0, np.maximum(-((start - low) // safe), 0), 0)
        inside = (start >= low) & (start < high)
        stop = np.where(step > 0, np.minimum(-((start - high) // safe), self.length), inside * self.length)
        return Runs(self.start + first * self.step, self.step, stop - first, self.coefs).take(stop > first)

    def cut(self, axis: int, size: int) -> Runs:
        first = self.start[axis] // size
        run, k = ragged_range(self.last[axis] // size - first + 1)
        low = (first[run] + k) * size
        return self.take(run).clipped(axis, low, low + size)

    def _cut_at(self, axis: int, cuts: Array) -> Runs:
        """As `cut`, before each of these ascending indices."""
        edges = np.concatenate([[0], cuts, [2**62]])
        first, last = (np.searchsorted(cuts, end[axis], "right") for end in (self.start, self.last))
        run, k = ragged_range(last - first + 1)
        return self.take(run).clipped(axis, edges[first[run] + k], edges[first[run] + k + 1])

    def flattened(self, offset: Array | int, width: Array | int) -> Runs:
        place, stride = (index[ROW] * width + index[COL] for index in (self.start, self.step))
        return Runs.of(
            (offset + place, 0, self.params), (stride, 0, self.step[PARAM]), self.length, self.coefs
        )

    def on_diagonal(self) -> Runs:
        gap, closing = self.start[COL] - self.start[ROW], self.step[ROW] - self.step[COL]
        k = gap // np.where(closing == 0, 1, closing)
        crosses = (closing != 0) & (k * closing == gap) & (k >= 0) & (k < self.length)
        points = Runs.of(self.start + k * self.step, (1, 1, 0), crosses, self.coefs)
        return Runs.joined([self.take((gap == 0) & (closing == 0)), points])

    def by_param(self) -> Explicit:
        return self.listed() if self.step[PARAM].any() else self

    def count_distinct(self) -> int | None:
        """The distinct entries, if they follow from the runs' ends."""
        if self.is_diagonal:
            return self.union()[0].n_terms
        # Otherwise most terms must be in runs along rows or on single entries, as in a triangle.
        along = (self.step[ROW] == 0) & (self.step[COL] <= 1)
        rest = self.take(~along)
        if rest.n_terms > 1 << 20:
            return None
        points, lines = rest.listed(), self.take(along)
        rows, cols = np.append(lines.start[ROW], points.rows), np.append(lines.start[COL], points.cols)
        length = np.append(lines.last[COL] - lines.start[COL] + 1, np.ones_like(points.rows))
        # Shearing turns rows into diagonals.
        return Runs.of((cols, cols + rows, 0), (1, 1, 0), length).count_distinct()

    def union(self) -> tuple[Runs, Array]:
        """The distinct entries of diagonal runs, numbered consecutively, and each run's first entry number."""
        count = len(self.length)
        offset = np.tile(self.start[COL] - self.start[ROW], 2)
        edge = np.concatenate([self.start[ROW], self.start[ROW] + self.length])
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
        return union, numbers[owner] + self.start[ROW] - rows[owner]

    def aligned(self, *keys: Array) -> Runs:
        """Diagonal runs, cut at the ends of all others on their diagonal with the same keys.

        So two pieces with the same keys have the same entries or none in common.
        """
        count, offsets = len(self.length), self.start[COL] - self.start[ROW]
        rows = np.concatenate([self.start[ROW], self.start[ROW] + self.length])
        cut, first = number_groups(*(np.tile(key, 2) for key in (*keys, offsets)), rows)
        run, k = ragged_range(cut[count:] - cut[:count])
        return self.take(run).clipped(ROW, rows[first[cut[run] + k]], rows[first[cut[run] + k + 1]])

    def chunks(self) -> Iterator[Listed]:
        return self.row_blocks(0)

    def row_blocks(self, n_rows: int) -> Iterator[Listed]:
        if not len(self.length):
            return
        low, high = int(self.start[ROW].min()), int(self.last[ROW].max()) + 1
        if self.n_terms <= CHUNK or high - low == 1:
            yield self.listed()
        else:
            yield from self.clipped(ROW, low, (low + high) // 2).row_blocks(n_rows)
            yield from self.clipped(ROW, (low + high) // 2, high).row_blocks(n_rows)

    def row_finder(self) -> Callable[[Array], tuple[Array, Array]]:
        """From rows to each pair of a run and one of them that lies between its first and last row.

        Runs that reach about equally far are sorted together, so a row is sought only among those that start near it.
        """
        first, last = self.start[ROW], self.last[ROW]
        order, scales = sort_order(first), np.frexp(last - first)[1] // 4
        groups = [order[scales[order] == scale] for scale in np.unique(scales)]
        tables = [(group, first[group], (last - first)[group].max()) for group in groups]

        def find(wanted: Array) -> tuple[Array, Array]:
            runs, rows = [wanted[:0]], [wanted[:0]]
            for group, starts, reach in tables:
                row, place = within_ranges(wanted - reach, reach + 1, starts)
                runs.append(group[place])
                rows.append(wanted[row])
            run, row = np.concatenate(runs), np.concatenate(rows)
            meets = last[run] >= row
            return run[meets], row[meets]

        return find

    def row_reader(self) -> RowReader:
        find = self.row_finder()

        def read(wanted: Array) -> Listed:
            run, row = find(wanted)
            found = Runs(*(field.take(run, -1) for field in vars(self).values()))
            is_along = found.step[ROW] == 0
            k, missed = np.divmod(row - found.start[ROW], found.step[ROW] + is_along)
            down = ((missed == 0) & ~is_along).nonzero()[0]
            terms = found._terms(down, k[down])
            return Listed.joined([terms, found.take(is_along).listed()]) if is_along.any() else terms

        return read

    def row_counts(self, n_rows: int) -> Array:
        along, down = self.take(self.step[ROW] == 0), self.take(self.step[ROW] == 1)
        edges = np.bincount(down.start[ROW], minlength=n_rows + 1) - np.bincount(
            down.start[ROW] + down.length, minlength=n_rows + 1
        )
        counts = edges.cumsum()[:-1] + np.bincount(along.start[ROW], along.length, n_rows).astype(np.int64)
        return counts + self.take(self.step[ROW] > 1).listed().row_counts(n_rows)

    def counts_before(self, rows: Array, cols: Array) -> Array:
        counts, step = np.zeros((len(rows), len(cols))), max(1, 8 * CHUNK // (len(rows) + len(cols)))
        for start in range(0, len(self.length), step):
            cells = self.take(slice(start, start + step))._cut_at(ROW, np.unique(rows))
            cells = cells._cut_at(COL, np.unique(cols))
            counts += weights_before(cells.start[ROW], cells.start[COL], cells.length, rows, cols)
        return counts

    def has_own_params(self) -> bool:
        if not ((self.step[PARAM] == 1) | (self.length == 1)).all():
            return self.listed().has_own_params()
        order = sort_order(self.params)
        return are_ones(self.coefs) and bool((np.diff(self.params[order]) >= self.length[order][:-1]).all())

    def keeps_runs(self, distinct: bool) -> bool:
        """Whether `numbered` gives runs."""
        return distinct or self.is_diagonal

    def numbered(self, shape: tuple[int, int], axis: int, distinct: bool) -> tuple[Explicit, Explicit]:
        if not self.keeps_runs(distinct):
            require_terms(self.n_terms, "One parameter per entry", 100)
            return self.listed().numbered(shape, axis, distinct)
        if distinct:
            first = offsets_of(self.length)[:-1]
            entries = Runs.of((*self.start[:PARAM], first), (*self.step[:PARAM], 1), self.length)
        else:
            entries, first = self.union()
        require_terms(entries.n_terms, "One value per entry", 4)
        start, step = (first, self.start[axis], self.params), (1, self.step[axis], self.step[PARAM])
        return entries, Runs.of(start, step, self.length, self.coefs)


def concatenate(parts: Sequence[Explicit]) -> Explicit:
    """All the terms, as runs if every part is runs."""
    runs = [part for part in parts if isinstance(part, Runs)]
    return Runs.joined(runs) if len(runs) == len(parts) else Listed.joined([part.listed() for part in parts])
