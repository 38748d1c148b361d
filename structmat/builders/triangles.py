"""Triangular, symmetric and skew-symmetric matrices."""

from __future__ import annotations

import numpy as np

from .._util.arrays import offsets_of
from .._util.checks import as_flag, as_int, as_shape
from .._util.memory import require_memory
from .._util.modes import outside_graphs
from ..pattern import Pattern
from ..pattern.structure import Structure
from ..pattern.terms import COL, CONSTANT, ROW, Explicit, Runs, concatenate


@outside_graphs
def triangular(
    shape: int | tuple[int, int], *, upper: bool = False, diagonal: int = 0, unit: bool = False
) -> Pattern:
    """A triangle. θ is row-major, as `torch.tril_indices` and `torch.triu_indices` list it.

    Args:
        shape: `(rows, cols)`, or one integer for a square.
        upper: the upper triangle, not the lower.
        diagonal: the last diagonal that belongs to it (col − row), as in `torch.tril`.
        unit: fix the main diagonal at 1.

    Returns:
        A pattern with one parameter per entry, apart from a unit diagonal.

    Raises:
        ValueError: if `unit` is asked of a triangle that goes past the main diagonal.

    Examples:
        >>> sm.triangular(3).index_map().tolist()
        [[0, -1, -1], [1, 2, -1], [3, 4, 5]]
    """
    shape, upper, diagonal = as_shape(shape), as_flag(upper, "upper"), as_int(diagonal, "diagonal")
    if as_flag(unit, "unit"):
        if (diagonal < 0) if upper else (diagonal > 0):
            raise ValueError(
                f"unit=True needs a triangle that ends at the main diagonal or before it, but diagonal is "
                f"{diagonal}. Pass diagonal=0."
            )
        diagonal = diagonal or (1 if upper else -1)
    rows = _triangle(shape, upper, diagonal)
    terms: Explicit = concatenate([rows, Runs.of((0, 0, CONSTANT), (1, 1, 0), min(shape))]) if unit else rows
    return Pattern._of(Structure(shape, rows.n_terms, terms, True))


@outside_graphs
def symmetric(n: int, *, skew: bool = False) -> Pattern:
    """A full symmetric matrix, or with `skew` one where Wᵀ = −W.

    Returns:
        A pattern of shape `(n, n)`, whose θ is the upper triangle, row-major. With `skew` it has no diagonal.

    Raises:
        ValueError: if `n` is negative.

    Examples:
        >>> sm.symmetric(2).index_map().tolist()
        [[0, 1], [1, 2]]
    """
    n, skew = as_int(n, "n", minimum=0), as_flag(skew, "skew")
    upper = _triangle((n, n), True, int(skew))
    lower = upper.clipped(COL, upper.start[ROW] + 1, n).transposed().times(-1.0 if skew else 1.0)
    return Pattern._of(Structure((n, n), upper.n_terms, concatenate([upper, lower]), True))


def _triangle(shape: tuple[int, int], upper: bool, diagonal: int) -> Runs:
    """One run per row."""
    require_memory(300 * shape[0], f"A triangle of shape {shape}", "Use a smaller shape.")
    as_int(shape[0] * shape[1], "The number of entries")
    rows = np.arange(shape[0])
    edge = np.clip(rows + diagonal + (not upper), 0, shape[1])
    first, length = (edge, shape[1] - edge) if upper else (0, edge)
    return Runs.of((rows, first, offsets_of(length)[:-1]), (0, 1, 1), length)
