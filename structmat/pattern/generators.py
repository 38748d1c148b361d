"""A group's generators as users give them: lists of indices, or matrices with one ±1 in each row and column."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._util.arrays import Array
from .._util.checks import as_array, as_integers, is_scalar
from .matrices import entries_of, is_sparse
from .terms import Listed, are_ones, ones


class SignedPermutation(NamedTuple):
    """The matrix with `signs[i]` at `[images[i], i]`."""

    images: Array
    signs: Array

    def inverse(self) -> SignedPermutation:
        back = np.argsort(self.images)
        return SignedPermutation(back, self.signs if are_ones(self.signs) else self.signs[back])


class Generator(NamedTuple):
    """R and C, which take W to R W C⁻¹."""

    rows: SignedPermutation
    cols: SignedPermutation

    def inverse(self) -> Generator:
        return Generator(self.rows.inverse(), self.cols.inverse())

    def applied(self, terms: Listed) -> Listed:
        coefs = terms.coefs
        for side, index in zip(self, (terms.rows, terms.cols), strict=True):
            coefs = coefs if side.signs.strides == (0,) else coefs * side.signs[index]
        return Listed(self.rows.images[terms.rows], self.cols.images[terms.cols], terms.params, coefs)


def as_generators(permutations: Any, cols: Any, shape: tuple[int, int]) -> list[Generator]:
    if cols is None and shape[0] != shape[1]:
        raise ValueError(
            f"The same generators can act on both sides only of a square pattern, but the shape is {shape}. Pass "
            "those of the columns as cols=."
        )
    on_rows = _as_list(permutations, "permutations", shape[0])
    on_cols = on_rows if cols is None else _as_list(cols, "cols", shape[1])
    if len(on_rows) != len(on_cols):
        raise ValueError(
            f"permutations and cols must be equally many, but are {len(on_rows)} and {len(on_cols)}. Pass each "
            "generator's action on the rows and on the columns, in the same order."
        )
    return list(map(Generator, on_rows, on_cols))


def _as_list(generators: Any, name: str, size: int) -> list[SignedPermutation]:
    listed = None if is_scalar(generators) or is_sparse(generators) else list(generators)
    if listed is None or any(map(is_scalar, listed)):
        raise TypeError(
            f"{name} must be a list of generators, but is {generators!r:.60}. Put a single one in a list."
        )
    return [_as_permutation(each, f"{name}[{k}]", size) for k, each in enumerate(listed)]


def _as_permutation(given: Any, name: str, size: int) -> SignedPermutation:
    array = given if is_sparse(given) else as_array(given, name)
    if array.ndim != 1:
        return _from_matrix(array, name, size)
    if is_sparse(array) or (len(array) and array.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} must be a list of integers or a matrix, but is a vector of {array.dtype}. Convert the indices, "
            "or put a single matrix in a list."
        )
    images = as_integers(array, name)
    if not np.array_equal(np.sort(images), np.arange(size)):
        raise ValueError(
            f"{name} must hold each of 0 to {size - 1} once, but is {np.array2string(images, threshold=20)}. Pass "
            "a list of generators, each a permutation or, to flip signs, a matrix."
        )
    return SignedPermutation(images, ones(size))


def _from_matrix(matrix: Any, name: str, size: int) -> SignedPermutation:
    shape, *entries = entries_of(matrix, name)
    rows, cols, values = (array[entries[2] != 0] for array in entries)
    if fault := _fault(shape, rows, cols, values, size):
        raise ValueError(
            f"{name} is no signed permutation matrix of shape {(size, size)}, which has one 1 or -1 in each row and "
            f"column: {fault}. Round it if it is one but for rounding. Other matrices cannot be met by tying."
        )
    signs = values.real.astype(np.float64)
    return SignedPermutation(cols, ones(size) if are_ones(signs) else signs).inverse()


def _fault(shape: tuple[int, int], rows: Array, cols: Array, values: Array, size: int) -> str | None:
    if shape != (size, size):
        return f"its shape is {shape}"
    if (wrong := np.flatnonzero((np.abs(values) != 1) | (values.imag != 0))).size:
        return f"it has {values[wrong[0]]} at ({rows[wrong[0]]}, {cols[wrong[0]]})"
    for what, index in (("row", rows), ("column", cols)):
        counts = np.bincount(index, minlength=size)
        if (wrong := np.flatnonzero(counts != 1)).size:
            return f"{what} {wrong[0]} has {counts[wrong[0]]} non-zeros"
    return None
