"""The entries of a product of two structures, and the helper structure that gives their values."""

from __future__ import annotations

from functools import partial

import numpy as np

from .._util.arrays import number_groups, overlapping_ranges, pairs_in_ranges
from .._util.memory import require_memory
from .structure import Structure
from .terms import COL, PARAM, ROW, Explicit, Listed, Runs, ones

# The bytes for each pair of terms that meet, with the plans of the helper and of the result, and a training step.
_PAIR_BYTES = 300


def multiply(a: Structure, b: Structure) -> tuple[Explicit, Structure]:
    """The entries of A·B with a parameter each, and the structure whose product with `(θ_a, θ_b)` is their θ.

    B has no constants. Each pair of terms that meet becomes one term of the helper.
    """
    terms = a.terms.explicit(), b.terms.explicit()
    left, right = (side.as_runs() for side in terms)
    entries: Explicit
    helper: Explicit
    if left and right and left.is_diagonal and right.is_diagonal:
        spans = left.start[COL], left.last[COL] + 1, right.start[ROW], right.last[ROW] + 1
        i, j = overlapping_ranges(*spans, partial(_require_room, each=1000))
        low = np.maximum(left.start[COL, i], right.start[ROW, j])
        high = np.minimum(left.last[COL, i], right.last[ROW, j]) + 1
        p, q = left.take(i).clipped(COL, low, high), right.take(j).clipped(ROW, low, high)
        entries, first = Runs.of((p.start[ROW], q.start[COL], 0), (1, 1, 0), p.length).union()
        with np.errstate(over="ignore"):
            helper = Runs.of(
                (first, q.params, p.params), (1, q.step[PARAM], p.step[PARAM]), p.length, p.coefs * q.coefs
            )
        _require_room(entries.n_terms, 16)
    else:
        _require_room(a.n_terms + b.n_terms, 100)
        u, v = (side.listed() for side in terms)
        i, j = pairs_in_ranges(u.cols, 1, v.rows, partial(_require_room, each=_PAIR_BYTES))
        rows, cols = u.rows[i], v.cols[j]
        entry, first = number_groups(rows, cols)
        entries = Listed.untied(rows[first], cols[first])
        unit = (u.coefs == 1).all() and (v.coefs == 1).all()
        with np.errstate(over="ignore"):
            helper = Listed(
                entry, v.params[j], u.params[i], ones(len(i)) if unit else u.coefs[i] * v.coefs[j]
            )
    return entries, Structure((entries.n_terms, b.n_params), a.n_params, helper).validate()


def require_factor_fits(s: Structure) -> bool:
    """For a factor that is about to get one value per entry."""
    _require_room(s.n_terms, 16)
    return True


def _require_room(count: float, each: int) -> None:
    require_memory(
        count * each, "The entries of this product of operators", "Apply them in turn: A @ (B @ x)."
    )
