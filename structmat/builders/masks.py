"""Patterns read off a matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._util.arrays import Array, find_pairs
from .._util.checks import as_flag, as_integers, as_mask, check_range, require_square
from .._util.modes import outside_graphs
from ..pattern import Pattern
from ..pattern.matrices import entries_of
from ..pattern.structure import Structure
from ..pattern.terms import Listed, compacted, ones


@outside_graphs
def from_mask(mask: Any, *, symmetric: bool = False) -> Pattern:
    """One parameter for each non-zero of a mask, row-major.

    Args:
        mask: a dense, torch sparse or SciPy matrix. A sparse matrix's stored zeros are left out too.
        symmetric: tie mirrored entries; θ is then the upper triangle. The mask must be symmetric.

    Returns:
        A pattern of the mask's shape.

    Raises:
        ValueError: if the mask is an additive one, of zeros and −inf, or is not symmetric where that is asked.

    Examples:
        >>> sm.from_mask([[1, 0], [1, 1]]).index_map().tolist()
        [[0, -1], [1, 2]]
    """
    shape, rows, cols, values = entries_of(mask, "mask")
    present = as_mask(np.abs(values) if values.dtype.kind == "c" else values, "mask")
    rows, cols = rows[present], cols[present]
    if as_flag(symmetric, "symmetric"):
        require_square(shape, "symmetric=True")
        lonely = find_pairs(rows, cols, cols, rows) < 0
        if lonely.any():
            row, col = rows[lonely][0], cols[lonely][0]
            raise ValueError(
                f"symmetric=True needs a symmetric mask, but it has ({row}, {col}) without ({col}, {row}). "
                "Pass mask | mask.T."
            )
        rows, cols = rows[rows <= cols], cols[rows <= cols]
    return from_entries(shape, rows, cols, symmetric)


def from_entries(shape: tuple[int, int], rows: Array, cols: Array, symmetric: bool) -> Pattern:
    """One parameter for each of these entries, which are distinct and in range, and mirrored if symmetric."""
    terms = Listed.untied(rows, cols)
    return Pattern._of(
        Structure(shape, len(rows), terms.mirrored() if symmetric else compacted(terms, shape), True)
    )


@outside_graphs
def from_index_map(ids: Any) -> Pattern:
    """The pattern in which `ids[i, j]` is the parameter of entry `(i, j)`, and -1 means no entry.

    Returns:
        A pattern of the shape of `ids`, whose `n_params` is the highest number plus one.

    Raises:
        ValueError: if `ids` is not a matrix, or has a number below -1.

    Examples:
        >>> sm.from_index_map([[0, 1], [-1, 0]])
        Pattern(shape=(2, 2), nnz=3, n_params=2)
    """
    ids = as_integers(ids, "ids", ndim=2)
    n_params = int(ids.max(initial=-1)) + 1
    check_range(ids, "ids", n_params, start=-1, hint="use -1 for no entry")
    rows, cols = np.nonzero(ids >= 0)
    return Pattern._of(
        Structure(ids.shape, n_params, Listed(rows, cols, ids[rows, cols], ones(len(rows))), True)
    )
