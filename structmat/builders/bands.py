"""Patterns made of whole diagonals."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._util.arrays import Array, offsets_of
from .._util.checks import as_flag, as_int, as_integers, as_shape, is_scalar, require_square
from .._util.memory import require_memory
from .._util.modes import outside_graphs
from ..pattern import Pattern
from ..pattern.structure import Structure
from ..pattern.terms import Explicit, Runs, concatenate


@outside_graphs
def diagonals(shape: int | tuple[int, int], offsets: Any, *, symmetric: bool = False) -> Pattern:
    """Free diagonals. θ runs diagonal after diagonal, as given.

    Args:
        shape: `(rows, cols)`, or one integer for a square.
        offsets: col − row of each diagonal.
        symmetric: tie each diagonal to its mirror image. An offset and its negative are then one diagonal.

    Returns:
        A pattern with one parameter per entry, or per mirrored pair.

    Raises:
        ValueError: if an offset repeats or lies outside the matrix, or `symmetric` is asked of a shape that is
            not square.

    Examples:
        >>> sm.diagonals(3, [0, 1]).index_map().tolist()
        [[0, 3, -1], [-1, 1, 4], [-1, -1, 2]]
    """
    shape = as_shape(shape)
    offsets = _as_offsets(offsets, shape)
    if as_flag(symmetric, "symmetric"):
        require_square(shape, "symmetric=True")
        offsets = np.array(list(dict.fromkeys(np.abs(offsets).tolist())), dtype=np.int64)
    numbers = offsets_of(_lengths(shape, offsets))
    terms: Explicit = _runs(shape, offsets, numbers[:-1], 1)
    if symmetric:
        terms = concatenate([terms, _runs(shape, -offsets[offsets != 0], numbers[:-1][offsets != 0], 1)])
    return Pattern._of(Structure(shape, numbers[-1], terms, True))


@outside_graphs
def banded(shape: int | tuple[int, int], lower: int, upper: int) -> Pattern:
    """The main diagonal with `lower` diagonals below it and `upper` above. θ runs from the lowest up.

    Returns:
        A pattern with one parameter per entry.

    Raises:
        ValueError: if `lower` or `upper` is negative.

    Examples:
        >>> sm.banded(4, 1, 1).n_params
        10
    """
    shape = as_shape(shape)
    return diagonals(
        shape, _span(shape, as_int(lower, "lower", minimum=0), as_int(upper, "upper", minimum=0))
    )


@outside_graphs
def toeplitz(shape: int | tuple[int, int], offsets: Any = None) -> Pattern:
    """A matrix that is constant along its diagonals.

    Args:
        shape: `(rows, cols)`, or one integer for a square.
        offsets: col − row of each diagonal; by default all of them, ascending.

    Returns:
        A pattern with one parameter per diagonal, in the order of `offsets`.

    Raises:
        ValueError: if an offset repeats or lies outside the matrix.

    Examples:
        >>> sm.toeplitz(2).index_map().tolist()
        [[1, 2], [0, 1]]
    """
    shape = as_shape(shape)
    offsets = _span(shape, *shape) if offsets is None else _as_offsets(offsets, shape)
    return Pattern._of(
        Structure(shape, len(offsets), _runs(shape, offsets, np.arange(len(offsets)), 0), True)
    )


@outside_graphs
def circulant(n: int, offsets: Any = None) -> Pattern:
    """An n × n matrix in which each row is the one above it, rotated one place to the right.

    Args:
        n: the size.
        offsets: col − row of each wrapped diagonal, modulo `n`; by default 0 to n − 1, so that θ is the first
            row.

    Returns:
        A pattern with one parameter per wrapped diagonal, in the order of `offsets`.

    Raises:
        ValueError: if an offset repeats or lies outside the matrix.

    Examples:
        >>> sm.circulant(3).index_map().tolist()
        [[0, 1, 2], [2, 0, 1], [1, 2, 0]]
    """
    n = as_int(n, "n", minimum=0)
    require_memory(600 * n * (offsets is None), f"A circulant of size {n:,}", "Pass offsets= to keep fewer.")
    offsets = np.arange(n) if offsets is None else _as_offsets(offsets, (n, n)) % max(n, 1)
    _require_distinct(offsets, f" modulo {n}")
    params = np.tile(np.arange(len(offsets)), 2)
    runs = _runs((n, n), np.concatenate([offsets, offsets - n]), params, 0)
    return Pattern._of(Structure((n, n), len(offsets), runs, True))


def _span(shape: tuple[int, int], lower: int, upper: int) -> Array:
    """The offsets from `-lower` to `upper` that the matrix has."""
    low, stop = (-min(lower, shape[0] - 1), min(upper + 1, shape[1])) if min(shape) else (0, 0)
    require_memory(300 * (stop - low), f"A pattern of {stop - low:,} diagonals", "Use fewer diagonals.")
    return np.arange(low, stop)


def _as_offsets(offsets: Any, shape: tuple[int, int]) -> Array:
    array = as_integers([offsets] if is_scalar(offsets) else offsets, "offsets")
    outside = (array != 0) & ((array <= -shape[0]) | (array >= shape[1]))
    if outside.any():
        raise ValueError(
            f"offsets must lie between {1 - shape[0]} and {shape[1] - 1} for the shape {shape}, but one is "
            f"{array[outside][0]}. Drop it or enlarge the shape."
        )
    _require_distinct(array, "")
    return array


def _require_distinct(offsets: Array, sense: str) -> None:
    values, counts = np.unique(offsets, return_counts=True)
    if (counts > 1).any():
        raise ValueError(f"offsets must be distinct{sense}, but {values[counts.argmax()]} repeats. Drop one.")


def _lengths(shape: tuple[int, int], offsets: Array) -> Array:
    return np.minimum(shape[0] + np.minimum(offsets, 0), shape[1] - np.maximum(offsets, 0))


def _runs(shape: tuple[int, int], offsets: Array, params: Array, param_step: int) -> Runs:
    start = (np.maximum(-offsets, 0), np.maximum(offsets, 0), params)
    runs = Runs.of(start, (1, 1, param_step), _lengths(shape, offsets))
    as_int(runs.n_terms, "The number of entries")
    return runs
