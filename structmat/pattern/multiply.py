"""The entries of a product of two structures, and the helper structure that gives their values."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._util.arrays import Array, number_groups, ragged_range, sort_order
from .._util.memory import require_memory
from .storage import COL, PARAM, ROW, Listed, Runs, Store, diagonal_union, ones
from .structure import Structure


def multiply(a: Structure, b: Structure) -> tuple[Store, Structure]:
    """The entries of A·B with a parameter each, and the structure whose product with `(θ_a, θ_b)` is their θ.

    B has no constants. Each pair of terms that meet becomes one term of the helper.
    """
    left, right = a.store, b.store
    entries: Store
    helper: Store
    if isinstance(left, Runs) and isinstance(right, Runs) and left.is_diagonal and right.is_diagonal:
        i, j = _overlaps(left.start[COL], left.length, right.start[ROW], right.length)
        low = np.maximum(left.start[COL, i], right.start[ROW, j])
        high = np.minimum(left.last[COL, i], right.last[ROW, j]) + 1
        p, q = left.take(i).clipped(COL, low, high), right.take(j).clipped(ROW, low, high)
        entries, first = diagonal_union(Runs.of((p.start[ROW], q.start[COL], 0), (1, 1, 0), p.length))
        with np.errstate(over="ignore"):
            helper = Runs.of(
                (first, q.params, p.params), (1, q.step[PARAM], p.step[PARAM]), p.length, p.coefs * q.coefs
            )
        _require_room(entries.n_terms, 16)
    else:
        _require_room(a.n_terms + b.n_terms, 100)
        left, right = left.listed(), right.listed()
        i, j = _within(left.cols, 1, right.rows, "left", 160)
        rows, cols = left.rows[i], right.cols[j]
        entry, first = number_groups(rows, cols)
        entries = Listed(rows[first], cols[first], np.arange(len(first)), ones(len(first)))
        unit = (left.coefs == 1).all() and (right.coefs == 1).all()
        with np.errstate(over="ignore"):
            helper = Listed(
                entry,
                right.params[j],
                left.params[i],
                ones(len(i)) if unit else left.coefs[i] * right.coefs[j],
            )
    return entries, Structure((entries.n_terms, b.n_params), a.n_params, helper).validate()


def require_factor_fits(s: Structure) -> bool:
    """For a factor that is about to get one value an entry."""
    _require_room(s.n_terms, 16)
    return True


def _require_room(count: float, each: int) -> None:
    require_memory(
        count * each, "The entries of this product of operators", "Apply them in turn: A @ (B @ x)."
    )


def _within(starts: Array, lengths: Array | int, points: Array, side: Any, each: int) -> tuple[Array, Array]:
    """All `(i, j)` with `points[j]` in range `i`; on the `"right"` side, without the range's first place."""
    order = sort_order(points)
    points = points[order]
    first = np.searchsorted(points, starts, side)
    counts = np.searchsorted(points, starts + lengths) - first
    _require_room(counts.sum(dtype=np.float64), each)
    i, k = ragged_range(counts)
    return i, order[first[i] + k]


def _overlaps(a: Array, a_lengths: Array, b: Array, b_lengths: Array) -> tuple[Array, Array]:
    """All pairs of ranges that overlap: one of the two starts within the other."""
    (i, j), (j_, i_) = _within(a, a_lengths, b, "left", 1000), _within(b, b_lengths, a, "right", 1000)
    return np.concatenate([i, i_]), np.concatenate([j, j_])
